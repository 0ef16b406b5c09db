/* What the recorder does on a call, a line and a return. python_recorder.py is its readable twin. */
#include "clock.h"
#include "interpreter.h"
#include "state.h"

static int forks; /* that led to this process: a child must not write to its parent's memory */
#define IS_ON(self) ((self)->active && (self)->forks == forks)

static inline void log_line(Recorder *self, Thread *thread, int64_t now) {
    int64_t start = thread->at->line_start;
    int is_short = now - start < SHORT_NS;
    if (!is_short || !thread->last_was_short || start - thread->logged_at >= MERGE_NS) {
        int64_t row[] = {start, (int64_t)((uint64_t)thread->at->ident << 32 | (uint64_t)thread->at->node)};
        ring_put(&self->lines, row, sizeof row);
        thread->logged_at = start;
    }
    thread->last_was_short = is_short;
}

static int is_idle(const Thread *thread) {
    for (int probe = 0; probe < PROBE_LIMIT; probe++)
        if (thread->probe_depth[probe]) return 0;
    return !thread->frames.count && !thread->at->node && !thread->at->in_callback;
}

static Thread *find_thread(Recorder *self, unsigned long ident) {
    Thread *thread = NULL;
    for (size_t at = 0; at < self->threads.count; at++)
        if (self->threads.items[at]->ident == ident) return self->recent = self->threads.items[at];
    for (size_t at = 0; !thread && self->threads.count >= MAX_THREADS / 16 && at < self->threads.count; at++)
        if (is_idle(self->threads.items[at])) log_line(self, thread = self->threads.items[at], INT64_MAX);
    if (!thread) {
        if (self->threads.count >= MAX_THREADS || !HAS_ROOM(self->threads) || !(thread = calloc(1, sizeof(Thread))))
            return NULL;
        thread->at = (Position *)self->views[THREADS].buf + self->threads.count;
        self->threads.items[self->threads.count++] = thread;
    }
    int64_t now = now_ns();
    thread->ident = ident;
    *thread->at = (Position){(uint32_t)ident, 0, now, now};
    STORE(self->header[THREAD_COUNT], (int64_t)self->threads.count);
    return self->recent = thread;
}

static inline Thread *this_thread(Recorder *self) {
    unsigned long ident = PyThread_get_thread_ident();
    return self->recent && self->recent->ident == ident ? self->recent : find_thread(self, ident);
}

static inline void mark(Recorder *self, int64_t time, int64_t activity, int64_t value) {
    int64_t row[] = {time, (uint32_t)PyThread_get_thread_ident(), activity, value};
    ring_put(&self->marks, row, sizeof row);
}

/* Gives the time so far to the thread's line, and returns the present. */
static inline int64_t charge(Recorder *self, Thread *thread, int64_t now) {
    Position *at = thread->at;
    Node *node = &self->nodes[at->node];
    if (self->failed_at) {
        return now;
    }
    if (now - thread->cpu_read_at >= CPU_SAMPLE_NS) {
        int64_t cpu = process_time_ns();
        now = now_ns(); /* a crowded core is often taken away at that system call, and the line has earned it */
        int64_t elapsed = now - at->charged_until, unsampled = now - thread->cpu_read_at;
        if (!at->in_callback && elapsed >= 5 * CPU_SAMPLE_NS && unsampled <= elapsed + 2 * CPU_SAMPLE_NS) {
            node->cpu_ns += cpu - thread->cpu_ns;
            node->cpu_wall_ns += unsampled;
        }
        thread->cpu_read_at = now;
        thread->cpu_ns = cpu;
    }
    int64_t elapsed = now - at->charged_until;
    at->charged_until = now;
    if (!at->in_callback) node->wall_ns += elapsed;
    return now;
}

