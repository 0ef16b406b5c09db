/* The recorder's state. recorder.py says what a recorder does, and ipc/layout.py what
   it shares with the collector. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <frameobject.h>
#include <stdbool.h>

#include "../../../ipc/ring.h"
#include "../../native/containers.h"
#include "clock.h"

enum { MAX_PROBES = 64 };

/* A row of the shared table of nodes. */
typedef struct {
    int64_t parent;
    int64_t code_id;
    int64_t line;
    int64_t owner;
    int64_t hits;
    int64_t wall_ns;
    int64_t cpu_ns;
    int64_t cpu_wall_ns;
    int64_t detached_ns;
} Node;
_Static_assert(sizeof(Node) == 8 * NODE_WORDS, "a node is as in layout.py");

/* A row of the shared table of threads. */
typedef struct {
    int64_t ident;
    int64_t node;
    int64_t line_start;
    int64_t charged_until;
    int64_t in_callback;
    int64_t unused[3];
} Position;
_Static_assert(sizeof(Position) == 8 * THREAD_WORDS, "a position is as in layout.py");

/* How a code object is treated. See kinds.py. */
typedef struct {
    int kind;
    int id;
    int probe;
    int first_offset;
} CodeClass;

/* What the tree holds of one code id. */
typedef struct {
    int32_t calls_node;
    int32_t first_line;
    int32_t node_count;
} CodeInTree;

/* The steps of one key that have not been sent yet. */
typedef struct {
    int64_t count;
    int64_t start;
    int64_t end;
    int64_t busy_ns;
    int64_t owner;
    int64_t rows_sent;
    int64_t sent_at;
} PendingSteps;

typedef struct {
    PyObject *code;  /* only compared */
    int32_t context; /* the node that its lines hang under, or NO_PATH */
    int32_t caller;
    int kind;
    int id;
    int64_t started; /* 0 for a resumption */
    int64_t entered;
} Frame;

typedef struct {
    unsigned long ident;
    Position *at;
    int function_depth;
    bool last_was_short;
    int32_t owner;         /* the number of the block that it runs for, or 0 */
    PyObject *owner_value; /* of the context variable, when `owner` was read */
    int64_t logged_at;
    double tracing_ns; /* since the last row of the log */
    int64_t cpu_read_at;
    int64_t cpu_ns;
    int32_t probe_depth[MAX_PROBES];
    VECTOR(Frame) frames;
} Thread;

/* The fields of Callbacks and of Views, in recorder.py. */
typedef enum {
    CLASSIFY,
    ON_PROBE,
    ON_TICK,
    ON_BOUNDARY,
    ON_CALL,
    ON_MODULE,
    OWNER_NUMBER,
    MODULE_NUMBERS,
    OWNER_VARIABLE,
    DISABLE,
    CALLBACK_COUNT,
} Callback;

typedef enum { HEADER, THREADS, NODES, LINES, MARKS, STEPS, VIEW_COUNT } View;

typedef struct {
    PyObject_HEAD
    PyObject *callbacks[CALLBACK_COUNT];
    Py_buffer views[VIEW_COUNT];
    int64_t *header;
    Node *nodes;
    Ring lines;
    Ring marks;
    Ring steps;

    /* Python sees these. */
    char is_native;
    char active;
    char counting_only;
    char reports_calls;
    char follows_owners;
    long long deadline;
    long long boundary_ns;
    double line_cost_ns;
    double instruction_cost_ns;
    double call_cost_ns;
    double other_call_cost_ns;
    long long failed_at;
    PyObject *uncaught_exit;

    PyFrameObject *exiting_frame; /* only compared */
    uint64_t revision;            /* counts the changes that make an answer stale */
    uint64_t generation;          /* a stored class of another one is out of date */
    int forks;                    /* as `fork_count` was when it was made */

    Table node_index;
    VECTOR(int32_t) contexts; /* for each node, what its callees hang under */
    VECTOR(CodeInTree) codes; /* by code id */
    int32_t module_count;

    VECTOR(PendingSteps) pending; /* by key */
    int64_t steps_sent_at;

    VECTOR(Thread *) threads;
    Thread *recent_thread;
} Recorder;

/* The forks that led to this process. */
extern int fork_count;

/* A child must not write to the memory that its parent shares. */
static inline bool is_forked(const Recorder *self) {
    return self->forks != fork_count;
}

static inline bool is_on(const Recorder *self) {
    return self->active && !is_forked(self);
}

/* Stops recording, since running out of memory must not become the program's
   exception. The session's end reports it. */
static inline void give_up(Recorder *self) {
    self->active = false;
    if (!self->failed_at) {
        self->failed_at = now_ns();
    }
}
