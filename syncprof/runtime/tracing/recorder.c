/* The C line recorder's Python type. python_recorder.py says what each method does. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <pthread.h>
#include <structmember.h>

#include "../module.h"
#include "hooks.h"

static uint64_t generations;

static PyObject *forget_codes(Recorder *self, PyObject *unused) {
    self->generation = generations++ % 0x3FFFFF + 1;
    self->revision++;
    Py_RETURN_NONE;
}

static PyObject *forget_owners(Recorder *self, PyObject *unused) {
    self->revision++;
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        if (!self->follows_owners) {
            thread->owner = 0;
        }
        Py_CLEAR(thread->owner_value);
    }
    Py_RETURN_NONE;
}

static PyObject *reclassify(Recorder *self, PyObject *arguments) {
    PyObject *code;
    Class class;
    if (!PyArg_ParseTuple(arguments, "O!(iiii)", &PyCode_Type, &code, &class.kind, &class.id, &class.probe,
                          &class.first_offset))
        return NULL;
    self->revision++;
    return set_class(self, code, class) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *settle(Recorder *self, PyObject *unused) {
    int64_t now = self->failed_at ? self->failed_at : now_ns();
    for (size_t at = 0; at < self->threads.count; at++) now = charge(self, self->threads.items[at], now);
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        for (Frame *frame = thread->frames.items; frame < thread->frames.items + thread->frames.count; frame++) {
            if (frame->context == NO_PATH) self->nodes[frame->caller].detached_ns += now - frame->entered;
            frame->entered = now;
        }
    }
    for (size_t key = 0; key < self->pending.count; key++)
        if (self->pending.items[key].count) send_steps(self, key);
    return PyLong_FromLongLong(now);
}

static void clear_frames(Recorder *self, Thread *thread) {
    int64_t now = charge(self, thread, now_ns());
    while (thread->frames.count) pop_frame(self, thread, now);
    log_line(self, thread, now);
    thread->at->line_start = now;
    thread->at->node = 0;
}

static PyObject *reset(Recorder *self, PyObject *unused) {
    for (size_t at = 0; at < self->threads.count; at++) {
        clear_frames(self, self->threads.items[at]);
        memset(self->threads.items[at]->probe_depth, 0, sizeof self->threads.items[at]->probe_depth);
    }
    Py_RETURN_NONE;
}

static PyObject *adopt(Recorder *self, PyObject *frames) {
    Thread *thread = this_thread(self);
    if (!PyList_Check(frames)) return PyErr_Format(PyExc_TypeError, "adopt takes a list");
    if (!thread) Py_RETURN_NONE;
    if (update_owner(self, thread) < 0) return NULL;
    Frame outermost = {NULL};
    for (size_t at = thread->frames.count; at--;)
        if (thread->frames.items[at].kind == FUNCTION) outermost = thread->frames.items[at];
    clear_frames(self, thread);
    long long boundary_ns = self->boundary_ns;
    self->boundary_ns = -1;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(frames); at++) {
        PyObject *code;
        Class class = {0};
        int line;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(frames, at), "Oiii", &code, &class.kind, &class.id, &line)) break;
        if (!know_code(self, class.id)) break;
        begin(self, thread, code, class, class.kind == MODULE ? line : 0, line > 0 ? line : 1);
        if (code == outermost.code && thread->frames.count) thread->frames.items[thread->frames.count - 1].started = outermost.started;
    }
    self->boundary_ns = boundary_ns;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *position(Recorder *self, PyObject *unused) {
    Thread *thread = this_thread(self);
    return Py_BuildValue("LL", (long long)(thread ? thread->at->node : 0), (long long)(thread ? thread->at->line_start : 0));
}

static PyObject *call_untimed(Recorder *self, PyObject *arguments) {
    Thread *thread = this_thread(self);
    PyObject *function = PyTuple_GetItem(arguments, 0);
    PyObject *rest = function ? PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX) : NULL;
    if (thread || !rest) return call_back(self, thread, function, rest);
    Py_SETREF(rest, PyObject_Call(function, rest, NULL));
    return rest;
}

static PyObject *swap_depths(Recorder *self, PyObject *arguments) {
    int callbacks, tracing;
    if (!PyArg_ParseTuple(arguments, "ii", &callbacks, &tracing)) {
        return NULL;
    }
    Thread *thread = this_thread(self);
    if (!thread || (!callbacks && !thread->at->in_callback)) {
        return Py_BuildValue("ii", 0, 0); /* a debugger's tracing is left alone */
    }
    charge(self, thread, now_ns());
    int callbacks_before = (int)thread->at->in_callback;
    thread->at->in_callback = callbacks;
    return Py_BuildValue("ii", callbacks_before, swap_tracing_depth(tracing));
}