/* Calls Python, on no line's time. Takes over `arguments`. */
static PyObject *call_back(Recorder *self, Thread *thread, PyObject *callback, PyObject *arguments) {
    if (!arguments) return NULL;
    int64_t start = charge(self, thread, now_ns());
    thread->at->in_callback++;
    Py_INCREF(callback);
    lend_frames(CALLBACK_FRAMES);
    PyObject *result = PyObject_Call(callback, arguments, NULL);
    lend_frames(-CALLBACK_FRAMES);
    Py_DECREF(callback);
    Py_DECREF(arguments);
    if (self->forks != forks) return result;
    int64_t end = thread->at->charged_until = now_ns();
    if (!--thread->at->in_callback && end - start >= NOTABLE_NS) mark(self, start, OURS, end - start);
    return result;
}

static int notify(Recorder *self, Thread *thread, int callback, PyObject *arguments) {
    PyObject *result = call_back(self, thread, self->objects[callback], arguments);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int tick(Recorder *self, Thread *thread) {
    self->deadline = now_ns() + 1000000000; /* the callback sets the next, unless an exception cuts it short */
    return notify(self, thread, ON_TICK, PyTuple_New(0));
}

static int ask_for_owner(Recorder *self, Thread *thread) {
    uint64_t revision;
    long owner;
    do {
        revision = self->revision;
        PyObject *answer = call_back(self, thread, self->objects[ON_OWNER], PyTuple_New(0));
        if (!answer) {
            return -1;
        }
        owner = PyLong_AsLong(answer);
        Py_DECREF(answer);
    } while (revision != self->revision);
    PyObject *value;
    if (PyContextVar_Get(self->objects[OWNER_VARIABLE], NULL, &value) < 0) {
        return -1;
    }
    thread->owner = (int32_t)owner;
    Py_XSETREF(thread->owner_value, value);
    return 0;
}

/* Tasks and greenlets take turns in a thread unannounced, but each has a context of its own. */
static inline int update_owner(Recorder *self, Thread *thread) {
    if (!self->follows_owners) {
        return 0;
    }
    PyObject *value;
    if (PyContextVar_Get(self->objects[OWNER_VARIABLE], NULL, &value) < 0) {
        return -1;
    }
    int is_known = value && value == thread->owner_value;
    Py_XDECREF(value);
    return is_known ? 0 : ask_for_owner(self, thread);
}

static inline int move_to(Recorder *self, Thread *thread, int32_t node, int64_t now, int is_line) {
    Position *at = thread->at;
    int64_t previous = at->node, start = at->line_start;
    now = charge(self, thread, now);
    log_line(self, thread, now);
    at->line_start = now;
    STORE(at->node, node);
    if (self->boundary_ns < 0 || now - start < self->boundary_ns) return 0;
    return notify(self, thread, ON_BOUNDARY, Py_BuildValue("iiiL", (int)previous, node, is_line, (long long)start));
}

/* A code object's class is kept in the object itself, so none is held on to. */
static int set_class(Recorder *self, PyObject *code, Class class) {
    if (class.id >> 20 || !know_code(self, class.id)) return give_up(self);
    uint64_t offset = class.first_offset >= 8190 ? 8191 : class.first_offset + 1;
    return set_extra(code, self->generation << 42 | offset << 29 | (uint64_t)class.id << 9 | class.probe << 3 | class.kind);
}

static int classify(Recorder *self, PyObject *code, Class *found) {
    Thread *thread = this_thread(self);
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    *found = (Class){IGNORED};
    if (!thread || !frame) return 0;
    uint64_t revision;
    do { /* another thread may change the selection while the callback runs */
        revision = self->revision;
        PyObject *answer = call_back(self, thread, self->objects[CLASSIFY], PyTuple_Pack(2, code, frame));
        if (!answer) {
            return -1;
        }
        int parsed = PyArg_ParseTuple(answer, "iiii", &found->kind, &found->id, &found->probe, &found->first_offset);
        Py_DECREF(answer);
        if (!parsed) {
            return -1;
        }
    } while (revision != self->revision);
    if (set_class(self, code, *found) < 0) {
        return -1;
    }
    if (!IS_ON(self)) *found = (Class){IGNORED};
    return 0;
}

static inline int look_up(Recorder *self, PyObject *code, Class *found) {
    uint64_t word = get_extra(code);
    if (word >> 42 != self->generation) return classify(self, code, found);
    int offset = word >> 29 & 8191;
    *found = (Class){word & 7, word >> 9 & 0xFFFFF, word >> 3 & 63, offset == 8191 ? INT32_MAX : offset - 1};
    return 0;
}

static void send_steps(Recorder *self, size_t key) {
    PendingSteps *steps = &self->pending.items[key];
    int64_t row[] = {(int64_t)key << 32 | steps->count, steps->start, steps->end, steps->busy_ns, steps->owner};
    self->steps_sent_at = steps->sent_at = steps->end;
    if (!ring_put(&self->steps, row, sizeof row)) return;
    steps->sent++;
    steps->count = steps->busy_ns = 0;
}

/* Very short steps are sent several to a row. */
static int add_step(Recorder *self, size_t key, int64_t start, int64_t end, int32_t owner) {
    REACH(self->pending, key, self);
    PendingSteps *steps = &self->pending.items[key];
    if (steps->count && steps->owner != owner) {
        send_steps(self, key);
    }
    if (!steps->count++) steps->start = start;
    steps->owner = owner;
    steps->end = end;
    steps->busy_ns += end - start;
    int is_due = end - steps->sent_at >= STEP_NS && (key < FIRST_CALL_KEY || end - self->steps_sent_at >= MERGE_NS);
    if (steps->sent < SINGLE_STEPS || is_due) send_steps(self, key);
    return 0;
}

static Frame *push_frame(Recorder *self, Thread *thread, PyObject *code, Class class, int module, int64_t now) {
    if (!HAS_ROOM(thread->frames)) return give_up(self), NULL;
    int32_t caller = (int32_t)thread->at->node, context = self->contexts.items[caller];
    if (is_one_path_too_many(self, context, class.id, module, thread->owner)) context = NO_PATH;
    Frame *frame = &thread->frames.items[thread->frames.count++];
    *frame = (Frame){code, context, caller, class.kind, class.id, 0, now};
    thread->function_depth += class.kind == FUNCTION || class.kind == REGION;
    return frame;
}

static Frame pop_frame(Recorder *self, Thread *thread, int64_t now) {
    Frame frame = thread->frames.items[--thread->frames.count];
    thread->function_depth -= frame.kind == FUNCTION || frame.kind == REGION;
    if (frame.context == NO_PATH) self->nodes[frame.caller].detached_ns += now - frame.entered;
    return frame;
}

/* Finds the innermost frame of `code`, and drops frames above it whose returns were never seen. */
static Frame *unwind_to(Recorder *self, Thread *thread, PyObject *code, int64_t now) {
    size_t depth = thread->frames.count;
    while (depth && thread->frames.items[depth - 1].code != code) depth--;
    while (depth && thread->frames.count > depth) pop_frame(self, thread, now);
    return depth ? &thread->frames.items[depth - 1] : NULL;
}

static int probe(Recorder *self, Thread *thread, int number, int entering) {
    int32_t *depth = &thread->probe_depth[number];
    if (entering ? (*depth)++ : !*depth || --*depth) return 0;
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    return frame ? notify(self, thread, ON_PROBE, Py_BuildValue("iiO", number, entering, frame)) : 0;
}

/* The number of the nn.Module that is being called, or -1 with an exception. */
static int module_number(Recorder *self, Thread *thread, PyFrameObject *frame) {
    PyObject *module = first_argument(frame);
    if (!module) return 0;
    PyObject *key = PyLong_FromVoidPtr(module);
    PyObject *number = key ? Py_XNewRef(PyDict_GetItem(self->objects[MODULE_NUMBERS], key)) : NULL;
    if (key && !number) number = call_back(self, thread, self->objects[ON_MODULE], PyTuple_Pack(2, module, frame));
    int result = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    Py_XDECREF(key);
    Py_DECREF(module);
    if (result > self->module_count) self->module_count = result;
    return result;
}

/* `resumed_line` is 0 for a fresh call. */
static int begin(Recorder *self, Thread *thread, PyObject *code, Class class, int module, int resumed_line) {
    int64_t now = now_ns();
    Frame *frame = push_frame(self, thread, code, class, module, now);
    if (!frame) return 0;
    frame->started = resumed_line ? 0 : now;
    if (self->counting_only || (class.kind == MODULE && !module)) return 0;
    if (!resumed_line && class.kind != MODULE) {
        self->nodes[calls_node(self, class.id, thread->owner)].hits++;
    }
    if (class.kind < REGION && !resumed_line) return 0;
    int32_t node = line_node(self, thread, frame, class.kind == MODULE ? module : class.kind == REGION ? 0 : resumed_line);
    self->nodes[node].hits += !resumed_line;
    return move_to(self, thread, node, now, 0);
}

static int enter(Recorder *self, PyObject *code, Class class, int resumed_line) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    int module = class.kind == MODULE && !self->counting_only ? module_number(self, thread, PyEval_GetFrame()) : 0;
    if (module < 0 || (class.probe && probe(self, thread, class.probe, 1) < 0)) return -1;
    if (class.kind == IGNORED) {
        return 0;
    }
    if (update_owner(self, thread) < 0) {
        return -1;
    }
    return IS_ON(self) ? begin(self, thread, code, class, module, resumed_line) : 0;
}

