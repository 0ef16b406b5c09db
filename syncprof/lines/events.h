/* What the recorder does on a call, a line and a return. python_recorder.py is its readable twin. */
#include "clock.h"
#include "tree.h"

enum { IGNORED, FUNCTION, BODY, INLINE, REGION, PROBE };
#define SHORT_NS 1000        /* nothing can be launched in less, so the log may merge such lines */
#define MERGE_NS 20000       /* the longest stretch that one merged log entry may cover */
#define CPU_SAMPLE_NS 200000 /* the CPU clock is slow to read: at most once in this time */
#define PROBE_LIMIT 64

typedef struct { PyObject *code; int kind, id, first_offset; } Code;
typedef struct { PyObject *code; int32_t context, caller; int kind, id; int64_t started; } Frame;
typedef struct { int64_t time, node; } LogEntry;
typedef struct { int64_t code_id, start, end; } Call;

typedef struct {
    unsigned long ident;
    int32_t node;
    int function_depth, in_callback, last_was_short;
    int64_t charged_until, line_start, cpu_read_at, cpu_ns;
    int32_t probe_depth[PROBE_LIMIT];
    VECTOR(Frame) frames;
    VECTOR(LogEntry) log;
} Thread;

typedef struct {
    PyObject_HEAD
    PyObject *classify, *on_probe, *on_tick, *on_boundary, *disable;
    char active, logging, counting_only, tick_on_call;
    int pauses;
    long long deadline, boundary_ns;
    int64_t reset_at;
    Tree tree;
    Table code_index;
    VECTOR(Code) codes;
    VECTOR(int64_t) call_counts;
    VECTOR(Call) outer_calls;
    VECTOR(Thread *) threads;
    Thread *recent;
} Recorder;

/* Running out of memory must not become the program's exception: stop. The next cut says so. */
static int give_up(Recorder *self) {
    self->active = 0;
    return 0;
}

static Thread *find_thread(Recorder *self, unsigned long ident) {
    for (size_t at = 0; at < self->threads.count; at++)
        if (self->threads.items[at]->ident == ident) return self->recent = self->threads.items[at];
    Thread *thread = HAS_ROOM(self->threads) ? calloc(1, sizeof(Thread)) : NULL;
    if (!thread) return NULL;
    thread->ident = ident;
    thread->line_start = self->reset_at;
    thread->charged_until = now_ns();
    return self->recent = self->threads.items[self->threads.count++] = thread;
}

static inline Thread *this_thread(Recorder *self) {
    unsigned long ident = PyThread_get_thread_ident();
    return self->recent && self->recent->ident == ident ? self->recent : find_thread(self, ident);
}

static inline void charge(Recorder *self, Thread *thread, int64_t now) {
    Counters *counters = &self->tree.nodes.items[thread->node].counters;
    int64_t elapsed = now - thread->charged_until;
    thread->charged_until = now;
    if (self->pauses || thread->in_callback) return;
    counters->wall_ns += elapsed;
    if (now - thread->cpu_read_at < CPU_SAMPLE_NS) return;
    int64_t cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    if (elapsed >= 5 * CPU_SAMPLE_NS && now - thread->cpu_read_at <= elapsed + 2 * CPU_SAMPLE_NS) {
        counters->cpu_ns += cpu - thread->cpu_ns;
        counters->cpu_wall_ns += now - thread->cpu_read_at;
    }
    thread->cpu_read_at = now;
    thread->cpu_ns = cpu;
}

/* Calls Python, on no line's time. Takes over `arguments`. */
static PyObject *call_back(Recorder *self, Thread *thread, PyObject *callback, PyObject *arguments) {
    if (!arguments) return NULL;
    charge(self, thread, now_ns());
    thread->in_callback++;
    Py_INCREF(callback);
    PyObject *result = PyObject_Call(callback, arguments, NULL);
    Py_DECREF(callback);
    Py_DECREF(arguments);
    thread->in_callback--;
    thread->charged_until = now_ns();
    return result;
}

