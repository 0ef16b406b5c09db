#include "threads.h"

/* With this many threads, a new one takes the row of one that is idle. */
enum { REUSE_THREADS_AT = MAX_THREADS / 16 };

static bool is_idle(const Thread *thread) {
    for (int probe = 0; probe < MAX_PROBES; probe++) {
        if (thread->probe_depth[probe]) {
            return false;
        }
    }
    return !thread->frames.count && !thread->at->node && !thread->at->in_callback;
}

static Thread *retire_idle_thread(Recorder *self) {
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        if (is_idle(thread)) {
            log_line(self, thread, INT64_MAX);
            return thread;
        }
    }
    return NULL;
}

static Thread *allocate_thread(Recorder *self) {
    if (self->threads.count >= MAX_THREADS || !MAKE_ROOM(self->threads)) {
        return NULL;
    }
    Thread *thread = calloc(1, sizeof(Thread));
    if (!thread) {
        return NULL;
    }
    Position *positions = self->views[THREADS].buf;
    thread->at = &positions[self->threads.count];
    APPEND(self->threads, thread);
    return thread;
}

Thread *find_thread(Recorder *self, unsigned long ident) {
    for (size_t at = 0; at < self->threads.count; at++) {
        if (self->threads.items[at]->ident == ident) {
            return self->threads.items[at];
        }
    }
    Thread *thread = NULL;
    if (self->threads.count >= REUSE_THREADS_AT) {
        thread = retire_idle_thread(self);
    }
    if (!thread) {
        thread = allocate_thread(self);
    }
    if (!thread) {
        return NULL;
    }
    int64_t now = now_ns();
    thread->ident = ident;
    *thread->at =
        (Position){.ident = (uint32_t)ident, .line_start = now, .charged_until = now};
    STORE(self->header[THREAD_COUNT], (int64_t)self->threads.count);
    return thread;
}

int64_t sample_cpu(Recorder *self, Thread *thread) {
    const Position *at = thread->at;
    int64_t cpu = process_time_ns();
    /* A crowded core is often taken away at that system call, and the line has earned
     * it. */
    int64_t now = now_ns();
    int64_t elapsed = now - at->charged_until;
    int64_t unsampled = now - thread->cpu_read_at;
    bool is_mostly_this_line =
        elapsed >= 5 * CPU_SAMPLE_NS && unsampled <= elapsed + 2 * CPU_SAMPLE_NS;
    if (is_mostly_this_line && !at->in_callback) {
        self->nodes[at->node].cpu_ns += cpu - thread->cpu_ns;
        self->nodes[at->node].cpu_wall_ns += unsampled;
    }
    thread->cpu_read_at = now;
    thread->cpu_ns = cpu;
    return now;
}
