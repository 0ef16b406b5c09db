#include "methods.h"

#include "callbacks.h"
#include "events.h"
#include "steps.h"
#include "threads.h"
#include "tree.h"

PyObject *recorder_forget_codes(Recorder *self, PyObject *unused) {
    forget_classes(self);
    Py_RETURN_NONE;
}

PyObject *recorder_forget_owners(Recorder *self, PyObject *unused) {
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

PyObject *recorder_reclassify(Recorder *self, PyObject *arguments) {
    PyObject *code;
    CodeClass class;
    if (!PyArg_ParseTuple(arguments, "O!(iiii)", &PyCode_Type, &code, &class.kind,
                          &class.id, &class.probe, &class.first_offset)) {
        return NULL;
    }
    self->revision++;
    if (set_class(self, code, class) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyObject *recorder_settle(Recorder *self, PyObject *unused) {
    int64_t now = self->failed_at ? self->failed_at : now_ns();
    for (size_t at = 0; at < self->threads.count; at++) {
        now = charge(self, self->threads.items[at], now);
    }
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        for (size_t depth = 0; depth < thread->frames.count; depth++) {
            charge_detached(self, &thread->frames.items[depth], now);
        }
    }
    send_pending_steps(self);
    return PyLong_FromLongLong(now);
}

PyObject *recorder_reset(Recorder *self, PyObject *unused) {
    for (size_t at = 0; at < self->threads.count; at++) {
        Thread *thread = self->threads.items[at];
        clear_frames(self, thread);
        memset(thread->probe_depth, 0, sizeof thread->probe_depth);
    }
    Py_RETURN_NONE;
}

static Frame outermost_function(const Thread *thread) {
    for (size_t depth = 0; depth < thread->frames.count; depth++) {
        if (thread->frames.items[depth].kind == FUNCTION) {
            return thread->frames.items[depth];
        }
    }
    return (Frame){NULL};
}

/* A call that may be a step keeps its start. */
static bool adopt_frame(Recorder *self, Thread *thread, PyObject *running,
                        const Frame *outermost) {
    PyObject *code;
    CodeClass class = {IGNORED};
    int line;
    if (!PyArg_ParseTuple(running, "Oiii", &code, &class.kind, &class.id, &line)) {
        return false;
    }
    if (!add_code(self, class.id)) {
        return false;
    }
    int module = class.kind == MODULE ? line : 0;
    begin_frame(self, thread, code, class, module, line > 0 ? line : 1);
    if (code == outermost->code && thread->frames.count) {
        innermost_frame(thread)->started = outermost->started;
    }
    return true;
}

PyObject *recorder_adopt(Recorder *self, PyObject *frames) {
    if (!PyList_Check(frames)) {
        return PyErr_Format(PyExc_TypeError, "adopt takes a list");
    }
    Thread *thread = this_thread(self);
    if (!thread) {
        Py_RETURN_NONE;
    }
    if (update_owner(self, thread) < 0) {
        return NULL;
    }
    Frame outermost = outermost_function(thread);
    clear_frames(self, thread);

    long long boundary_ns = self->boundary_ns;
    self->boundary_ns = -1; /* no line ends here */
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(frames); at++) {
        if (!adopt_frame(self, thread, PyList_GET_ITEM(frames, at), &outermost)) {
            break;
        }
    }
    self->boundary_ns = boundary_ns;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *recorder_position(Recorder *self, PyObject *unused) {
    Thread *thread = this_thread(self);
    long long node = thread ? thread->at->node : 0;
    long long line_start = thread ? thread->at->line_start : 0;
    return Py_BuildValue("LL", node, line_start);
}

PyObject *recorder_call_untimed(Recorder *self, PyObject *arguments) {
    PyObject *function = PyTuple_GetItem(arguments, 0);
    if (!function) {
        return NULL;
    }
    PyObject *rest = PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX);
    if (!rest) {
        return NULL;
    }
    Thread *thread = this_thread(self);
    if (thread) {
        return call_untimed(self, thread, function, rest);
    }
    PyObject *result = PyObject_Call(function, rest, NULL);
    Py_DECREF(rest);
    return result;
}

PyObject *recorder_swap_depths(Recorder *self, PyObject *arguments) {
    int callbacks;
    int tracing;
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

PyObject *recorder_step(Recorder *self, PyObject *arguments) {
    int64_t now = now_ns();
    unsigned char key;
    long long start;
    if (!PyArg_ParseTuple(arguments, "bL", &key, &start)) {
        return NULL;
    }
    Thread *thread = this_thread(self);
    if (!thread || !is_on(self)) {
        Py_RETURN_NONE;
    }
    if (update_owner(self, thread) < 0) {
        return NULL;
    }
    add_step(self, key, start ? start : now, now, thread->owner);
    Py_RETURN_NONE;
}

PyObject *recorder_mark(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2) {
        return PyErr_Format(PyExc_TypeError, "mark takes an activity and a value");
    }
    int64_t activity = PyLong_AsLongLong(arguments[0]);
    int64_t value = PyLong_AsLongLong(arguments[1]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!is_forked(self)) {
        mark(self, now_ns(), activity, value);
    }
    Py_RETURN_NONE;
}

/* This is in C, since a Ctrl-C that lands in a Python callback of the garbage collector
 * is lost. */
PyObject *recorder_on_gc(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    static int64_t began;
    int64_t now = now_ns();
    bool is_start = count && PyUnicode_Check(arguments[0]) &&
                    PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0;
    bool is_notable = began && now - began >= NOTABLE_NS;
    if (is_start) {
        began = now;
    } else if (is_notable && is_on(self) && !self->counting_only) {
        mark(self, began, GC, now - began);
    }
    Py_RETURN_NONE;
}
