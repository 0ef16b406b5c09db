/* The extension module, and the Recorder type in it. */
#include "classes.h"
#include "hooks.h"
#include "methods.h"
#include "tree.h"

#include <pthread.h>
#include <structmember.h>

#include "../../native/extension.h"

int fork_count;

static const char *const callback_names[CALLBACK_COUNT] = {
    [CLASSIFY] = "classify",
    [ON_PROBE] = "on_probe",
    [ON_TICK] = "on_tick",
    [ON_BOUNDARY] = "on_boundary",
    [ON_CALL] = "on_call",
    [ON_MODULE] = "on_module",
    [OWNER_NUMBER] = "owner_number",
    [MODULE_NUMBERS] = "module_numbers",
    [OWNER_VARIABLE] = "owner_variable",
    [DISABLE] = "disable",
};

static const char *const view_names[VIEW_COUNT] = {
    [HEADER] = "header", [THREADS] = "threads", [NODES] = "nodes",
    [LINES] = "lines",   [MARKS] = "marks",     [STEPS] = "steps",
};

static bool read_callbacks(Recorder *self, PyObject *callbacks) {
    for (int at = 0; at < CALLBACK_COUNT; at++) {
        self->callbacks[at] = PyObject_GetAttrString(callbacks, callback_names[at]);
        if (!self->callbacks[at]) {
            return false;
        }
    }
    return true;
}

static bool read_views(Recorder *self, PyObject *views) {
    for (int at = 0; at < VIEW_COUNT; at++) {
        PyObject *view = PyObject_GetAttrString(views, view_names[at]);
        if (!view) {
            return false;
        }
        int status = PyObject_GetBuffer(view, &self->views[at], PyBUF_WRITABLE);
        Py_DECREF(view);
        if (status < 0) {
            return false;
        }
    }
    self->header = self->views[HEADER].buf;
    self->nodes = self->views[NODES].buf;
    self->lines = ring_at(self->views[LINES].buf, self->views[LINES].len);
    self->marks = ring_at(self->views[MARKS].buf, self->views[MARKS].len);
    self->steps = ring_at(self->views[STEPS].buf, self->views[STEPS].len);
    return true;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *callbacks;
    PyObject *views;
    if (!PyArg_ParseTuple(arguments, "OO", &callbacks, &views)) {
        return NULL;
    }
    Recorder *self = (Recorder *)type->tp_alloc(type, 0);
    if (!self) {
        return NULL;
    }
    if (!read_callbacks(self, callbacks) || !read_views(self, views)) {
        Py_DECREF(self);
        return NULL;
    }
    if (!init_tree(self)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->is_native = true;
    self->deadline = INT64_MAX;
    self->boundary_ns = -1;
    self->forks = fork_count;
    forget_classes(self);
    return (PyObject *)self;
}

static int traverse(Recorder *self, visitproc visit, void *arg) {
    for (int at = 0; at < CALLBACK_COUNT; at++) {
        Py_VISIT(self->callbacks[at]);
    }
    Py_VISIT(self->uncaught_exit);
    return 0;
}

static void destroy(Recorder *self) {
    PyObject_GC_UnTrack(self);
    for (int at = 0; at < CALLBACK_COUNT; at++) {
        Py_XDECREF(self->callbacks[at]);
    }
    Py_XDECREF(self->uncaught_exit);
    for (int at = 0; at < VIEW_COUNT; at++) {
        PyBuffer_Release(&self->views[at]);
    }
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        Py_XDECREF(thread->owner_value);
        free(thread->frames.items);
        free(thread);
    }
    free(self->threads.items);
    free(self->codes.items);
    free(self->contexts.items);
    free(self->pending.items);
    free(self->node_index.slots);
    Py_TYPE(self)->tp_free(self);
}

#ifdef Py_GIL_DISABLED
/* A critical section does for the recorder what the GIL does elsewhere: it is let go
 * only while a callback blocks. */
#define LOCKED(function, parameters, arguments)     \
    static PyObject *locked_##function parameters { \
        PyObject *result;                           \
        Py_BEGIN_CRITICAL_SECTION(self);            \
        result = function arguments;                \
        Py_END_CRITICAL_SECTION();                  \
        return result;                              \
    }
#define LOCKED_METHOD(function) \
    LOCKED(function, (Recorder * self, PyObject * value), (self, value))
#define LOCKED_FASTCALL(function)                                                  \
    LOCKED(function, (Recorder * self, PyObject *const *values, Py_ssize_t count), \
           (self, values, count))

