/* The C line recorder: its Python type, and its hooks into the interpreter. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#include "events.h"

#if PY_VERSION_HEX >= 0x030C0000

/* sys.monitoring callbacks. The first argument is always the code object. */

static PyObject *started(Recorder *self, PyObject *const *arguments, int resumed) {
    Code code;
    if (!self->active) Py_RETURN_NONE;
    if (look_up(self, arguments[0], &code) < 0) return NULL;
    if (code.kind == IGNORED) return Py_NewRef(self->disable);
    int line = resumed ? PyCode_Addr2Line((PyCodeObject *)code.code, (int)PyLong_AsLong(arguments[1])) : 0;
    if (resumed && line <= 0) line = ((PyCodeObject *)code.code)->co_firstlineno;
    return enter(self, &code, line) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *on_start(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    return started(self, arguments, 0);
}

static PyObject *on_resume(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    return started(self, arguments, 1);
}

static PyObject *on_throw(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *result = started(self, arguments, 1);
    Py_XDECREF(result);
    return result ? Py_NewRef(Py_None) : NULL; /* this event cannot be disabled */
}

static PyObject *on_line(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    if (self->active && run_line(self, arguments[0], (int)PyLong_AsLong(arguments[1])) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *on_return(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    Code code;
    if (!self->active) Py_RETURN_NONE;
    if (look_up(self, arguments[0], &code) < 0 || (code.kind != IGNORED && leave(self, &code) < 0)) return NULL;
    Py_RETURN_NONE;
}

#else

/* The trace function of Python 3.10 and 3.11. */

static Py_ssize_t trace_lines_offset; /* of frame.f_trace_lines: setting it by name costs 40 ns a call */

/* A tracer that was there first, such as coverage.py's, goes on being called in its thread. */
static PyThreadState *chained_thread;
static Py_tracefunc chained_function;
static PyObject *chained_object;

static int trace(PyObject *object, PyFrameObject *frame, int event, PyObject *argument);

static int handle(Recorder *self, PyFrameObject *frame, PyObject *code_object, int event, int chained) {
    if (event == PyTrace_LINE) {
        int line = PyFrame_GetLineNumber(frame);
        return line > 0 ? run_line(self, code_object, line) : 0;
    }
    Code code;
    if (look_up(self, code_object, &code) < 0) return -1;
    if (event == PyTrace_RETURN) return code.kind == IGNORED ? 0 : leave(self, &code);
    if (!chained) ((char *)frame)[trace_lines_offset] = code.kind != IGNORED && code.kind < REGION;
    if (code.kind == IGNORED) return 0;
#if PY_VERSION_HEX >= 0x030B0000
    int offset = PyFrame_GetLasti(frame);
#else
    int offset = frame->f_lasti;
#endif
    int line = offset > code.first_offset ? PyFrame_GetLineNumber(frame) : 0;
    return enter(self, &code, line < 0 ? ((PyCodeObject *)code_object)->co_firstlineno : line);
}

static int trace(PyObject *object, PyFrameObject *frame, int event, PyObject *argument) {
    Recorder *self = (Recorder *)object;
    int chained = chained_function && chained_thread == PyThreadState_Get();
    if (chained && chained_function(chained_object, frame, event, argument) < 0) return -1;
    if (!self->active || event == PyTrace_EXCEPTION || event == PyTrace_OPCODE) return 0;
    PyObject *code = (PyObject *)PyFrame_GetCode(frame);
    Py_INCREF(object); /* a callback may uninstall us */
    int status = handle(self, frame, code, event, chained);
    Py_DECREF(object);
    Py_DECREF(code);
    return status;
}

#define FOR_EACH_THREAD(state) \
    for (PyThreadState *state = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); state; \
         state = PyThreadState_Next(state))

static PyObject *install(Recorder *self, PyObject *may_chain) {
    PyThreadState *current = PyThreadState_Get();
    if (may_chain == Py_True && current->c_tracefunc && current->c_traceobj != (PyObject *)self) {
        chained_thread = current;
        chained_function = current->c_tracefunc;
        Py_XINCREF(current->c_traceobj);
        Py_XSETREF(chained_object, current->c_traceobj);
        PyEval_SetTrace(trace, (PyObject *)self);
    }
    FOR_EACH_THREAD(state)
        if (!state->c_tracefunc && _PyEval_SetTrace(state, trace, (PyObject *)self) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *uninstall(Recorder *self, PyObject *unused) {
    FOR_EACH_THREAD(state) {
        if (state->c_traceobj != (PyObject *)self) continue;
        int chained = chained_function && state == chained_thread;
        if (_PyEval_SetTrace(state, chained ? chained_function : NULL, chained ? chained_object : NULL) < 0)
            return NULL;
    }
    chained_function = NULL;
    Py_CLEAR(chained_object);
    Py_RETURN_NONE;
}

/* threading, and code that saves and restores sys.gettrace(), install us as a Python callable. */
static PyObject *call(Recorder *self, PyObject *arguments, PyObject *keywords) {
    PyObject *frame, *argument;
    const char *event;
    if (!PyArg_ParseTuple(arguments, "O!sO", &PyFrame_Type, &frame, &event, &argument)) return NULL;
    if (!self->active || strcmp(event, "call")) Py_RETURN_NONE;
    if (PyThreadState_Get()->c_traceobj == (PyObject *)self) PyEval_SetTrace(trace, (PyObject *)self);
    if (trace((PyObject *)self, (PyFrameObject *)frame, PyTrace_CALL, argument) < 0) return NULL;
    Py_RETURN_NONE;
}

#endif

static void charge_all(Recorder *self) {
    int64_t now = now_ns();
    for (size_t at = 0; at < self->threads.count; at++) charge(self, self->threads.items[at], now);
}

static PyObject *pause_all(Recorder *self, PyObject *unused) {
    charge_all(self);
    self->pauses++;
    Py_RETURN_NONE;
}

static PyObject *resume_all(Recorder *self, PyObject *unused) {
    charge_all(self);
    self->pauses--;
    int64_t now = now_ns(), cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    for (size_t at = 0; at < self->threads.count; at++) {
        self->threads.items[at]->cpu_read_at = now;
        self->threads.items[at]->cpu_ns = cpu;
    }
    Py_RETURN_NONE;
}

static PyObject *forget_codes(Recorder *self, PyObject *unused) {
    Code *codes = self->codes.items;
    size_t count = self->codes.count;
    memset(&self->codes, 0, sizeof self->codes);
    memset(self->code_index.slots, 0, (self->code_index.mask + 1) * sizeof(Slot));
    self->code_index.count = 0;
    while (count) Py_DECREF(codes[--count].code);
    free(codes);
    Py_RETURN_NONE;
}

static PyObject *reset_frames(Recorder *self, PyObject *all_threads) {
    charge_all(self);
    self->reset_at = now_ns();
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        if (all_threads != Py_True && thread->ident != PyThread_get_thread_ident()) continue;
        thread->frames.count = 0;
        thread->node = thread->function_depth = 0;
        if (all_threads == Py_True) memset(thread->probe_depth, 0, sizeof thread->probe_depth);
        if (self->logging) log_node(self, thread, self->reset_at);
        thread->line_start = self->reset_at;
    }
    Py_RETURN_NONE;
}

static PyObject *adopt(Recorder *self, PyObject *arguments) {
    Code code = {0};
    int line;
    if (!PyArg_ParseTuple(arguments, "Oiii", &code.code, &code.kind, &code.id, &line)) return NULL;
    return enter(self, &code, line > 0 ? line : 1) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *current_node(Recorder *self, PyObject *unused) {
    Thread *thread = this_thread(self);
    return PyLong_FromLong(thread ? thread->node : 0);
}

static PyObject *line_start(Recorder *self, PyObject *unused) {
    Thread *thread = this_thread(self);
    return PyLong_FromLongLong(thread ? thread->line_start : 0);
}

static PyObject *add_time(Recorder *self, PyObject *arguments) {
    Py_ssize_t node;
    long long nanoseconds;
    if (!PyArg_ParseTuple(arguments, "nL", &node, &nanoseconds)) return NULL;
    if (node >= 0 && (size_t)node < self->tree.nodes.count)
        self->tree.nodes.items[node].counters.wall_ns += nanoseconds;
    Py_RETURN_NONE;
}

static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static PyObject *describe_node(Recorder *self, PyObject *index) {
    Py_ssize_t at = PyLong_AsSsize_t(index);
    if (at < 0 || (size_t)at >= self->tree.nodes.count) return PyErr_Format(PyExc_IndexError, "no such node");
    Node node = self->tree.nodes.items[at];
    return Py_BuildValue("iii", node.parent, node.code_id, node.line);
}

static PyObject *take_counters(Recorder *self, PyObject *unused) {
    charge_all(self);
    PyObject *rows = PyList_New(0);
    for (size_t at = 1; rows && at < self->tree.nodes.count; at++) {
        Counters c = self->tree.nodes.items[at].counters;
        if (!c.hits && !c.wall_ns) continue;
        self->tree.nodes.items[at].counters = (Counters){0, 0, 0, 0};
        if (append_new(rows, Py_BuildValue("nLLLL", (Py_ssize_t)at, (long long)c.hits, (long long)c.wall_ns,
                                           (long long)c.cpu_ns, (long long)c.cpu_wall_ns)) < 0)
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *take_call_counts(Recorder *self, PyObject *unused) {
    size_t size = self->call_counts.count * sizeof(int64_t);
    PyObject *counts = PyBytes_FromStringAndSize((char *)self->call_counts.items, size);
    if (counts && size) memset(self->call_counts.items, 0, size);
    return counts;
}

static PyObject *take_outer_calls(Recorder *self, PyObject *unused) {
    size_t size = self->outer_calls.count * sizeof(Call);
    self->outer_calls.count = 0;
    return PyBytes_FromStringAndSize((char *)self->outer_calls.items, size);
}

static PyObject *take_logs(Recorder *self, PyObject *unused) {
    PyObject *logs = PyList_New(0);
    int64_t now = now_ns();
    for (size_t at = 0; logs && at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        PyObject *log = PyBytes_FromStringAndSize((char *)thread->log.items, thread->log.count * sizeof(LogEntry));
        thread->log.count = 0;
        if (thread->node && HAS_ROOM(thread->log))
            thread->log.items[thread->log.count++] = (LogEntry){now, thread->node};
        if (!log || append_new(logs, Py_BuildValue("kN", thread->ident, log)) < 0) Py_CLEAR(logs);
    }
    return logs;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *callbacks[5];
    if (!PyArg_UnpackTuple(arguments, "Recorder", 5, 5, callbacks, callbacks + 1, callbacks + 2, callbacks + 3,
                           callbacks + 4))
        return NULL;
    Recorder *self = (Recorder *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->classify = Py_NewRef(callbacks[0]);
    self->on_probe = Py_NewRef(callbacks[1]);
    self->on_tick = Py_NewRef(callbacks[2]);
    self->on_boundary = Py_NewRef(callbacks[3]);
    self->disable = Py_NewRef(callbacks[4]);
    self->deadline = INT64_MAX;
    self->boundary_ns = -1;
    if (!table_resize(&self->tree.index, 1024) || !table_resize(&self->code_index, 1024) ||
        !HAS_ROOM(self->tree.nodes)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->tree.nodes.items[self->tree.nodes.count++] = (Node){0, -1, 0, 0, {0, 0, 0, 0}};
    return (PyObject *)self;
}

static int traverse(Recorder *self, visitproc visit, void *arg) {
    Py_VISIT(self->classify);
    Py_VISIT(self->on_probe);
    Py_VISIT(self->on_tick);
    Py_VISIT(self->on_boundary);
    return 0;
}

static void destroy(Recorder *self) {
    PyObject_GC_UnTrack(self);
    PyObject *references[] = {self->classify, self->on_probe, self->on_tick, self->on_boundary, self->disable};
    for (int at = 0; at < 5; at++) Py_XDECREF(references[at]);
    for (size_t at = 0; at < self->codes.count; at++) Py_DECREF(self->codes.items[at].code);
    for (size_t at = 0; at < self->threads.count; at++) {
        free(self->threads.items[at]->frames.items);
        free(self->threads.items[at]->log.items);
        free(self->threads.items[at]);
    }
    void *blocks[] = {self->threads.items, self->codes.items, self->code_index.slots, self->tree.nodes.items,
                      self->tree.index.slots, self->call_counts.items, self->outer_calls.items};
    for (int at = 0; at < 7; at++) free(blocks[at]);
    Py_TYPE(self)->tp_free(self);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
static PyMethodDef methods[] = {
#if PY_VERSION_HEX >= 0x030C0000
    METHOD("on_start", on_start, METH_FASTCALL),
    METHOD("on_resume", on_resume, METH_FASTCALL),
    METHOD("on_throw", on_throw, METH_FASTCALL),
    METHOD("on_line", on_line, METH_FASTCALL),
    METHOD("on_return", on_return, METH_FASTCALL),
#else
    METHOD("install", install, METH_O),
    METHOD("uninstall", uninstall, METH_NOARGS),
#endif
    METHOD("pause", pause_all, METH_NOARGS),
    METHOD("resume", resume_all, METH_NOARGS),
    METHOD("forget_codes", forget_codes, METH_NOARGS),
    METHOD("reset_frames", reset_frames, METH_O),
    METHOD("adopt", adopt, METH_VARARGS),
    METHOD("current_node", current_node, METH_NOARGS),
    METHOD("line_start", line_start, METH_NOARGS),
    METHOD("add_time", add_time, METH_VARARGS),
    METHOD("describe_node", describe_node, METH_O),
    METHOD("take_counters", take_counters, METH_NOARGS),
    METHOD("take_call_counts", take_call_counts, METH_NOARGS),
    METHOD("take_outer_calls", take_outer_calls, METH_NOARGS),
    METHOD("take_logs", take_logs, METH_NOARGS),
    {NULL},
};

#define MEMBER(name, type) {#name, type, offsetof(Recorder, name), 0, NULL}
static PyMemberDef members[] = {
    MEMBER(active, T_BOOL),       MEMBER(logging, T_BOOL),      MEMBER(counting_only, T_BOOL),
    MEMBER(tick_on_call, T_BOOL), MEMBER(deadline, T_LONGLONG), MEMBER(boundary_ns, T_LONGLONG),
    {NULL},
};

static PyTypeObject RecorderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "syncprof.lines._recorder.Recorder",
    .tp_basicsize = sizeof(Recorder),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
    .tp_members = members,
#if PY_VERSION_HEX < 0x030C0000
    .tp_call = (ternaryfunc)call,
#endif
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_recorder", NULL, -1};

PyMODINIT_FUNC PyInit__recorder(void) {
#if PY_VERSION_HEX < 0x030C0000
    for (PyMemberDef *member = PyFrame_Type.tp_members; member->name; member++)
        if (!strcmp(member->name, "f_trace_lines")) trace_lines_offset = member->offset;
    if (!trace_lines_offset) return PyErr_Format(PyExc_ImportError, "frames have no f_trace_lines");
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &RecorderType) < 0) Py_CLEAR(module);
    return module;
}
