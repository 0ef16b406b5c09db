#include "steps.h"

enum {
    SINGLE_STEPS = 128,       /* the first of each key, which get a row each */
    KEY_INTERVAL_NS = 200000, /* between later rows of one key */
    CALL_INTERVAL_NS = 20000, /* between rows for calls, which have many keys */
};

/* If the ring is full, the steps stay pending. */
static void send_steps(Recorder *self, size_t key) {
    PendingSteps *steps = &self->pending.items[key];
    int64_t key_and_count = ((int64_t)key << 32) | steps->count;
    int64_t row[STEP_WORDS] = {key_and_count, steps->start, steps->end, steps->busy_ns,
                               steps->owner};
    steps->sent_at = steps->end;
    self->steps_sent_at = steps->end;
    if (ring_put(&self->steps, row, sizeof row)) {
        steps->rows_sent++;
        steps->count = 0;
        steps->busy_ns = 0;
    }
}

static bool is_due(const Recorder *self, size_t key) {
    const PendingSteps *steps = &self->pending.items[key];
    if (steps->rows_sent < SINGLE_STEPS) {
        return true;
    }
    if (steps->end - steps->sent_at < KEY_INTERVAL_NS) {
        return false;
    }
    return key < FIRST_CALL_KEY || steps->end - self->steps_sent_at >= CALL_INTERVAL_NS;
}

void add_step(Recorder *self, size_t key, int64_t start, int64_t end, int32_t owner) {
    if (!EXTEND_TO(self->pending, key + 1)) {
        give_up(self);
        return;
    }
    PendingSteps *steps = &self->pending.items[key];
    if (steps->count && steps->owner != owner) {
        send_steps(self, key);
    }
    if (!steps->count) {
        steps->start = start;
    }
    steps->count++;
    steps->owner = owner;
    steps->end = end;
    steps->busy_ns += end - start;
    if (is_due(self, key)) {
        send_steps(self, key);
    }
}

void send_pending_steps(Recorder *self) {
    for (size_t key = 0; key < self->pending.count; key++) {
        if (self->pending.items[key].count) {
            send_steps(self, key);
        }
    }
}
