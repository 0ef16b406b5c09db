#include "line_sizes.h"

#if !HAS_MONITORING

enum { MAX_INSTRUCTIONS = 64, INSTRUCTION_BYTES = 2, CACHE_ENTRY = 0 };

LineSize line_sizes[REMEMBERED_LINES];

int count_instructions(PyObject *object, int offset) {
    PyCodeObject *code = (PyCodeObject *)object;
#if PY_VERSION_HEX >= PYTHON_3_11
    PyObject *bytecode = PyCode_GetCode(code);
#else
    PyObject *bytecode = Py_NewRef(code->co_code);
    offset *= INSTRUCTION_BYTES;
#endif
    if (!bytecode) {
        PyErr_Clear();
        return 0;
    }
    const char *bytes = PyBytes_AS_STRING(bytecode);
    int line = PyCode_Addr2Line(code, offset);
    int count = 0;
    for (int at = offset; at >= 0 && at < PyBytes_GET_SIZE(bytecode);
         at += INSTRUCTION_BYTES) {
        if (bytes[at] == CACHE_ENTRY) {
            continue;
        }
        if (count == MAX_INSTRUCTIONS || PyCode_Addr2Line(code, at) != line) {
            break;
        }
        count++;
    }
    Py_DECREF(bytecode);
    return count;
}

#endif
