/* The recorder's containers: a growable array, a hash table, and the tree of call stacks. */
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

/* A node is one line under one chain of calling lines. Node 0 is "outside profiled code". */
typedef struct { int64_t hits, wall_ns, cpu_ns, cpu_wall_ns; } Counters;
typedef struct { int32_t parent, code_id, line, context; Counters counters; } Node;
typedef struct { VECTOR(Node) nodes; Table index; } Tree;

/* What a node's callees hang under. A line that is already among its own callers is not added
   again, or recursion would grow the tree exponentially. */
static int32_t context_for(const Tree *tree, int32_t node, int32_t parent, int32_t code_id, int32_t line) {
    for (int32_t at = parent; at; at = tree->nodes.items[at].parent)
        if (tree->nodes.items[at].code_id == code_id && tree->nodes.items[at].line == line) return parent;
    return node;
}

/* Returns -1 when out of memory. */
static inline int32_t tree_child(Tree *tree, int32_t parent, int32_t code_id, int32_t line) {
    uint64_t key = (uint64_t)parent << 32 | (uint32_t)code_id;
    int32_t node = table_slot(&tree->index, key, line)->index;
    if (node) return node;
    node = (int32_t)tree->nodes.count;
    if (!HAS_ROOM(tree->nodes) || !table_put(&tree->index, key, line, node)) return -1;
    int32_t context = context_for(tree, node, parent, code_id, line);
    tree->nodes.items[tree->nodes.count++] = (Node){parent, code_id, line, context, {0, 0, 0, 0}};
    return node;
}
