/* time.monotonic_ns() and time.process_time_ns(), for C. */
#include <stdint.h>
#include <time.h>

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

#ifdef __APPLE__
#define monotonic_ns() read_clock(CLOCK_UPTIME_RAW)
#else
#define monotonic_ns() read_clock(CLOCK_MONOTONIC)
#endif
#define process_time_ns() read_clock(CLOCK_PROCESS_CPUTIME_ID)
