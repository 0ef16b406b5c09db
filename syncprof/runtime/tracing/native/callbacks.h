/* Calls from the recorder to Python. Those that return an int give -1 with an
 * exception. */
#pragma once

#include "state.h"

/* Work this long is marked, so that the log agrees with the counters. */
enum { NOTABLE_NS = 20000 };

/* Calls a function on no line's time. Takes over `arguments`, which may be NULL with an
 * exception. */
PyObject *call_untimed(Recorder *self, Thread *thread, PyObject *function,
                       PyObject *arguments);

/* The same, for a callback whose result is not needed. */
int notify(Recorder *self, Thread *thread, Callback callback, PyObject *arguments);

int tick(Recorder *self, Thread *thread);

/* Returns the number of the nn.Module that the frame calls, or 0. */
int module_number(Recorder *self, Thread *thread, PyFrameObject *frame);

int check_owner(Recorder *self, Thread *thread);

/* Tasks and greenlets take turns in a thread unannounced, but each has a context of its
 * own. */
static inline int update_owner(Recorder *self, Thread *thread) {
    return self->follows_owners ? check_owner(self, thread) : 0;
}