LOCKED_FASTCALL(on_start)
LOCKED_FASTCALL(on_resume)
LOCKED_FASTCALL(on_throw)
LOCKED_FASTCALL(on_line)
LOCKED_FASTCALL(on_return)
LOCKED_FASTCALL(on_unwind)
LOCKED_FASTCALL(recorder_on_gc)
LOCKED_FASTCALL(recorder_mark)
LOCKED_METHOD(recorder_forget_codes)
LOCKED_METHOD(recorder_forget_owners)
LOCKED_METHOD(recorder_reclassify)
LOCKED_METHOD(recorder_settle)
LOCKED_METHOD(recorder_reset)
LOCKED_METHOD(recorder_adopt)
LOCKED_METHOD(recorder_position)
LOCKED_METHOD(recorder_call_untimed)
LOCKED_METHOD(recorder_swap_depths)
LOCKED_METHOD(recorder_step)

#define METHOD(name, function, flags) {name, AS_CFUNCTION(locked_##function), flags}
#else
#define METHOD(name, function, flags) {name, AS_CFUNCTION(function), flags}
#endif

static PyMethodDef methods[] = {
#if HAS_MONITORING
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
    METHOD("on_gc", recorder_on_gc, METH_FASTCALL),
    METHOD("forget_codes", recorder_forget_codes, METH_NOARGS),
    METHOD("forget_owners", recorder_forget_owners, METH_NOARGS),
    METHOD("reclassify", recorder_reclassify, METH_VARARGS),
    METHOD("settle", recorder_settle, METH_NOARGS),
    METHOD("reset", recorder_reset, METH_NOARGS),
    METHOD("adopt", recorder_adopt, METH_O),
    METHOD("position", recorder_position, METH_NOARGS),
    METHOD("call_untimed", recorder_call_untimed, METH_VARARGS),
    METHOD("swap_depths", recorder_swap_depths, METH_VARARGS),
    METHOD("mark", recorder_mark, METH_FASTCALL),
    METHOD("step", recorder_step, METH_VARARGS),
    {NULL},
};

static PyMemberDef members[] = {
    {"is_native", T_BOOL, offsetof(Recorder, is_native), READONLY},
    {"active", T_BOOL, offsetof(Recorder, active)},
    {"counting_only", T_BOOL, offsetof(Recorder, counting_only)},
    {"reports_calls", T_BOOL, offsetof(Recorder, reports_calls)},
    {"follows_owners", T_BOOL, offsetof(Recorder, follows_owners)},
    {"deadline", T_LONGLONG, offsetof(Recorder, deadline)},
    {"boundary_ns", T_LONGLONG, offsetof(Recorder, boundary_ns)},
    {"line_cost_ns", T_DOUBLE, offsetof(Recorder, line_cost_ns)},
    {"instruction_cost_ns", T_DOUBLE, offsetof(Recorder, instruction_cost_ns)},
    {"call_cost_ns", T_DOUBLE, offsetof(Recorder, call_cost_ns)},
    {"other_call_cost_ns", T_DOUBLE, offsetof(Recorder, other_call_cost_ns)},
    {"failed_at", T_LONGLONG, offsetof(Recorder, failed_at)},
    {"uncaught_exit", T_OBJECT, offsetof(Recorder, uncaught_exit)},
    {NULL},
};

static PyTypeObject RecorderType = {
    .ob_base = {PyObject_HEAD_INIT(NULL)},
    .tp_name = "syncprof.runtime.tracing._recorder.Recorder",
    .tp_basicsize = sizeof(Recorder),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
    .tp_members = members,
#if !HAS_MONITORING
    .tp_call = (ternaryfunc)call_as_trace_function,
#endif
};

static PyObject *module_lend_frames(PyObject *module, PyObject *count) {
    int frames = (int)PyLong_AsLong(count);
    if (PyErr_Occurred()) {
        return NULL;
    }
    lend_frames(frames);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"lend_frames", module_lend_frames, METH_O},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_recorder",
    .m_size = -1,
    .m_methods = functions,
};

static void count_fork(void) {
    fork_count++;
}

PyMODINIT_FUNC PyInit__recorder(void) {
#if !HAS_MONITORING
    if (!find_trace_lines_offset()) {
        return PyErr_Format(PyExc_ImportError, "frames have no f_trace_lines");
    }
#endif
    code_extra_index = PyUnstable_Eval_RequestCodeExtraIndex(NULL);
    if (code_extra_index < 0 || pthread_atfork(NULL, NULL, count_fork) != 0) {
        return PyErr_Format(PyExc_ImportError, "no room for a recorder");
    }
    PyObject *module = create_module(&definition);
    if (module && PyModule_AddType(module, &RecorderType) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
