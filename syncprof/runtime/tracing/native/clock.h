/* The clock of time.monotonic_ns(), read as cheaply as the machine allows. */
#pragma once

#include <Python.h>

#include "../../native/system_clock.h"

#if defined(__linux__) && defined(__x86_64__) && !defined(Py_GIL_DISABLED)
#define USES_CYCLE_COUNTER
#include <x86intrin.h>

/* Some 20 µs, so a counter that jumps or drifts is never believed for longer. */
enum { ANCHOR_TICKS = 65536 };

/* The cycle counter costs half as much as the system's clock, so it fills in between
   readings of that. The GIL guards these fields. */
typedef struct {
    uint64_t anchor_ticks;
    int64_t anchor_ns;
    uint64_t ns_per_tick; /* in 32.32 fixed point; 0 while it is unknown */
    int64_t latest_ns;
} CycleClock;

extern CycleClock cycle_clock;

/* Reads the system's clock, and returns the time. */
int64_t set_anchor(void);

static inline int64_t now_ns(void) {
    uint64_t ticks = __rdtsc() - cycle_clock.anchor_ticks;
    int64_t now;
    if (cycle_clock.ns_per_tick && ticks < ANCHOR_TICKS) {
        now =
            cycle_clock.anchor_ns + (int64_t)((ticks * cycle_clock.ns_per_tick) >> 32);
    } else {
        now = set_anchor();
    }
    if (now > cycle_clock.latest_ns) {
        cycle_clock.latest_ns = now;
    }
    return cycle_clock.latest_ns;
}

#else

static inline int64_t now_ns(void) {
    return monotonic_ns();
}

#endif