static int notify(Recorder *self, Thread *thread, PyObject *callback, PyObject *arguments) {
    PyObject *result = call_back(self, thread, callback, arguments);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int tick(Recorder *self, Thread *thread) {
    self->deadline = INT64_MAX;
    return notify(self, thread, self->on_tick, PyTuple_New(0));
}

static inline void log_node(Recorder *self, Thread *thread, int64_t now) {
    int is_short = now - thread->line_start < SHORT_NS;
    LogEntry *last = thread->log.count ? &thread->log.items[thread->log.count - 1] : NULL;
    if (is_short && thread->last_was_short && last && now - last->time < MERGE_NS)
        last->node = thread->node;
    else if (HAS_ROOM(thread->log))
        thread->log.items[thread->log.count++] = (LogEntry){now, thread->node};
    else
        give_up(self);
    thread->last_was_short = is_short;
}

static inline int move_to(Recorder *self, Thread *thread, int32_t node, int64_t now, int is_line) {
    if (node < 0) return give_up(self);
    int32_t previous = thread->node;
    int64_t start = thread->line_start;
    charge(self, thread, now);
    thread->node = node;
    if (self->logging) log_node(self, thread, now);
    thread->line_start = now;
    if (self->boundary_ns < 0 || now - start < self->boundary_ns) return 0;
    int status = notify(self, thread, self->on_boundary,
                        Py_BuildValue("iiiL", previous, node, is_line, (long long)start));
    thread->line_start = thread->charged_until;
    return status;
}

static int classify(Recorder *self, PyObject *code, Code *found) {
    Thread *thread = this_thread(self);
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    *found = (Code){code, IGNORED, 0, 0};
    if (!thread || !frame) return 0;
    PyObject *answer = call_back(self, thread, self->classify, PyTuple_Pack(2, code, frame));
    if (!answer) return -1;
    int parsed = PyArg_ParseTuple(answer, "iii", &found->kind, &found->id, &found->first_offset);
    Py_DECREF(answer);
    if (!parsed) return -1;
    while (self->call_counts.count <= (size_t)found->id && HAS_ROOM(self->call_counts))
        self->call_counts.items[self->call_counts.count++] = 0;
    if (self->call_counts.count <= (size_t)found->id || !HAS_ROOM(self->codes) ||
        !table_put(&self->code_index, (uintptr_t)code, 0, (int32_t)self->codes.count + 1)) {
        found->kind = IGNORED;
        return give_up(self);
    }
    Py_INCREF(code); /* its address is the key, and must not be reused */
    self->codes.items[self->codes.count++] = *found;
    return 0;
}

static inline int look_up(Recorder *self, PyObject *code, Code *found) {
    int32_t index = table_slot(&self->code_index, (uintptr_t)code, 0)->index;
    if (!index) return classify(self, code, found);
    *found = self->codes.items[index - 1];
    return 0;
}

static int push_frame(Recorder *self, Thread *thread, const Code *code, int64_t started) {
    if (!HAS_ROOM(thread->frames)) return give_up(self);
    int32_t context = self->tree.nodes.items[thread->node].context;
    thread->frames.items[thread->frames.count++] =
        (Frame){code->code, context, thread->node, code->kind, code->id, started};
    thread->function_depth += code->kind == FUNCTION || code->kind == REGION;
    return 1;
}

/* Finds the innermost frame of `code`, and drops frames above it whose returns were never seen. */
static Frame *unwind_to(Thread *thread, PyObject *code) {
    size_t depth = thread->frames.count;
    while (depth && thread->frames.items[depth - 1].code != code) depth--;
    if (!depth) return NULL;
    for (; thread->frames.count > depth; thread->frames.count--) {
        int kind = thread->frames.items[thread->frames.count - 1].kind;
        thread->function_depth -= kind == FUNCTION || kind == REGION;
    }
    return &thread->frames.items[depth - 1];
}

static int probe(Recorder *self, Thread *thread, int id, int entering) {
    int32_t *depth = &thread->probe_depth[id % PROBE_LIMIT];
    if (entering ? (*depth)++ : !*depth || --*depth) return 0;
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    return frame ? notify(self, thread, self->on_probe, Py_BuildValue("iiO", id, entering, frame)) : 0;
}

/* `resumed_line` is 0 for a fresh call. */
static int enter(Recorder *self, const Code *code, int resumed_line) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    if (code->kind == PROBE) return probe(self, thread, code->id, 1);
    int64_t now = now_ns();
    if (!push_frame(self, thread, code, resumed_line ? 0 : now) || self->counting_only) return 0;
    int32_t context = thread->frames.items[thread->frames.count - 1].context;
    if (!resumed_line) self->call_counts.items[code->id]++;
    if (code->kind != REGION && !resumed_line) return 0;
    int32_t node = tree_child(&self->tree, context, code->id, code->kind == REGION ? 0 : resumed_line);
    if (node > 0 && !resumed_line) self->tree.nodes.items[node].counters.hits++;
    return move_to(self, thread, node, now, 0);
}

static inline int run_line(Recorder *self, PyObject *code, int line) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    int64_t now = now_ns();
    if (now >= self->deadline) {
        if (tick(self, thread) < 0) return -1;
        now = now_ns();
    }
    if (!self->active || self->counting_only) return 0;
    Frame *frame = thread->frames.count ? &thread->frames.items[thread->frames.count - 1] : NULL;
    if (!frame || frame->code != code) {
        Code found;
        if (look_up(self, code, &found) < 0) return -1;
        if (found.kind == IGNORED || found.kind >= REGION) return 0;
        /* A frame that was running before recording began joins at its next line. */
        if (!unwind_to(thread, code) && !push_frame(self, thread, &found, 0)) return 0;
        frame = &thread->frames.items[thread->frames.count - 1];
        now = now_ns();
    }
    if (frame->kind == REGION) return 0;
    int32_t node = tree_child(&self->tree, frame->context, frame->id, line);
    if (node > 0) self->tree.nodes.items[node].counters.hits++;
    return move_to(self, thread, node, now, 1);
}

static int leave(Recorder *self, const Code *code) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    if (code->kind == PROBE) return probe(self, thread, code->id, 0);
    Frame *top = unwind_to(thread, code->code);
    if (!top) return 0;
    Frame frame = *top;
    int64_t now = now_ns();
    int is_function = frame.kind == FUNCTION || frame.kind == REGION;
    thread->frames.count--;
    thread->function_depth -= is_function;
    if (move_to(self, thread, frame.caller, now, 0) < 0) return -1;
    if (!is_function || thread->function_depth) return 0;
    if (!HAS_ROOM(self->outer_calls)) return give_up(self);
    self->outer_calls.items[self->outer_calls.count++] = (Call){frame.id, frame.started, now};
    if (!self->tick_on_call && now < self->deadline) return 0;
    int status = tick(self, thread);
    /* A tick that starts recording adopts the running frames, and this one is among them still. */
    if (!(top = unwind_to(thread, code->code))) return status;
    thread->frames.count--;
    thread->function_depth--;
    return status < 0 ? status : move_to(self, thread, top->caller, now_ns(), 0);
}
