#include "events.h"
#include "hooks.h"

#if HAS_MONITORING

static PyObject *on_start_or_resume(Recorder *self, PyObject *const *arguments,
                                    bool is_resumed) {
    if (!is_on(self)) {
        Py_RETURN_NONE;
    }
    PyObject *code = arguments[0];
    CodeClass class;
    if (look_up(self, code, &class) < 0) {
        return NULL;
    }
    if (!is_watched(class)) {
        return Py_NewRef(self->callbacks[DISABLE]);
    }
    int line = 0;
    if (is_resumed) {
        int offset = (int)PyLong_AsLong(arguments[1]);
        line = PyCode_Addr2Line((PyCodeObject *)code, offset);
        if (line <= 0) {
            line = ((PyCodeObject *)code)->co_firstlineno;
        }
    }
    if (enter(self, code, class, line) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyObject *on_start(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    return on_start_or_resume(self, arguments, false);
}

PyObject *on_resume(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    return on_start_or_resume(self, arguments, true);
}

/* This event cannot be disabled. */
PyObject *on_throw(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *result = on_resume(self, arguments, count);
    if (!result) {
        return NULL;
    }
    Py_DECREF(result);
    Py_RETURN_NONE;
}

PyObject *on_line(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!is_on(self)) {
        Py_RETURN_NONE;
    }
    int status = run_line(self, arguments[0], (int)PyLong_AsLong(arguments[1]), 0);
    if (status < 0) {
        return NULL;
    }
    return Py_NewRef(status == UNWANTED_LINE ? self->callbacks[DISABLE] : Py_None);
}

PyObject *on_return(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!is_on(self)) {
        Py_RETURN_NONE;
    }
    PyObject *code = arguments[0];
    CodeClass class;
    if (look_up(self, code, &class) < 0) {
        return NULL;
    }
    if (must_leave(self, class) && leave(self, code, class) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyObject *on_unwind(Recorder *self, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *exception = arguments[2];
    if (is_exit(exception) && is_outermost(PyEval_GetFrame())) {
        Py_XSETREF(self->uncaught_exit, Py_NewRef(exception));
    }
    return on_return(self, arguments, count);
}

#endif
