#include "interpreter.h"

#if !HAS_MONITORING
#define Py_BUILD_CORE
#undef _PyGC_FINALIZED
#include <internal/pycore_runtime.h>
#undef Py_BUILD_CORE
#if PY_VERSION_HEX >= PYTHON_3_11
#include <internal/pycore_frame.h>
#endif
#endif

/* Before Python 3.12, the interpreter keeps a flag that follows from other fields. */
static void update_use_tracing(PyThreadState *state) {
#if !HAS_MONITORING
    int is_traced = !state->tracing && (state->c_tracefunc || state->c_profilefunc);
    state->cframe->use_tracing = is_traced ? 255 : 0;
#endif
}

int swap_tracing_depth(int depth) {
    PyThreadState *state = PyThreadState_Get();
    int before = state->tracing;
    state->tracing = depth;
    update_use_tracing(state);
    return before;
}

void lend_frames(int count) {
#if PY_VERSION_HEX >= PYTHON_3_12
    PyThreadState_Get()->py_recursion_remaining += count;
#elif PY_VERSION_HEX >= PYTHON_3_11
    PyThreadState_Get()->recursion_remaining += count;
#else
    PyThreadState_Get()->recursion_depth -= count;
#endif
}

#if HAS_MONITORING

PyObject *first_argument(PyFrameObject *frame) {
    static PyObject *name;
    if (!name) {
        name = PyUnicode_InternFromString("self");
    }
    PyObject *value = frame && name ? PyFrame_GetVar(frame, name) : NULL;
    PyErr_Clear();
    return value;
}

#else

/* Read directly, since the frame's locals as a dict would cost 600 ns. */
static PyObject *first_local(PyFrameObject *frame) {
#if PY_VERSION_HEX >= PYTHON_3_11
    return frame->f_frame->localsplus[0];
#else
    PyCodeObject *code = frame->f_code;
    if (frame->f_localsplus[0] || !code->co_cell2arg) {
        return frame->f_localsplus[0];
    }
    for (Py_ssize_t cell = 0; cell < PyTuple_GET_SIZE(code->co_cellvars); cell++) {
        if (code->co_cell2arg[cell] == 0) {
            return frame->f_localsplus[code->co_nlocals + cell];
        }
    }
    return NULL;
#endif
}

PyObject *first_argument(PyFrameObject *frame) {
    PyObject *value = frame ? first_local(frame) : NULL;
    if (value && PyCell_Check(value)) {
        value = PyCell_GET(value);
    }
    return Py_XNewRef(value);
}

void set_trace(PyThreadState *state, Py_tracefunc function, PyObject *object) {
    state->c_tracefunc = function;
    state->c_traceobj = object;
    update_use_tracing(state);
}

void lock_thread_list(void) {
    PyThread_acquire_lock(_PyRuntime.interpreters.mutex, WAIT_LOCK);
}

void unlock_thread_list(void) {
    PyThread_release_lock(_PyRuntime.interpreters.mutex);
}

#endif
