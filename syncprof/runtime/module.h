/* What every extension does to make its module. */
static PyObject *create_module(PyModuleDef *definition) {
    PyObject *module = PyModule_Create(definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* or importing it would turn the GIL on */
#endif
    return module;
}
