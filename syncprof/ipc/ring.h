/* The writing end of a ring. ring.py has the other end, and the same layout. */
#include <stdint.h>
#include <string.h>

#define RING_CONTROL_BYTES 65536
enum { RING_HEAD = 0, RING_DROPPED = 1, RING_TAIL = 16 };

#ifdef _MSC_VER /* which gives volatile these semantics by default */
#define LOAD(word) (*(volatile int64_t *)&(word))
#define STORE(word, value) (*(volatile int64_t *)&(word) = (value))
#else
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), (value), __ATOMIC_RELEASE)
#endif

typedef struct { int64_t *control; char *data; int64_t size; } Ring;

static inline Ring ring_at(void *memory, int64_t bytes) {
    return (Ring){memory, (char *)memory + RING_CONTROL_BYTES, bytes - RING_CONTROL_BYTES};
}

/* All of it or nothing. It never waits: what does not fit is counted and dropped. */
static inline int ring_put(const Ring *ring, const void *record, int64_t bytes) {
    int64_t head = ring->control[RING_HEAD], at = head & (ring->size - 1), before_end = ring->size - at;
    if (head + bytes - LOAD(ring->control[RING_TAIL]) > ring->size) {
        STORE(ring->control[RING_DROPPED], ring->control[RING_DROPPED] + 1);
        return 0;
    }
    if (bytes <= before_end) {
        memcpy(ring->data + at, record, bytes);
    } else {
        memcpy(ring->data + at, record, before_end);
        memcpy(ring->data, (const char *)record + before_end, bytes - before_end);
    }
    STORE(ring->control[RING_HEAD], head + bytes);
    return 1;
}
