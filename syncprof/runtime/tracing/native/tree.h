/* The tree of call stacks. A node is one line under one chain of calling lines.

   Functions that return a node return 0, the root, when the recorder has given up. */
#pragma once

#include "state.h"

bool init_tree(Recorder *self);

/* Makes room for a code id. Returns false if the recorder had to give up. */
bool add_code(Recorder *self, int id);

int32_t add_node(Recorder *self, int32_t parent, int32_t code_id, int32_t line,
                 int32_t owner);

/* Returns what the lines of a new frame hang under: a node, or NO_PATH. */
int32_t context_under(const Recorder *self, int32_t caller, int code_id, int module,
                      int32_t owner);

/* Returns the node that counts the calls of some code. */
int32_t calls_node(Recorder *self, int32_t code_id, int32_t owner);

/* Returns NO_PATH_REPEATED if the line is among its own callers, and else NO_PATH. */
int32_t parent_without_path(const Recorder *self, const Thread *thread,
                            const Frame *frame, int line);

static inline uint64_t node_key(int32_t parent, int32_t code_id, int32_t owner) {
    uint64_t parent_bits = (uint64_t)(parent - NO_PATH_REPEATED);
    return (parent_bits << 44) | ((uint64_t)owner << 20) | (uint64_t)code_id;
}

static inline int32_t find_node(const Recorder *self, int32_t parent, int32_t code_id,
                                int32_t line, int32_t owner) {
    return table_get(&self->node_index, node_key(parent, code_id, owner), line);
}

static inline int32_t child_node(Recorder *self, int32_t parent, int32_t code_id,
                                 int32_t line, int32_t owner) {
    int32_t node = find_node(self, parent, code_id, line, owner);
    return node ? node : add_node(self, parent, code_id, line, owner);
}

static inline int32_t line_node(Recorder *self, const Thread *thread,
                                const Frame *frame, int line) {
    int32_t parent = frame->context;
    if (parent == NO_PATH) {
        parent = parent_without_path(self, thread, frame, line);
    }
    return child_node(self, parent, frame->id, line, thread->owner);
}
