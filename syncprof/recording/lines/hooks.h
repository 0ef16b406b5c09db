/* How the interpreter reaches the recorder. */
#include "events.h"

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
    if (IS_ON(self) && run_line(self, arguments[0], (int)PyLong_AsLong(arguments[1])) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *on_return(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    Class class;
    if (!IS_ON(self)) Py_RETURN_NONE;
    if (look_up(self, arguments[0], &class) < 0) return NULL;
    if ((class.kind != IGNORED || class.probe) && leave(self, arguments[0], class) < 0) return NULL;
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
    Class class;
    if (look_up(self, code_object, &class) < 0) return -1;
    int is_watched = class.kind != IGNORED || class.probe;
    if (event == PyTrace_RETURN) return is_watched ? leave(self, code_object, class) : 0;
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

static int trace(PyObject *object, PyFrameObject *frame, int event, PyObject *argument) {
    Recorder *self = (Recorder *)object;
    int chained = chained_function && chained_thread == PyThreadState_Get();
    if (chained && chained_function(chained_object, frame, event, argument) < 0) return -1;
    if (!IS_ON(self) || event == PyTrace_EXCEPTION || event == PyTrace_OPCODE) return 0;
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
    if (!IS_ON(self) || strcmp(event, "call")) Py_RETURN_NONE;
    if (PyThreadState_Get()->c_traceobj == (PyObject *)self) PyEval_SetTrace(trace, (PyObject *)self);
    if (trace((PyObject *)self, (PyFrameObject *)frame, PyTrace_CALL, argument) < 0) return NULL;
    Py_RETURN_NONE;
}

#endif
