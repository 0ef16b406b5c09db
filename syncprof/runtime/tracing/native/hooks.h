/* How the interpreter reaches the recorder. */
#pragma once

#include "interpreter.h"
#include "state.h"

#if HAS_MONITORING

/* monitoring.c: callbacks for sys.monitoring. The first argument is always the code. */
PyObject *on_start(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *on_resume(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *on_throw(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *on_line(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *on_return(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *on_unwind(Recorder *self, PyObject *const *arguments, Py_ssize_t count);

#else

/* trace_function.c: the trace function of Python 3.10 and 3.11. */
bool find_trace_lines_offset(void);
PyObject *install(Recorder *self, PyObject *may_chain);
PyObject *uninstall(Recorder *self, PyObject *unused);
PyObject *call_as_trace_function(Recorder *self, PyObject *arguments,
                                 PyObject *keywords);

#endif