enum { UNWANTED_LINE = 1 };

/* Returns -1 with an exception, and UNWANTED_LINE if such lines are not recorded at present. */
static inline int run_line(Recorder *self, PyObject *code, int line) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    if (update_owner(self, thread) < 0) {
        return -1;
    }
    int64_t now = now_ns();
    if (now >= self->deadline) {
        if (tick(self, thread) < 0) return -1;
        now = now_ns();
    }
    if (!IS_ON(self)) return 0;
    if (self->counting_only) return UNWANTED_LINE;
    Frame *frame = thread->frames.count ? &thread->frames.items[thread->frames.count - 1] : NULL;
    if (!frame || frame->code != code) {
        Class class;
        if (look_up(self, code, &class) < 0) return -1;
        if (class.kind == IGNORED || class.kind >= REGION) return UNWANTED_LINE;
        now = now_ns();
        /* A frame that was running before recording began joins at its next line. */
        if (!(frame = unwind_to(self, thread, code, now)) && !(frame = push_frame(self, thread, code, class, 0, now)))
            return 0;
    }
    if (frame->kind >= REGION) return 0;
    int32_t node = line_node(self, thread, frame, line);
    self->nodes[node].hits++;
    return move_to(self, thread, node, now, 1);
}

static int end(Recorder *self, Thread *thread, PyObject *code) {
    int64_t now = now_ns();
    if (!unwind_to(self, thread, code, now)) return 0;
    Frame frame = pop_frame(self, thread, now);
    if (move_to(self, thread, frame.caller, now, 0) < 0) return -1;
    if ((frame.kind != FUNCTION && frame.kind != REGION) || thread->function_depth) return 0;
    int is_step = frame.started && !thread->probe_depth[USER_IMPORT] && !thread->probe_depth[LIBRARY_IMPORT];
    if (is_step && !self->counting_only) add_step(self, FIRST_CALL_KEY + frame.id, frame.started, now, thread->owner);
    if (!self->reports_calls) return 0;
    return notify(self, thread, ON_CALL, Py_BuildValue("iL", frame.id, (long long)(is_step ? now - frame.started : -1)));
}

/* Code that another thread has taken out of the selection may still have a frame here. */
static inline int is_innermost(const Thread *thread, PyObject *code) {
    return thread->frames.count && thread->frames.items[thread->frames.count - 1].code == code;
}

static inline int leave(Recorder *self, PyObject *code, Class class) {
    Thread *thread = this_thread(self);
    if (!thread) return give_up(self);
    if ((class.kind != IGNORED || is_innermost(thread, code)) && end(self, thread, code) < 0) return -1;
    if (class.probe && IS_ON(self) && probe(self, thread, class.probe, 0) < 0) return -1;
    /* One line may hold the whole training loop, and never give a tick of its own. */
    return class.probe && IS_ON(self) && now_ns() >= self->deadline ? tick(self, thread) : 0;
}
