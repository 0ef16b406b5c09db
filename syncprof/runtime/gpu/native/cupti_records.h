/* Turns CUPTI's records into rows on our clock. While the reader runs, callers hold its
 * lock. */
#pragma once

#include "../../../ipc/ring.h"
#include "cupti_buffers.h"
#include "cupti_clock.h"

/* Reads a field of a record, at an offset from cupti_layout.h. */
#define FIELD(record, type, offset) (*(type const *)((record) + (offset)))

/* ipc/layout.py says what the details of each kind are. */
typedef struct {
    int64_t kind;
    int64_t start;
    int64_t end;
    int64_t correlation;
    int64_t details[4];
} Row;
_Static_assert(sizeof(Row) == 8 * DEVICE_WORDS, "a row is as in layout.py");

/* Returns false when out of memory. */
bool open_records(Ring rows, Ring names, Instant now);

/* This needs no lock. */
void put_row(Row row);

/* Call this before adding the records that were made up to `now`. */
void calibrate(Instant now);

/* Only with `is_forced` may a record's work be unfinished. */
void add_records(Buffer buffer, bool is_forced);

/* Returns how many records were left out for their times, since the last call. */
int64_t take_impossible_count(void);

/* These three need no lock. */

/* Returns when the last usable record ended, or the recording began. */
int64_t last_record_time(void);

/* Returns since when no kernel's record has had possible times, if that has gone on for
 * too long; otherwise 0. */
int64_t impossible_since(void);

/* Returns why the records cannot be trusted, or NULL. */
const char *records_problem(void);
