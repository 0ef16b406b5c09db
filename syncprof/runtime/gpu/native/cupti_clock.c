#include "cupti_clock.h"

#include <stdbool.h>
#include <stdlib.h>

#include "../../native/system_clock.h"
#include "cupti_library.h"

enum {
    CLOCK_READINGS = 5,
    KEPT_INSTANTS = 4096,
    MIN_STEP_NS = 2000000,
    MIN_NS_FOR_A_RATE = 15000000,
};

/* The time between two instants. */
typedef struct {
    Instant start;
    int64_t ticks;
    double rate; /* our nanoseconds for each tick; 0 if the clock jumped */
} Interval;

static struct {
    Interval intervals[KEPT_INSTANTS];
    int64_t count;
    Instant latest;
    double rate; /* the latest that is known */
    bool is_rate_sure;
    bool has_just_jumped;
} history;

Instant read_clocks(void) {
    Instant best = {0};
    int64_t narrowest = INT64_MAX;
    for (int reading = 0; reading < CLOCK_READINGS; reading++) {
        uint64_t theirs = 0;
        int64_t before = monotonic_ns();
        cupti.GetTimestamp(&theirs);
        int64_t width = monotonic_ns() - before;
        if (width < narrowest) {
            narrowest = width;
            best = (Instant){before + width / 2, theirs};
        }
    }
    return best;
}

void reset_clock(Instant now) {
    history.count = 0;
    history.latest = now;
    history.rate = 1;
    history.is_rate_sure = false;
    history.has_just_jumped = false;
}

Instant latest_instant(void) {
    return history.latest;
}

int64_t add_instant(Instant now) {
    int64_t elapsed = now.ours - history.latest.ours;
    int64_t ticks = (int64_t)(now.theirs - history.latest.theirs);
    if (elapsed <= 0) {
        return 0; /* another thread has added a later one */
    }
    int64_t jump = (int64_t)((double)ticks * history.rate) - elapsed;
    /* Two jumps in a row are a new rate. */
    bool may_jump = history.is_rate_sure && !history.has_just_jumped;
    bool has_jumped = ticks <= 0 || (may_jump && llabs(jump) > MIN_STEP_NS);
    double rate = has_jumped ? 0 : (double)elapsed / (double)ticks;
    if (rate && (elapsed >= MIN_NS_FOR_A_RATE || !history.is_rate_sure)) {
        history.rate = rate;
        history.is_rate_sure = elapsed >= MIN_NS_FOR_A_RATE;
    }
    history.intervals[history.count % KEPT_INSTANTS] =
        (Interval){history.latest, ticks, rate};
    history.count++;
    history.latest = now;
    history.has_just_jumped = has_jumped;
    return has_jumped ? jump : 0;
}

int64_t to_our_time(uint64_t theirs, int64_t not_before) {
    if (!theirs) {
        return 0;
    }
    int64_t oldest = history.count > KEPT_INSTANTS ? history.count - KEPT_INSTANTS : 0;
    for (int64_t at = history.count - 1; at >= oldest; at--) {
        const Interval *interval = &history.intervals[at % KEPT_INSTANTS];
        int64_t ticks = (int64_t)(theirs - interval->start.theirs);
        if (interval->rate && ticks >= 0 && ticks <= interval->ticks) {
            return interval->start.ours + (int64_t)((double)ticks * interval->rate);
        }
        /* A call may have begun just before its buffer was asked for. */
        if (interval->start.ours < not_before - MIN_NS_FOR_A_RATE) {
            break;
        }
    }
    double since = (double)(int64_t)(theirs - history.latest.theirs) * history.rate;
    bool is_in_range = since > -4e18 && since < 4e18;
    return is_in_range ? history.latest.ours + (int64_t)since : 0;
}
