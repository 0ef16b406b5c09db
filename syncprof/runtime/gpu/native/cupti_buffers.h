/* The buffers that CUPTI borrows to write its records in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t *bytes;
    size_t used;
    int64_t requested_at;
    bool is_complete;
} Buffer;

/* Without `may_refuse`, CUPTI always gets a buffer, whatever that costs. */
void open_buffers(bool may_refuse);
void close_buffers(void);

/* Returns when the oldest buffer that CUPTI still has was lent, or 0 if it has none. */
int64_t oldest_loan(void);

/* False in a forked child, which has no reader, and whose locks may be held for ever.
 */
bool is_recording_process(void);

/* CUPTI calls these two. */
void lend_buffer(uint8_t **bytes, size_t *size, size_t *max_records);
void complete_buffer(void *context, uint32_t stream, uint8_t *bytes, size_t size,
                     size_t used);

/* Takes a complete buffer. If there is none, lowers `oldest` to when the first of the
 * others was lent, and returns false. */
bool take_complete_buffer(Buffer *taken, int64_t *oldest);

void recycle_buffer(uint8_t *bytes);

int64_t buffer_requests(void);
