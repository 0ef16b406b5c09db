/* The clock of time.monotonic_ns(), read as cheaply as the machine allows. */
#include "../system_clock.h"

#if defined(__linux__) && defined(__x86_64__) && !defined(Py_GIL_DISABLED)
#include <x86intrin.h>

#define ANCHOR_TICKS 65536 /* some 20 µs, so a counter that jumps or drifts is never believed for longer */
#define CALIBRATION_TICKS (1 << 24)

/* The cycle counter costs half as much as the system's clock, so it fills in between readings of that.
   The GIL guards these. */
static uint64_t anchor_ticks, calibration_ticks, ns_per_tick; /* the last in 32.32 fixed point */
static int64_t anchor_ns, calibration_ns, latest_ns;

static int64_t set_anchor(void) {
    uint64_t before = __rdtsc();
    anchor_ns = monotonic_ns();
    anchor_ticks = __rdtsc();
    if (anchor_ticks - before < 4096 && anchor_ticks - calibration_ticks >= CALIBRATION_TICKS) {
        double rate = (double)(anchor_ns - calibration_ns) / (double)(anchor_ticks - calibration_ticks);
        ns_per_tick = calibration_ns && rate > 0.1 && rate < 2 ? (uint64_t)(rate * 4294967296.0) : 0;
        calibration_ticks = anchor_ticks;
        calibration_ns = anchor_ns;
    }
    return anchor_ns;
}

static inline int64_t now_ns(void) {
    uint64_t ticks = __rdtsc() - anchor_ticks;
    int64_t now = ns_per_tick && ticks < ANCHOR_TICKS ? anchor_ns + (int64_t)(ticks * ns_per_tick >> 32) : set_anchor();
    return latest_ns = now > latest_ns ? now : latest_ns;
}
#else
#define now_ns() monotonic_ns()
#endif
