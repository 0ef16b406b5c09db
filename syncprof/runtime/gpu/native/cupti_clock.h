/* Converts CUPTI's times to our clock.

   CUPTI's clock is whatever the last tool registered, and registering ours would harm
   the next. So the two are compared at each flush. Under WSL, CUPTI's is the wall
   clock, which is slewed and stepped. */
#pragma once

#include <stdint.h>

/* One moment, on our clock and on CUPTI's. */
typedef struct {
    int64_t ours;
    uint64_t theirs;
} Instant;

Instant read_clocks(void);

/* While the reader runs, callers of these hold its lock. */

void reset_clock(Instant now);

/* Returns by how many nanoseconds CUPTI's clock has jumped since the last instant. */
int64_t add_instant(Instant now);

Instant latest_instant(void);

/* Converts the time of a record that was made after `not_before`, which is on our
 * clock. Returns 0 for a time that is not set. */
int64_t to_our_time(uint64_t theirs, int64_t not_before);
