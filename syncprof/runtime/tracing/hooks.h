/* How the interpreter reaches the recorder. */
#include "events.h"

/* A SystemExit that leaves the outermost frame gives the exit status, which exit handlers are not told. */
static int is_exit(PyObject *exception) {
    return PyErr_GivenExceptionMatches(exception, PyExc_SystemExit);
}

static int is_outermost(PyFrameObject *frame) {
    if (!frame) {
        return 0;
    }
    PyFrameObject *caller = PyFrame_GetBack(frame);
    Py_XDECREF(caller);
    return !caller;
}

/* Most returns are of code that is not recorded, and with one thread they need no look at its frames. */
static inline int must_leave(const Recorder *self, Class class) {
    return class.kind != IGNORED || class.probe || self->threads.count > 1;
}

#if PY_VERSION_HEX >= 0x030C0000

/* sys.monitoring callbacks. The first argument is always the code object. */

static PyObject *started(Recorder *self, PyObject *const *arguments, int resumed) {
    Class class;
    PyCodeObject *code = (PyCodeObject *)arguments[0];
    if (!IS_ON(self)) Py_RETURN_NONE;
    if (look_up(self, arguments[0], &class) < 0) return NULL;
    if (class.kind == IGNORED && !class.probe) return Py_NewRef(self->objects[DISABLE]);
    int line = resumed ? PyCode_Addr2Line(code, (int)PyLong_AsLong(arguments[1])) : 0;
    if (resumed && line <= 0) line = code->co_firstlineno;
    return enter(self, arguments[0], class, line) < 0 ? NULL : Py_NewRef(Py_None);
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
    if (!IS_ON(self)) {
        Py_RETURN_NONE;
    }
    int status = run_line(self, arguments[0], (int)PyLong_AsLong(arguments[1]));
    if (status < 0) {
        return NULL;
    }
    return Py_NewRef(status == UNWANTED_LINE ? self->objects[DISABLE] : Py_None);
}

static PyObject *on_return(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    Class class;
    if (!IS_ON(self)) Py_RETURN_NONE;
    if (look_up(self, arguments[0], &class) < 0) return NULL;
    if (must_leave(self, class) && leave(self, arguments[0], class) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *on_unwind(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *exception = arguments[2];
    if (is_exit(exception) && is_outermost(PyEval_GetFrame())) {
        Py_XSETREF(self->uncaught_exit, Py_NewRef(exception));
    }
    return on_return(self, arguments, count);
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
        return line > 0 && run_line(self, code_object, line) < 0 ? -1 : 0;
    }
    Class class;
    if (look_up(self, code_object, &class) < 0) return -1;
    int is_watched = class.kind != IGNORED || class.probe;
    if (event == PyTrace_RETURN) return must_leave(self, class) ? leave(self, code_object, class) : 0;
    if (!chained) ((char *)frame)[trace_lines_offset] = class.kind != IGNORED && class.kind < REGION;
    if (!is_watched) return 0;
#if PY_VERSION_HEX >= 0x030B0000
    int offset = PyFrame_GetLasti(frame);
#else
    int offset = frame->f_lasti;
#endif
    int line = offset > class.first_offset ? PyFrame_GetLineNumber(frame) : 0;
    return enter(self, code_object, class, line < 0 ? ((PyCodeObject *)code_object)->co_firstlineno : line);
}

/* The exception is told when it reaches a frame, and only the frame's return tells whether it was caught. */
static void follow_exit(Recorder *self, PyFrameObject *frame, int event, PyObject *argument) {
    if (event == PyTrace_EXCEPTION && is_exit(PyTuple_GET_ITEM(argument, 1)) && is_outermost(frame)) {
        Py_XSETREF(self->uncaught_exit, Py_NewRef(PyTuple_GET_ITEM(argument, 1)));
        self->exiting_frame = frame;
    } else if (event == PyTrace_RETURN && frame == self->exiting_frame) {
        self->exiting_frame = NULL;
        if (argument) {
            Py_CLEAR(self->uncaught_exit);
        }
    }
}

static int trace(PyObject *object, PyFrameObject *frame, int event, PyObject *argument) {
    Recorder *self = (Recorder *)object;
    int chained = chained_function && chained_thread == PyThreadState_Get();
    if (chained && chained_function(chained_object, frame, event, argument) < 0) return -1;
    if (event == PyTrace_EXCEPTION || self->exiting_frame) {
        follow_exit(self, frame, event, argument);
    }
    if (!IS_ON(self) || event == PyTrace_EXCEPTION || event == PyTrace_OPCODE) return 0;
    PyObject *code = (PyObject *)PyFrame_GetCode(frame);
    Py_INCREF(object); /* a callback may uninstall us */
    int status = handle(self, frame, code, event, chained);
    Py_DECREF(object);
    Py_DECREF(code);
    return status;
}

/* Sets the trace function of each thread whose trace object is `before`.

   Threads come and go without the GIL, so the list is walked under its own lock. PyEval_SetTrace cannot
   be used there: it runs audit hooks, which are Python. */
static void replace_in_all_threads(PyObject *before, PyObject *after) {
    PyThread_acquire_lock(_PyRuntime.interpreters.mutex, WAIT_LOCK);
    PyThreadState *state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; state; state = PyThreadState_Next(state)) {
        if (state->c_traceobj != before || (!before && state->c_tracefunc)) {
            continue;
        }
        if (!after && chained_function && state == chained_thread) {
            set_trace(state, chained_function, Py_XNewRef(chained_object));
        } else {
            set_trace(state, after ? trace : NULL, Py_XNewRef(after));
        }
        Py_XDECREF(before); /* never the last reference: the caller has one */
    }
    PyThread_release_lock(_PyRuntime.interpreters.mutex);
}

static PyObject *install(Recorder *self, PyObject *may_chain) {
    PyThreadState *current = PyThreadState_Get();
    PyObject *other = current->c_traceobj;
    if (other && other != (PyObject *)self && Py_IS_TYPE(other, Py_TYPE(self))) {
        PyEval_SetTrace(NULL, NULL); /* the thread started just as an earlier recording ended */
    }
    if (may_chain == Py_True && !chained_function && current->c_tracefunc && other != (PyObject *)self) {
        chained_thread = current;
        chained_function = current->c_tracefunc;
        Py_XINCREF(current->c_traceobj);
        Py_XSETREF(chained_object, current->c_traceobj);
        PyEval_SetTrace(trace, (PyObject *)self);
    }
    replace_in_all_threads(NULL, (PyObject *)self);
    Py_RETURN_NONE;
}

static PyObject *uninstall(Recorder *self, PyObject *unused) {
    replace_in_all_threads((PyObject *)self, NULL);
    chained_function = NULL;
    Py_CLEAR(chained_object);
    Py_RETURN_NONE;
}

/* threading, and code that saves and restores sys.gettrace(), install us as a Python callable. */
static PyObject *call(Recorder *self, PyObject *arguments, PyObject *keywords) {
    PyObject *frame, *argument;
    const char *event;
    if (!PyArg_ParseTuple(arguments, "O!sO", &PyFrame_Type, &frame, &event, &argument)) return NULL;
    if (!IS_ON(self) || strcmp(event, "call")) Py_RETURN_NONE;
    if (PyThreadState_Get()->c_traceobj == (PyObject *)self) PyEval_SetTrace(trace, (PyObject *)self);
    if (trace((PyObject *)self, (PyFrameObject *)frame, PyTrace_CALL, argument) < 0) return NULL;
    Py_RETURN_NONE;
}

#endif
