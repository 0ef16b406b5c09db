/* The recorder's state, and its tree of call stacks. ipc/layout.py explains what is shared. */
#include "../../ipc/ring.h"
#include "../containers.h"

enum { NODE_COUNT = 6, THREAD_COUNT = 7, MAX_NODES = 524288, MAX_THREADS = 4096 };
enum { NO_PATH = -1, NO_PATH_REPEATED = -2, CALLS = -1, MODULE_CODE = 0, OURS = 0, GC = 1, FIRST_CALL_KEY = 256 };
enum { IGNORED = 0, FUNCTION = 1, BODY = 2, INLINE = 3, REGION = 4, MODULE = 5 };
enum { USER_IMPORT = 1, LIBRARY_IMPORT = 2, PROBE_LIMIT = 64 };
enum { SHORT_NS = 1000, MERGE_NS = 20000, CPU_SAMPLE_NS = 200000, NOTABLE_NS = 20000 };
enum { FREE_NODES = 16384, NODES_A_CODE = 128, NODES_A_MODULE = 16, SINGLE_STEPS = 128, STEP_NS = 200000 };

typedef struct { int64_t parent, code_id, line, owner, hits, wall_ns, cpu_ns, cpu_wall_ns, detached_ns; } Node;
typedef struct { int64_t ident, node, line_start, charged_until, in_callback, unused[3]; } Position;

typedef struct { int kind, id, probe, first_offset; } Class;
typedef struct { int32_t calls_node, first_line, nodes; } CodeFacts;
typedef struct { int64_t count, start, end, busy_ns, owner, sent, sent_at; } PendingSteps;
typedef struct { PyObject *code; int32_t context, caller; int kind, id; int64_t started, entered; } Frame;

typedef struct {
    unsigned long ident;
    Position *at;
    int function_depth, last_was_short;
    int32_t owner;         /* the number of the block that it runs for, or 0 */
    PyObject *owner_value; /* of the context variable, when that number was asked for */
    int64_t logged_at, cpu_read_at, cpu_ns;
    int32_t probe_depth[PROBE_LIMIT];
    VECTOR(Frame) frames;
} Thread;

enum {
    CLASSIFY, ON_PROBE, ON_TICK, ON_BOUNDARY, ON_CALL, ON_MODULE, ON_OWNER,
    MODULE_NUMBERS, OWNER_VARIABLE, DISABLE, OBJECT_COUNT
};
enum { HEADER, THREADS, NODES, LINES, MARKS, STEPS, VIEW_COUNT };

typedef struct {
    PyObject_HEAD
    PyObject *objects[OBJECT_COUNT];
    Py_buffer views[VIEW_COUNT];
    int64_t *header;
    Node *nodes;
    Ring lines, marks, steps;
    char active, counting_only, reports_calls, follows_owners;
    long long deadline, boundary_ns, failed_at;
    uint64_t revision; /* counts the changes that make a callback's answer stale */
    PyObject *uncaught_exit;
    PyFrameObject *exiting_frame; /* only compared */
    int64_t steps_sent_at;
    uint64_t generation;
    int forks;
    Table index;
    VECTOR(int32_t) contexts; /* of each node: what its callees hang under */
    VECTOR(CodeFacts) codes;
    VECTOR(PendingSteps) pending;
    VECTOR(Thread *) threads;
    Thread *recent;
    int32_t module_count;
} Recorder;

/* Running out of memory must not become the program's exception: stop. The session's end says so. */
static int give_up(Recorder *self) {
    self->active = 0;
    if (!self->failed_at) {
        self->failed_at = now_ns();
    }
    return 0;
}

#define REACH(vector, position, self) \
    while ((vector).count <= (size_t)(position)) { \
        if (!HAS_ROOM(vector)) return give_up(self); \
        memset(&(vector).items[(vector).count++], 0, sizeof *(vector).items); \
    }

static int know_code(Recorder *self, int id) {
    REACH(self->codes, id, self);
    return 1;
}

static inline uint64_t node_key(int32_t parent, int32_t code_id, int32_t owner) {
    return (uint64_t)(parent - NO_PATH_REPEATED) << 44 | (uint64_t)owner << 20 | (uint64_t)code_id;
}

static inline int32_t find_node(const Recorder *self, int32_t parent, int32_t code_id, int32_t line, int32_t owner) {
    return table_slot(&self->index, node_key(parent, code_id, owner), line)->index;
}

/* A line that is already among its own callers is not added again, or recursion would grow the tree exponentially. */
static int32_t context_for(const Recorder *self, int32_t node) {
    const Node *own = &self->nodes[node];
    if (own->parent < 0) return NO_PATH;
    for (int64_t at = own->parent; at > 0; at = self->nodes[at].parent)
        if (self->nodes[at].code_id == own->code_id && self->nodes[at].line == own->line) return (int32_t)own->parent;
    return node;
}

static int32_t add_node(Recorder *self, int32_t parent, int32_t code_id, int32_t line, int32_t owner) {
    int32_t node = (int32_t)self->contexts.count;
    uint64_t key = node_key(parent, code_id, owner);
    if (node >= MAX_NODES || !HAS_ROOM(self->contexts) || !table_put(&self->index, key, line, node)) return give_up(self);
    self->nodes[node] = (Node){parent, code_id, line, owner};
    self->contexts.items[self->contexts.count++] = context_for(self, node);
    CodeFacts *code = &self->codes.items[code_id];
    if (line != CALLS && !code->nodes++) code->first_line = line;
    STORE(self->header[NODE_COUNT], node + 1);
    return node;
}

/* Returns 0 when out of memory. */
static inline int32_t child_node(Recorder *self, int32_t parent, int32_t code_id, int32_t line, int32_t owner) {
    int32_t node = find_node(self, parent, code_id, line, owner);
    return node ? node : add_node(self, parent, code_id, line, owner);
}

/* Past a size, code that is reached by many paths gets no new ones, so memory follows the code and not the paths. */
static inline int is_one_path_too_many(const Recorder *self, int32_t context, int code_id, int module, int32_t owner) {
    if (context <= 0 || self->contexts.count < FREE_NODES) return 0;
    const CodeFacts *code = &self->codes.items[code_id];
    int allowed = module ? FREE_NODES + NODES_A_MODULE * self->module_count : NODES_A_CODE + NODES_A_MODULE * self->module_count;
    return code->nodes >= allowed && !find_node(self, context, code_id, module ? module : code->first_line, owner);
}

static inline int32_t line_node(Recorder *self, const Thread *thread, const Frame *frame, int line) {
    if (frame->context != NO_PATH) {
        return child_node(self, frame->context, frame->id, line, thread->owner);
    }
    for (const Frame *outer = thread->frames.items; outer <= frame; outer++) {
        const Node *caller = &self->nodes[outer->caller];
        if (caller->code_id == frame->id && caller->line == line) {
            return child_node(self, NO_PATH_REPEATED, frame->id, line, thread->owner);
        }
    }
    return child_node(self, NO_PATH, frame->id, line, thread->owner);
}

/* The node that counts the calls of some code. */
static inline int32_t calls_node(Recorder *self, int32_t code_id, int32_t owner) {
    if (owner) {
        return child_node(self, 0, code_id, CALLS, owner);
    }
    if (!self->codes.items[code_id].calls_node) {
        self->codes.items[code_id].calls_node = add_node(self, 0, code_id, CALLS, 0);
    }
    return self->codes.items[code_id].calls_node;
}
