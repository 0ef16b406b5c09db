#include "classes.h"

#include "callbacks.h"
#include "threads.h"
#include "tree.h"

Py_ssize_t code_extra_index;

void forget_classes(Recorder *self) {
    static uint64_t generations; /* of all recorders */
    self->generation = generations % MAX_GENERATION + 1;
    generations++;
    self->revision++;
}

int set_class(Recorder *self, PyObject *code, CodeClass class) {
    if (class.id < 0 || class.id > MAX_CODE_ID || !add_code(self, class.id)) {
        give_up(self);
        return 0;
    }
    StoredClass stored = {NULL};
    stored.kind = class.kind;
    stored.probe = class.probe;
    stored.id = class.id;
    stored.offset = class.first_offset < OFFSET_UNLIMITED ? class.first_offset + 1
                                                          : OFFSET_UNLIMITED;
    stored.generation = self->generation;
    int status = PyUnstable_Code_SetExtra(code, code_extra_index, stored.extra);
    return status < 0 && PyErr_Occurred() ? -1 : 0;
}

static int ask_for_class(Recorder *self, Thread *thread, PyObject *arguments,
                         CodeClass *found) {
    PyObject *answer = call_untimed(self, thread, self->callbacks[CLASSIFY], arguments);
    if (!answer) {
        return -1;
    }
    bool is_parsed = PyArg_ParseTuple(answer, "iiii", &found->kind, &found->id,
                                      &found->probe, &found->first_offset);
    Py_DECREF(answer);
    return is_parsed ? 0 : -1;
}

int classify(Recorder *self, PyObject *code, CodeClass *found) {
    Thread *thread = this_thread(self);
    PyFrameObject *frame = PyEval_GetFrame();
    *found = (CodeClass){IGNORED};
    if (!thread || !frame) {
        return 0;
    }
    /* Another thread may change the selection while the callback runs. */
    uint64_t revision;
    do {
        revision = self->revision;
        if (ask_for_class(self, thread, PyTuple_Pack(2, code, frame), found) < 0) {
            return -1;
        }
    } while (revision != self->revision);

    if (set_class(self, code, *found) < 0) {
        return -1;
    }
    if (!is_on(self)) {
        *found = (CodeClass){IGNORED};
    }
    return 0;
}
