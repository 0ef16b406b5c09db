/* time.monotonic_ns() and time.process_time_ns(), for C. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline int64_t monotonic_ns(void) {
#ifdef __APPLE__
    return read_clock(CLOCK_UPTIME_RAW);
#else
    return read_clock(CLOCK_MONOTONIC);
#endif
}

static inline int64_t process_time_ns(void) {
    return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}
