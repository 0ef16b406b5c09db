/* What differs between versions of CPython. */
#pragma once

#include <Python.h>

#include <frameobject.h>

#define PYTHON_3_11 0x030B0000
#define PYTHON_3_12 0x030C0000
#define HAS_MONITORING (PY_VERSION_HEX >= PYTHON_3_12)

#if PY_VERSION_HEX < PYTHON_3_12
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

/* Sets the depth that stops all tracing, as sys.call_tracing does for one call.
   Returns the depth before. */
int swap_tracing_depth(int depth);

/* Moves the recursion limit, so that our frames do not count against it. */
void lend_frames(int count);

/* Returns `self` of a method's frame, or NULL without an exception. */
PyObject *first_argument(PyFrameObject *frame);

#if !HAS_MONITORING
/* Takes over the reference to `object`. The caller releases the one it replaces. */
void set_trace(PyThreadState *state, Py_tracefunc function, PyObject *object);

/* Threads come and go without the GIL, so their list has a lock of its own. */
void lock_thread_list(void);
void unlock_thread_list(void);

static inline int bytecode_offset(PyFrameObject *frame) {
#if PY_VERSION_HEX >= PYTHON_3_11
    return PyFrame_GetLasti(frame);
#else
    return frame->f_lasti;
#endif
}
#endif
