/* Turns CUPTI's records into rows on our clock. While the reader runs, callers hold its
 * lock. */
#pragma once

#include "../../../ipc/ring.h"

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

/* One moment, on our clock and on CUPTI's. */
typedef struct {
    int64_t ours;
    uint64_t theirs;
} Instant;

/* CUPTI's clock is whatever the last tool registered, and registering ours would harm
 * the next. So it is measured. */
Instant read_clocks(void);

/* Returns false when out of memory. */
bool open_records(Ring rows, Ring names, Instant now);

void calibrate(Instant now);
void put_row(Row row);
void add_records(uint8_t *buffer, size_t used);

/* Returns why the records cannot be trusted, or NULL. This needs no lock. */
const char *records_problem(void);
