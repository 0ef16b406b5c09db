#include "tree.h"

/* Past FREE_NODES, code that is reached by many paths gets no new ones, so that memory
   follows the code and not the paths. */
enum { FREE_NODES = 16384, NODES_PER_CODE = 128, NODES_PER_MODULE = 16 };

bool init_tree(Recorder *self) {
    if (!table_resize(&self->node_index, 1024) || !EXTEND_TO(self->contexts, 1)) {
        return false;
    }
    self->header[NODE_COUNT] = 1;
    return add_code(self, MODULE_CODE);
}

bool add_code(Recorder *self, int id) {
    if (!EXTEND_TO(self->codes, (size_t)id + 1)) {
        give_up(self);
        return false;
    }
    return true;
}

/* Returns what a node's callees hang under. A line that is among its own callers is
   left out, or recursion would grow the tree exponentially. */
static int32_t context_of(const Recorder *self, int32_t node) {
    const Node *own = &self->nodes[node];
    if (own->parent < 0) {
        return NO_PATH;
    }
    for (int64_t at = own->parent; at > 0; at = self->nodes[at].parent) {
        const Node *caller = &self->nodes[at];
        if (caller->code_id == own->code_id && caller->line == own->line) {
            return (int32_t)own->parent;
        }
    }
    return node;
}

int32_t add_node(Recorder *self, int32_t parent, int32_t code_id, int32_t line,
                 int32_t owner) {
    int32_t node = (int32_t)self->contexts.count;
    uint64_t key = node_key(parent, code_id, owner);
    if (node >= MAX_NODES || !MAKE_ROOM(self->contexts) ||
        !table_put(&self->node_index, key, line, node)) {
        give_up(self);
        return 0;
    }
    self->nodes[node] = (Node){parent, code_id, line, owner};
    APPEND(self->contexts, context_of(self, node));
    if (line != CALLS) {
        CodeInTree *code = &self->codes.items[code_id];
        if (!code->node_count) {
            code->first_line = line;
        }
        code->node_count++;
    }
    STORE(self->header[NODE_COUNT], node + 1);
    return node;
}

int32_t context_under(const Recorder *self, int32_t caller, int code_id, int module,
                      int32_t owner) {
    int32_t context = self->contexts.items[caller];
    if (context <= 0 || self->contexts.count < FREE_NODES) {
        return context;
    }
    const CodeInTree *code = &self->codes.items[code_id];
    int allowed = module ? FREE_NODES : NODES_PER_CODE;
    allowed += NODES_PER_MODULE * self->module_count;
    if (code->node_count < allowed) {
        return context;
    }
    int32_t first_line = module ? module : code->first_line;
    bool is_known_path = find_node(self, context, code_id, first_line, owner);
    return is_known_path ? context : NO_PATH;
}

int32_t calls_node(Recorder *self, int32_t code_id, int32_t owner) {
    if (owner) {
        return child_node(self, 0, code_id, CALLS, owner);
    }
    CodeInTree *code = &self->codes.items[code_id];
    if (!code->calls_node) {
        code->calls_node = add_node(self, 0, code_id, CALLS, 0);
    }
    return code->calls_node;
}

int32_t parent_without_path(const Recorder *self, const Thread *thread,
                            const Frame *frame, int line) {
    for (const Frame *outer = thread->frames.items; outer <= frame; outer++) {
        const Node *caller = &self->nodes[outer->caller];
        if (caller->code_id == frame->id && caller->line == line) {
            return NO_PATH_REPEATED;
        }
    }
    return NO_PATH;
}
