/* The methods by which Python controls the recorder. recorder.py says what each does.
 */
#pragma once

#include "state.h"

PyObject *recorder_forget_codes(Recorder *self, PyObject *unused);
PyObject *recorder_forget_owners(Recorder *self, PyObject *unused);
PyObject *recorder_reclassify(Recorder *self, PyObject *arguments);
PyObject *recorder_settle(Recorder *self, PyObject *unused);
PyObject *recorder_reset(Recorder *self, PyObject *unused);
PyObject *recorder_adopt(Recorder *self, PyObject *frames);
PyObject *recorder_position(Recorder *self, PyObject *unused);
PyObject *recorder_call_untimed(Recorder *self, PyObject *arguments);
PyObject *recorder_swap_depths(Recorder *self, PyObject *arguments);
PyObject *recorder_step(Recorder *self, PyObject *arguments);
PyObject *recorder_mark(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *recorder_on_gc(Recorder *self, PyObject *const *arguments, Py_ssize_t count);
