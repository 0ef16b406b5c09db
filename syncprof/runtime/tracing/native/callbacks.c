#include "callbacks.h"

#include "interpreter.h"
#include "threads.h"

enum { CALLBACK_FRAMES = 80, FALLBACK_TICK_NS = 1000000000 };

PyObject *call_untimed(Recorder *self, Thread *thread, PyObject *function,
                       PyObject *arguments) {
    if (!arguments) {
        return NULL;
    }
    Position *at = thread->at;
    int64_t start = charge(self, thread, now_ns());
    at->in_callback++;

    Py_INCREF(function);
    lend_frames(CALLBACK_FRAMES);
    PyObject *result = PyObject_Call(function, arguments, NULL);
    lend_frames(-CALLBACK_FRAMES);
    Py_DECREF(function);
    Py_DECREF(arguments);
    if (is_forked(self)) {
        return result;
    }

    int64_t end = now_ns();
    at->charged_until = end;
    at->in_callback--;
    if (at->in_callback) {
        return result;
    }
    if (end - start >= NOTABLE_NS) {
        mark(self, start, OURS, end - start);
    } else {
        thread->tracing_ns += (double)(end - start);
    }
    return result;
}

int notify(Recorder *self, Thread *thread, Callback callback, PyObject *arguments) {
    PyObject *result = call_untimed(self, thread, self->callbacks[callback], arguments);
    if (!result) {
        return -1;
    }
    Py_DECREF(result);
    return 0;
}

/* For a callback that answers with a number that is not negative. */
static int ask_number(Recorder *self, Thread *thread, Callback callback,
                      PyObject *arguments) {
    PyObject *answer = call_untimed(self, thread, self->callbacks[callback], arguments);
    if (!answer) {
        return -1;
    }
    int number = (int)PyLong_AsLong(answer);
    Py_DECREF(answer);
    return number;
}

int tick(Recorder *self, Thread *thread) {
    /* The callback sets the next deadline, unless an exception cuts it short. */
    self->deadline = now_ns() + FALLBACK_TICK_NS;
    return notify(self, thread, ON_TICK, PyTuple_New(0));
}

static int number_of(Recorder *self, Thread *thread, PyObject *module,
                     PyFrameObject *frame) {
    PyObject *address = PyLong_FromVoidPtr(module);
    if (!address) {
        return -1;
    }
    PyObject *known =
        Py_XNewRef(PyDict_GetItem(self->callbacks[MODULE_NUMBERS], address));
    Py_DECREF(address);
    if (!known) {
        return ask_number(self, thread, ON_MODULE, PyTuple_Pack(2, module, frame));
    }
    int number = (int)PyLong_AsLong(known);
    Py_DECREF(known);
    return number;
}

int module_number(Recorder *self, Thread *thread, PyFrameObject *frame) {
    PyObject *module = first_argument(frame);
    if (!module) {
        return 0;
    }
    int number = number_of(self, thread, module, frame);
    Py_DECREF(module);
    if (number > self->module_count) {
        self->module_count = number;
    }
    return number;
}

static int ask_for_owner(Recorder *self, Thread *thread) {
    uint64_t revision;
    int owner;
    do {
        revision = self->revision;
        owner = ask_number(self, thread, OWNER_NUMBER, PyTuple_New(0));
        if (owner < 0) {
            return -1;
        }
    } while (revision != self->revision);

    PyObject *value;
    if (PyContextVar_Get(self->callbacks[OWNER_VARIABLE], NULL, &value) < 0) {
        return -1;
    }
    thread->owner = owner;
    Py_XSETREF(thread->owner_value, value);
    return 0;
}

int check_owner(Recorder *self, Thread *thread) {
    PyObject *value;
    if (PyContextVar_Get(self->callbacks[OWNER_VARIABLE], NULL, &value) < 0) {
        return -1;
    }
    bool is_known = value && value == thread->owner_value;
    Py_XDECREF(value);
    return is_known ? 0 : ask_for_owner(self, thread);
}