static PyObject *mark_now(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "mark takes an activity and a value");
    int64_t activity = PyLong_AsLongLong(arguments[0]), value = PyLong_AsLongLong(arguments[1]);
    if (PyErr_Occurred()) return NULL;
    if (self->forks == forks) mark(self, now_ns(), activity, value);
    Py_RETURN_NONE;
}

static PyObject *step(Recorder *self, PyObject *arguments) {
    long long start, now = now_ns();
    unsigned char key;
    if (!PyArg_ParseTuple(arguments, "bL", &key, &start)) return NULL;
    Thread *thread = this_thread(self);
    if (!thread || !IS_ON(self)) {
        Py_RETURN_NONE;
    }
    if (update_owner(self, thread) < 0) {
        return NULL;
    }
    add_step(self, key, start ? start : now, now, thread->owner);
    Py_RETURN_NONE;
}

/* In C, since a Ctrl-C that lands in a Python callback of the garbage collector is lost. */
static PyObject *on_gc(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    static int64_t began;
    int64_t now = now_ns();
    if (count && PyUnicode_Check(arguments[0]) && !PyUnicode_CompareWithASCIIString(arguments[0], "start")) began = now;
    else if (IS_ON(self) && !self->counting_only && began && now - began >= NOTABLE_NS) mark(self, began, GC, now - began);
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *objects, *views;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &objects, &PyTuple_Type, &views)) return NULL;
    if (PyTuple_GET_SIZE(objects) != OBJECT_COUNT || PyTuple_GET_SIZE(views) != VIEW_COUNT)
        return PyErr_Format(PyExc_TypeError, "the wrong number of callbacks or views");
    Recorder *self = (Recorder *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    for (int at = 0; at < OBJECT_COUNT; at++) self->objects[at] = Py_NewRef(PyTuple_GET_ITEM(objects, at));
    for (int at = 0; at < VIEW_COUNT; at++)
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(views, at), &self->views[at], PyBUF_WRITABLE) < 0) return Py_DECREF(self), NULL;
    self->header = self->views[HEADER].buf;
    self->nodes = self->views[NODES].buf;
    self->lines = ring_at(self->views[LINES].buf, self->views[LINES].len);
    self->marks = ring_at(self->views[MARKS].buf, self->views[MARKS].len);
    self->steps = ring_at(self->views[STEPS].buf, self->views[STEPS].len);
    self->deadline = INT64_MAX;
    self->boundary_ns = -1;
    self->forks = forks;
    if (!table_resize(&self->index, 1024) || !HAS_ROOM(self->contexts) || !know_code(self, MODULE_CODE))
        return Py_DECREF(self), PyErr_NoMemory();
    self->contexts.items[self->contexts.count++] = 0;
    self->header[NODE_COUNT] = 1;
    Py_DECREF(forget_codes(self, NULL));
    return (PyObject *)self;
}

static int traverse(Recorder *self, visitproc visit, void *arg) {
    for (int at = 0; at < OBJECT_COUNT; at++) Py_VISIT(self->objects[at]);
    Py_VISIT(self->uncaught_exit);
    return 0;
}

static void destroy(Recorder *self) {
    PyObject_GC_UnTrack(self);
    for (int at = 0; at < OBJECT_COUNT; at++) Py_XDECREF(self->objects[at]);
    Py_XDECREF(self->uncaught_exit);
    for (int at = 0; at < VIEW_COUNT; at++) PyBuffer_Release(&self->views[at]);
    for (size_t at = 0; at < self->threads.count; at++) {
        Py_XDECREF(self->threads.items[at]->owner_value);
        free(self->threads.items[at]->frames.items);
        free(self->threads.items[at]);
    }
    void *blocks[] = {self->threads.items, self->codes.items, self->contexts.items, self->pending.items, self->index.slots};
    for (size_t at = 0; at < sizeof blocks / sizeof *blocks; at++) free(blocks[at]);
    Py_TYPE(self)->tp_free(self);
}

