#include "clock.h"

#ifdef USES_CYCLE_COUNTER

enum {
    CALIBRATION_TICKS = 1 << 24,
    MAX_READING_TICKS = 4096, /* a slower reading was interrupted */
};

CycleClock cycle_clock;
static uint64_t calibration_ticks;
static int64_t calibration_ns;

static void calibrate(uint64_t ticks, int64_t ns) {
    double rate = (double)(ns - calibration_ns) / (double)(ticks - calibration_ticks);
    if (calibration_ns && rate > 0.1 && rate < 2) {
        cycle_clock.ns_per_tick = (uint64_t)(rate * (double)(1ULL << 32));
    } else {
        cycle_clock.ns_per_tick = 0;
    }
    calibration_ticks = ticks;
    calibration_ns = ns;
}

int64_t set_anchor(void) {
    uint64_t before = __rdtsc();
    int64_t ns = monotonic_ns();
    uint64_t ticks = __rdtsc();
    cycle_clock.anchor_ns = ns;
    cycle_clock.anchor_ticks = ticks;
    if (ticks - before < MAX_READING_TICKS &&
        ticks - calibration_ticks >= CALIBRATION_TICKS) {
        calibrate(ticks, ns);
    }
    return ns;
}

#endif
