/* What differs between versions of CPython. */
#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#define Py_BUILD_CORE /* for the lock of the list of threads */
#undef _PyGC_FINALIZED
#include <internal/pycore_runtime.h>
#undef Py_BUILD_CORE
#endif
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif
_Static_assert(sizeof(void *) == 8, "a code object's class takes 64 bits");

#define CALLBACK_FRAMES 80

static Py_ssize_t extra_index;

static inline uint64_t get_extra(PyObject *code) {
    void *word = NULL;
    PyUnstable_Code_GetExtra(code, extra_index, &word);
    return (uint64_t)word;
}

static int set_extra(PyObject *code, uint64_t word) {
    return PyUnstable_Code_SetExtra(code, extra_index, (void *)word) < 0 && PyErr_Occurred() ? -1 : 0;
}

/* Before Python 3.12, the interpreter keeps a flag that follows from the other fields. */
static void update_use_tracing(PyThreadState *state) {
#if PY_VERSION_HEX < 0x030C0000
    int is_traced = !state->tracing && (state->c_tracefunc || state->c_profilefunc);
    state->cframe->use_tracing = is_traced ? 255 : 0;
#endif
}

/* As sys.call_tracing does for one call. Returns the depth before. */
static int swap_tracing_depth(int depth) {
    PyThreadState *state = PyThreadState_Get();
    int before = state->tracing;
    state->tracing = depth;
    update_use_tracing(state);
    return before;
}

#if PY_VERSION_HEX < 0x030C0000
/* Takes over the reference to `object`, and leaves the one that it replaces to the caller. */
static void set_trace(PyThreadState *state, Py_tracefunc function, PyObject *object) {
    state->c_tracefunc = function;
    state->c_traceobj = object;
    update_use_tracing(state);
}
#endif

/* Our frames must not count against the program's recursion limit. */
static inline void lend_frames(int count) {
#if PY_VERSION_HEX >= 0x030C0000
    PyThreadState_Get()->py_recursion_remaining += count;
#elif PY_VERSION_HEX >= 0x030B0000
    PyThreadState_Get()->recursion_remaining += count;
#else
    PyThreadState_Get()->recursion_depth -= count;
#endif
}

/* `self` of a method's frame, or NULL without an exception. */
static PyObject *first_argument(PyFrameObject *frame) {
    if (!frame) return NULL;
#if PY_VERSION_HEX >= 0x030C0000
    static PyObject *name;
    PyObject *value = name || (name = PyUnicode_InternFromString("self")) ? PyFrame_GetVar(frame, name) : NULL;
    PyErr_Clear();
    return value;
#else
#if PY_VERSION_HEX >= 0x030B0000
    PyObject *value = frame->f_frame->localsplus[0]; /* its locals as a dict would cost 600 ns */
#else
    PyObject *value = frame->f_localsplus[0];
    for (Py_ssize_t cell = 0; !value && frame->f_code->co_cell2arg && cell < PyTuple_GET_SIZE(frame->f_code->co_cellvars); cell++)
        if (frame->f_code->co_cell2arg[cell] == 0) value = frame->f_localsplus[frame->f_code->co_nlocals + cell];
#endif
    return Py_XNewRef(value && PyCell_Check(value) ? PyCell_GET(value) : value);
#endif
}