#ifdef Py_GIL_DISABLED
/* A critical section does for the recorder what the GIL does elsewhere: it is let go only while a callback blocks. */
#define ALONE(function, parameters, arguments) \
    static PyObject *function##_alone parameters { \
        PyObject *result; \
        Py_BEGIN_CRITICAL_SECTION(self); \
        result = function arguments; \
        Py_END_CRITICAL_SECTION(); \
        return result; \
    }
#define PLAIN(function) ALONE(function, (Recorder *self, PyObject *value), (self, value))
#define FAST(function) ALONE(function, (Recorder *self, PyObject *const *values, Py_ssize_t count), (self, values, count))
FAST(on_start) FAST(on_resume) FAST(on_throw) FAST(on_line) FAST(on_return) FAST(on_unwind) FAST(on_gc) FAST(mark_now)
PLAIN(forget_codes) PLAIN(forget_owners) PLAIN(reclassify) PLAIN(settle) PLAIN(reset)
PLAIN(adopt) PLAIN(position) PLAIN(call_untimed) PLAIN(swap_depths) PLAIN(step)
#define METHOD(name, function, flags) FUNCTION_ROW(name, function##_alone, flags)
#else
#define METHOD FUNCTION_ROW
#endif

#define FUNCTION_ROW(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
static PyMethodDef methods[] = {
#if PY_VERSION_HEX >= 0x030C0000
    METHOD("on_start", on_start, METH_FASTCALL),
    METHOD("on_resume", on_resume, METH_FASTCALL),
    METHOD("on_throw", on_throw, METH_FASTCALL),
    METHOD("on_line", on_line, METH_FASTCALL),
    METHOD("on_return", on_return, METH_FASTCALL),
    METHOD("on_unwind", on_unwind, METH_FASTCALL),
#else
    METHOD("install", install, METH_O),
    METHOD("uninstall", uninstall, METH_NOARGS),
#endif
    METHOD("on_gc", on_gc, METH_FASTCALL),
    METHOD("forget_codes", forget_codes, METH_NOARGS),
    METHOD("forget_owners", forget_owners, METH_NOARGS),
    METHOD("reclassify", reclassify, METH_VARARGS),
    METHOD("settle", settle, METH_NOARGS),
    METHOD("reset", reset, METH_NOARGS),
    METHOD("adopt", adopt, METH_O),
    METHOD("position", position, METH_NOARGS),
    METHOD("call_untimed", call_untimed, METH_VARARGS),
    METHOD("swap_depths", swap_depths, METH_VARARGS),
    METHOD("mark", mark_now, METH_FASTCALL),
    METHOD("step", step, METH_VARARGS),
    {NULL},
};

#define MEMBER(name, type) {#name, type, offsetof(Recorder, name), 0, NULL}
static PyMemberDef members[] = {
    MEMBER(active, T_BOOL),
    MEMBER(counting_only, T_BOOL),
    MEMBER(reports_calls, T_BOOL),
    MEMBER(follows_owners, T_BOOL),
    MEMBER(deadline, T_LONGLONG),
    MEMBER(boundary_ns, T_LONGLONG),
    MEMBER(failed_at, T_LONGLONG),
    MEMBER(uncaught_exit, T_OBJECT),
    {NULL},
};

static PyTypeObject RecorderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "syncprof.runtime.tracing._recorder.Recorder",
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

static PyObject *lend(PyObject *module, PyObject *count) {
    int frames = (int)PyLong_AsLong(count);
    if (PyErr_Occurred()) return NULL;
    lend_frames(frames);
    Py_RETURN_NONE;
}

static void count_fork(void) { forks++; }

static PyMethodDef functions[] = {FUNCTION_ROW("lend_frames", lend, METH_O), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_recorder", NULL, -1, functions};

PyMODINIT_FUNC PyInit__recorder(void) {
#if PY_VERSION_HEX < 0x030C0000
    for (PyMemberDef *member = PyFrame_Type.tp_members; member->name; member++)
        if (!strcmp(member->name, "f_trace_lines")) trace_lines_offset = member->offset;
    if (!trace_lines_offset) return PyErr_Format(PyExc_ImportError, "frames have no f_trace_lines");
#endif
    extra_index = PyUnstable_Eval_RequestCodeExtraIndex(NULL);
    if (extra_index < 0 || pthread_atfork(NULL, NULL, count_fork)) return PyErr_Format(PyExc_ImportError, "no room for a recorder");
    PyObject *module = create_module(&definition);
    if (module && PyModule_AddType(module, &RecorderType) < 0) Py_CLEAR(module);
    return module;
}
