#include "events.h"
#include "hooks.h"
#include "line_sizes.h"
#include "threads.h"

#include <structmember.h>

#if !HAS_MONITORING

/* Of frame.f_trace_lines, since setting that by name costs 40 ns a call. */
static Py_ssize_t trace_lines_offset;

/* A tracer that was there first, such as coverage.py's, goes on being called in its
 * thread. */
static struct {
    PyThreadState *thread;
    Py_tracefunc function;
    PyObject *object;
} chained;

bool find_trace_lines_offset(void) {
    for (PyMemberDef *member = PyFrame_Type.tp_members; member->name; member++) {
        if (strcmp(member->name, "f_trace_lines") == 0) {
            trace_lines_offset = member->offset;
            return true;
        }
    }
    return false;
}

static inline int on_call(Recorder *self, PyFrameObject *frame, PyObject *code,
                          bool is_chained) {
    CodeClass class;
    if (look_up(self, code, &class) < 0) {
        return -1;
    }
    if (!is_chained) {
        ((char *)frame)[trace_lines_offset] = has_lines(class.kind);
    }
    if (!is_watched(class)) {
        Thread *thread = known_thread(self);
        if (thread) {
            thread->tracing_ns += self->other_call_cost_ns;
        }
        return 0;
    }
    int line = 0;
    if (bytecode_offset(frame) > class.first_offset) {
        line = PyFrame_GetLineNumber(frame);
        if (line < 0) {
            line = ((PyCodeObject *)code)->co_firstlineno;
        }
    }
    return enter(self, code, class, line);
}

static inline int on_line(Recorder *self, PyFrameObject *frame, PyObject *code) {
    int line = PyFrame_GetLineNumber(frame);
    if (line > 0 && run_line(self, code, line,
                             instructions_from(code, bytecode_offset(frame))) < 0) {
        return -1;
    }
    return 0;
}

static inline int on_return(Recorder *self, PyObject *code) {
    CodeClass class;
    if (look_up(self, code, &class) < 0) {
        return -1;
    }
    return must_leave(self, class) ? leave(self, code, class) : 0;
}

/* An exception is reported when it reaches a frame. Only the frame's return tells
 * whether it was caught. */
static void follow_exit(Recorder *self, PyFrameObject *frame, int event,
                        PyObject *argument) {
    if (event == PyTrace_EXCEPTION) {
        PyObject *exception = PyTuple_GET_ITEM(argument, 1);
        if (is_exit(exception) && is_outermost(frame)) {
            Py_XSETREF(self->uncaught_exit, Py_NewRef(exception));
            self->exiting_frame = frame;
        }
    } else if (event == PyTrace_RETURN && frame == self->exiting_frame) {
        self->exiting_frame = NULL;
        if (argument) {
            Py_CLEAR(self->uncaught_exit);
        }
    }
}

static int trace(PyObject *object, PyFrameObject *frame, int event,
                 PyObject *argument) {
    Recorder *self = (Recorder *)object;
    bool is_chained = chained.function && chained.thread == PyThreadState_Get();
    if (is_chained && chained.function(chained.object, frame, event, argument) < 0) {
        return -1;
    }
    if (event == PyTrace_EXCEPTION || self->exiting_frame) {
        follow_exit(self, frame, event, argument);
    }
    if (!is_on(self)) {
        return 0;
    }

    PyObject *code = (PyObject *)PyFrame_GetCode(frame);
    Py_INCREF(object); /* a callback may uninstall us */
    int status = 0;
    if (event == PyTrace_LINE) {
        status = on_line(self, frame, code);
    } else if (event == PyTrace_CALL) {
        status = on_call(self, frame, code, is_chained);
    } else if (event == PyTrace_RETURN) {
        status = on_return(self, code);
    }
    Py_DECREF(object);
    Py_DECREF(code);
    return status;
}

static PyThreadState *first_thread(void) {
    return PyInterpreterState_ThreadHead(PyInterpreterState_Get());
}

/* PyEval_SetTrace cannot be used under the list's lock: it runs audit hooks, which are
 * Python. */
static void install_in_untraced_threads(Recorder *self) {
    lock_thread_list();
    for (PyThreadState *state = first_thread(); state;
         state = PyThreadState_Next(state)) {
        if (!state->c_traceobj && !state->c_tracefunc) {
            set_trace(state, trace, Py_NewRef(self));
        }
    }
    unlock_thread_list();
}

PyObject *install(Recorder *self, PyObject *may_chain) {
    PyThreadState *current = PyThreadState_Get();
    PyObject *other = current->c_traceobj;
    bool is_installed = other == (PyObject *)self;
    if (other && !is_installed && Py_IS_TYPE(other, Py_TYPE(self))) {
        /* The thread started just as an earlier recording ended. */
        PyEval_SetTrace(NULL, NULL);
    }
    if (may_chain == Py_True && !chained.function && current->c_tracefunc &&
        !is_installed) {
        chained.thread = current;
        chained.function = current->c_tracefunc;
        Py_XSETREF(chained.object, Py_XNewRef(current->c_traceobj));
        PyEval_SetTrace(trace, (PyObject *)self);
    }
    install_in_untraced_threads(self);
    Py_RETURN_NONE;
}

PyObject *uninstall(Recorder *self, PyObject *unused) {
    lock_thread_list();
    for (PyThreadState *state = first_thread(); state;
         state = PyThreadState_Next(state)) {
        if (state->c_traceobj != (PyObject *)self) {
            continue;
        }
        if (chained.function && state == chained.thread) {
            set_trace(state, chained.function, Py_XNewRef(chained.object));
        } else {
            set_trace(state, NULL, NULL);
        }
        Py_DECREF(self); /* never the last reference: the caller has one */
    }
    unlock_thread_list();
    chained.function = NULL;
    Py_CLEAR(chained.object);
    Py_RETURN_NONE;
}

/* threading, and code that saves and restores sys.gettrace(), install us as a Python
 * callable. */
PyObject *call_as_trace_function(Recorder *self, PyObject *arguments,
                                 PyObject *keywords) {
    PyFrameObject *frame;
    const char *event;
    PyObject *argument;
    if (!PyArg_ParseTuple(arguments, "O!sO", &PyFrame_Type, &frame, &event,
                          &argument)) {
        return NULL;
    }
    if (!is_on(self) || strcmp(event, "call") != 0) {
        Py_RETURN_NONE;
    }
    if (PyThreadState_Get()->c_traceobj == (PyObject *)self) {
        PyEval_SetTrace(trace, (PyObject *)self);
    }
    if (trace((PyObject *)self, frame, PyTrace_CALL, argument) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

#endif
