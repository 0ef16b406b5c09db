/* A growable array and a hash table. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define VECTOR(type) struct { type *items; size_t count, capacity; }
#define HAS_ROOM(vector) \
    ((vector).count < (vector).capacity || \
     grow((void **)&(vector).items, &(vector).capacity, sizeof *(vector).items))

static int grow(void **items, size_t *capacity, size_t item_size) {
    size_t larger = *capacity ? *capacity * 2 : 64;
    void *moved = realloc(*items, larger * item_size);
    if (!moved) return 0;
    *items = moved;
    *capacity = larger;
    return 1;
}

/* Open addressing from a pair of integers to an index. Index 0 marks a free slot. */
typedef struct { uint64_t key; int32_t extra, index; } Slot;
typedef struct { Slot *slots; size_t mask, count; } Table;

static inline Slot *table_slot(const Table *table, uint64_t key, int32_t extra) {
    size_t at = (size_t)(((key + (uint64_t)extra * 0x1000193u) * 0x9E3779B97F4A7C15ull) >> 36);
    for (;; at++) {
        Slot *slot = &table->slots[at & table->mask];
        if (!slot->index || (slot->key == key && slot->extra == extra)) return slot;
    }
}

static int table_resize(Table *table, size_t size) {
    Table larger = {calloc(size, sizeof(Slot)), size - 1, table->count};
    if (!larger.slots) return 0;
    for (size_t at = 0; table->slots && at <= table->mask; at++) {
        Slot old = table->slots[at];
        if (old.index) *table_slot(&larger, old.key, old.extra) = old;
    }
    free(table->slots);
    *table = larger;
    return 1;
}

static int table_put(Table *table, uint64_t key, int32_t extra, int32_t index) {
    if (table->count * 2 > table->mask && !table_resize(table, (table->mask + 1) * 2)) return 0;
    *table_slot(table, key, extra) = (Slot){key, extra, index};
    table->count++;
    return 1;
}
