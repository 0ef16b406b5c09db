/* The writing end of a ring. ring.py has the other end. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "layout.h"

/* For words that another thread or process reads or writes. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), (value), __ATOMIC_RELEASE)

typedef struct {
    int64_t *control;
    char *data;
    int64_t size; /* a power of two */
} Ring;

static inline Ring ring_at(void *memory, int64_t bytes) {
    return (Ring){
        .control = memory,
        .data = (char *)memory + RING_CONTROL_BYTES,
        .size = bytes - RING_CONTROL_BYTES,
    };
}

/* Writes all of a record or nothing. It never waits: what does not fit is counted and
 * dropped. */
static inline bool ring_put(const Ring *ring, const void *record, int64_t bytes) {
    int64_t head = ring->control[RING_HEAD];
    if (head + bytes - LOAD(ring->control[RING_TAIL]) > ring->size) {
        STORE(ring->control[RING_DROPPED], ring->control[RING_DROPPED] + 1);
        return false;
    }
    int64_t at = head & (ring->size - 1);
    int64_t before_end = ring->size - at;
    if (bytes <= before_end) {
        memcpy(ring->data + at, record, bytes);
    } else {
        memcpy(ring->data + at, record, before_end);
        memcpy(ring->data, (const char *)record + before_end, bytes - before_end);
    }
    STORE(ring->control[RING_HEAD], head + bytes);
    return true;
}
