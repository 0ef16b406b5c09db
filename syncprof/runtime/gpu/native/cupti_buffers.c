#include "cupti_buffers.h"

#include <pthread.h>
#include <unistd.h>

#include "../../../ipc/ring.h"
#include "../../native/containers.h"
#include "../../native/system_clock.h"

enum { BUFFER_BYTES = 512 << 10, MAX_SPARE_BUFFERS = 8, MAX_LENT_BUFFERS = 1024 };

/* CUPTI calls back under a lock of its own, so this one is never held across a call
 * into it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static VECTOR(Buffer) lent; /* oldest first */
static VECTOR(uint8_t *) spare;
static int64_t requests;
static pid_t recording_process;
static bool may_refuse_buffers;
/* For records that nobody will read. */
static _Alignas(8) uint8_t scratch[BUFFER_BYTES];

void open_buffers(bool may_refuse) {
    may_refuse_buffers = may_refuse;
    recording_process = getpid();
    STORE(requests, 0);
}

void close_buffers(void) {
    pthread_mutex_lock(&lock);
    while (spare.count) {
        free(POP(spare));
    }
    /* These are not freed: CUPTI may still write to what a forced flush did not return.
     */
    lent.count = 0;
    pthread_mutex_unlock(&lock);
}

bool is_recording_process(void) {
    return getpid() == recording_process;
}

int64_t oldest_loan(void) {
    pthread_mutex_lock(&lock);
    int64_t time = lent.count ? lent.items[0].requested_at : 0;
    pthread_mutex_unlock(&lock);
    return time;
}

/* Returns NULL if there is none to be had. */
static uint8_t *new_loan(void) {
    uint8_t *bytes = NULL;
    pthread_mutex_lock(&lock);
    bool is_allowed = lent.count < MAX_LENT_BUFFERS || !may_refuse_buffers;
    if (is_allowed && MAKE_ROOM(lent)) {
        bytes = spare.count ? POP(spare) : malloc(BUFFER_BYTES);
    }
    if (bytes) {
        Buffer buffer = {.bytes = bytes, .requested_at = monotonic_ns()};
        APPEND(lent, buffer);
    }
    STORE(requests, requests + 1);
    pthread_mutex_unlock(&lock);
    return bytes;
}

void lend_buffer(uint8_t **bytes, size_t *size, size_t *max_records) {
    *bytes = is_recording_process() ? new_loan() : NULL;
    if (!*bytes && !may_refuse_buffers) {
        *bytes = scratch;
    }
    *size = *bytes ? BUFFER_BYTES : 0;
    *max_records = 0;
}

/* A buffer that we did not lend is another tool's, and is left alone. */
void complete_buffer(void *context, uint32_t stream, uint8_t *bytes, size_t size,
                     size_t used) {
    if (!is_recording_process()) {
        return;
    }
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < lent.count; at++) {
        if (lent.items[at].bytes == bytes) {
            lent.items[at].used = used;
            lent.items[at].is_complete = true;
        }
    }
    pthread_mutex_unlock(&lock);
}

bool take_complete_buffer(Buffer *taken, int64_t *oldest) {
    pthread_mutex_lock(&lock);
    size_t at = 0;
    while (at < lent.count && !lent.items[at].is_complete) {
        at++;
    }
    bool is_found = at < lent.count;
    if (is_found) {
        *taken = lent.items[at];
        lent.count--;
        memmove(&lent.items[at], &lent.items[at + 1],
                (lent.count - at) * sizeof(Buffer));
    } else if (lent.count && lent.items[0].requested_at < *oldest) {
        *oldest = lent.items[0].requested_at;
    }
    pthread_mutex_unlock(&lock);
    return is_found;
}

void recycle_buffer(uint8_t *bytes) {
    pthread_mutex_lock(&lock);
    if (spare.count < MAX_SPARE_BUFFERS && MAKE_ROOM(spare)) {
        APPEND(spare, bytes);
    } else {
        free(bytes);
    }
    pthread_mutex_unlock(&lock);
}

int64_t buffer_requests(void) {
    return LOAD(requests);
}
