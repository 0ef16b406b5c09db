/* A growable array and a hash table. Functions that allocate return false if they
 * cannot. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

#define VECTOR(type)     \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

/* Makes room for one APPEND. */
#define MAKE_ROOM(vector)                                                     \
    reserve((void **)&(vector).items, &(vector).capacity, (vector).count + 1, \
            sizeof *(vector).items)
#define APPEND(vector, item) ((vector).items[(vector).count++] = (item))
#define POP(vector) ((vector).items[--(vector).count])

/* Appends items of zeros until there are that many. */
#define EXTEND_TO(vector, wanted)                                                 \
    extend((void **)&(vector).items, &(vector).count, &(vector).capacity, wanted, \
           sizeof *(vector).items)

static inline bool reserve(void **items, size_t *capacity, size_t wanted,
                           size_t item_size) {
    if (wanted <= *capacity) {
        return true;
    }
    size_t larger = wanted < 32 ? 64 : 2 * wanted;
    void *moved = realloc(*items, larger * item_size);
    if (!moved) {
        return false;
    }
    *items = moved;
    *capacity = larger;
    return true;
}

static inline bool extend(void **items, size_t *count, size_t *capacity, size_t wanted,
                          size_t item_size) {
    if (wanted <= *count) {
        return true;
    }
    if (!reserve(items, capacity, wanted, item_size)) {
        return false;
    }
    memset((char *)*items + *count * item_size, 0, (wanted - *count) * item_size);
    *count = wanted;
    return true;
}

/* Open addressing from a pair of integers to a value. The value 0 marks a free slot. */
typedef struct {
    uint64_t key;
    int32_t extra;
    int32_t value;
} Slot;

typedef struct {
    Slot *slots;
    size_t mask;
    size_t count;
} Table;

#define GOLDEN_RATIO 0x9E3779B97F4A7C15ull /* a multiplier that mixes bits well */

static inline Slot *table_slot(const Table *table, uint64_t key, int32_t extra) {
    uint64_t hash = (key + (uint64_t)extra * 0x1000193u) * GOLDEN_RATIO;
    for (size_t at = (size_t)(hash >> 36);; at++) {
        Slot *slot = &table->slots[at & table->mask];
        if (!slot->value || (slot->key == key && slot->extra == extra)) {
            return slot;
        }
    }
}

static inline int32_t table_get(const Table *table, uint64_t key, int32_t extra) {
    return table_slot(table, key, extra)->value;
}

/* `size` is a power of two. */
static inline bool table_resize(Table *table, size_t size) {
    Table larger = {calloc(size, sizeof(Slot)), size - 1, table->count};
    if (!larger.slots) {
        return false;
    }
    for (size_t at = 0; table->slots && at <= table->mask; at++) {
        Slot old = table->slots[at];
        if (old.value) {
            *table_slot(&larger, old.key, old.extra) = old;
        }
    }
    free(table->slots);
    *table = larger;
    return true;
}

static inline bool table_put(Table *table, uint64_t key, int32_t extra, int32_t value) {
    bool is_half_full = table->count * 2 > table->mask;
    if (is_half_full && !table_resize(table, (table->mask + 1) * 2)) {
        return false;
    }
    *table_slot(table, key, extra) = (Slot){key, extra, value};
    table->count++;
    return true;
}
