/* What every extension needs to make its module. */
#pragma once

#include <Python.h>

#define AS_CFUNCTION(function) ((PyCFunction)(void (*)(void))(function))

static inline PyObject *create_module(PyModuleDef *definition) {
    PyObject *module = PyModule_Create(definition);
#ifdef Py_GIL_DISABLED
    /* Otherwise importing it would turn the GIL on. */
    if (module) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
