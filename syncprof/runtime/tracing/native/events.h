/* What the recorder does on a call, a line and a return. python_recorder.py does the
   same.

   Functions that return an int give -1 with an exception. */
#pragma once

#include "classes.h"
#include "state.h"

enum { UNWANTED_LINE = 1 };

/* `resumed_line` is 0 for a fresh call. */
int enter(Recorder *self, PyObject *code, CodeClass class, int resumed_line);

/* The part of enter() that calls no probe. `module` is 0, or the number of the
 * nn.Module. */
int begin_frame(Recorder *self, Thread *thread, PyObject *code, CodeClass class,
                int module, int resumed_line);

/* Returns UNWANTED_LINE if the lines of this code are not recorded at present.
 * `instructions` is about how many the line will run, where those cost more when
 * traced. */
int run_line(Recorder *self, PyObject *code, int line, int instructions);

int leave(Recorder *self, PyObject *code, CodeClass class);

/* Forgets frames whose returns will not be seen. */
void clear_frames(Recorder *self, Thread *thread);

/* Gives the time so far of a frame without a path to its caller. */
static inline void charge_detached(Recorder *self, Frame *frame, int64_t now) {
    if (frame->context == NO_PATH) {
        self->nodes[frame->caller].detached_ns += now - frame->entered;
    }
    frame->entered = now;
}

/* Most returns are of code that is not recorded, and with one thread they need no look
 * at its frames. */
static inline bool must_leave(const Recorder *self, CodeClass class) {
    return is_watched(class) || self->threads.count > 1;
}

/* A SystemExit that leaves the outermost frame gives the exit status, which exit
 * handlers are not told. */
static inline bool is_exit(PyObject *exception) {
    return PyErr_GivenExceptionMatches(exception, PyExc_SystemExit);
}

bool is_outermost(PyFrameObject *frame);
