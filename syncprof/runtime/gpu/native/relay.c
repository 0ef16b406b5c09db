/* Entry points for torch's GPU trace that leave the thread's exception as they found
 * it. See gpu_trace.py. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#include "../../native/extension.h"

static PyObject *receiver;
static unsigned long main_thread;
static _Thread_local int is_muted; /* torch reports our own calls too */

static int raise_again(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

/* A signal handler raised inside the receiver. That exception is the program's, and
 * cannot cross torch's C++. */
static void hand_back_exception(void) {
    PyObject *type;
    PyObject *error;
    PyObject *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    unsigned long thread = PyThread_get_thread_ident();
    if (thread != main_thread || Py_AddPendingCall(raise_again, error) < 0) {
        PyThreadState_SetAsyncExc(thread, type);
        Py_DECREF(error);
    }
    Py_DECREF(type);
    Py_XDECREF(traceback);
}

static void relay(int slot, int8_t device_type, uintptr_t first, uintptr_t second) {
    if (is_muted || !Py_IsInitialized()) {
        return;
    }
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *type;
    PyObject *error;
    PyObject *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *result =
        PyObject_CallFunction(receiver, "iiKK", slot, device_type,
                              (unsigned long long)first, (unsigned long long)second);
    if (!result) {
        hand_back_exception();
    }
    Py_XDECREF(result);
    PyErr_Restore(type, error, traceback);
    PyGILState_Release(lock);
}

/* One function a slot, numbered in octal from 0000 to 0177. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
    EIGHT(X, n##0)       \
    EIGHT(X, n##1)       \
    EIGHT(X, n##2)       \
    EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_SLOT(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01)

#define DEFINE(slot)                                                          \
    static void entry_##slot(void *self, int8_t device_type, uintptr_t first, \
                             uintptr_t second) {                              \
        relay(slot, device_type, first, second);                              \
    }
EACH_SLOT(DEFINE)

#define ADDRESS(slot) (void *)entry_##slot,
static void *const entries[] = {EACH_SLOT(ADDRESS)};

static PyObject *connect_receiver(PyObject *module, PyObject *arguments) {
    PyObject *function;
    if (!PyArg_ParseTuple(arguments, "Ok", &function, &main_thread)) {
        return NULL;
    }
    Py_XSETREF(receiver, Py_NewRef(function));
    return PyBytes_FromStringAndSize((const char *)entries, sizeof entries);
}

static PyObject *muted(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!count) {
        return PyErr_Format(PyExc_TypeError, "muted takes a function");
    }
    is_muted++;
    PyObject *result =
        PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, NULL);
    is_muted--;
    return result;
}

static PyMethodDef methods[] = {
    {"muted", AS_CFUNCTION(muted), METH_FASTCALL,
     "muted(function, *arguments): call it without reporting its CUDA calls."},
    {"connect", connect_receiver, METH_VARARGS,
     "connect(receiver, main_thread): return the entry points' addresses."},
    {NULL},
};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_relay",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__relay(void) {
    return create_module(&definition);
}
