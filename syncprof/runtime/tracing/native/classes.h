/* Remembers the class of each code object in the object itself, so that none is held on
   to.

   Functions that return an int give -1 with an exception. */
#pragma once

#include "interpreter.h"
#include "state.h"

typedef union {
    void *extra;
    struct {
        uint64_t kind : 3;
        uint64_t probe : 6;
        uint64_t id : 20;
        uint64_t offset : 13; /* one more than first_offset, or OFFSET_UNLIMITED */
        uint64_t generation : 22;
    };
} StoredClass;
_Static_assert(sizeof(void *) == 8, "a code object's class takes 64 bits");

enum {
    MAX_CODE_ID = (1 << 20) - 1,
    OFFSET_UNLIMITED = (1 << 13) - 1,
    MAX_GENERATION = (1 << 22) - 1
};

extern Py_ssize_t code_extra_index;

void forget_classes(Recorder *self);

int set_class(Recorder *self, PyObject *code, CodeClass class);

/* Asks Python for the class of the running code. */
int classify(Recorder *self, PyObject *code, CodeClass *found);

static inline int look_up(Recorder *self, PyObject *code, CodeClass *found) {
    StoredClass stored = {NULL};
    PyUnstable_Code_GetExtra(code, code_extra_index, &stored.extra);
    if (stored.generation != self->generation) {
        return classify(self, code, found);
    }
    found->kind = stored.kind;
    found->id = stored.id;
    found->probe = stored.probe;
    found->first_offset =
        stored.offset == OFFSET_UNLIMITED ? INT32_MAX : (int)stored.offset - 1;
    return 0;
}

static inline bool is_watched(CodeClass class) {
    return class.kind != IGNORED || class.probe;
}

static inline bool has_lines(int kind) {
    return kind != IGNORED && kind < REGION;
}
