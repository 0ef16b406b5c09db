/* Counts a line's instructions. Before Python 3.12, a trace function slows each of
 * them. */
#pragma once

#include "interpreter.h"

#if !HAS_MONITORING

enum { REMEMBERED_LINES = 4096 };

typedef struct {
    PyObject *code; /* only compared */
    int offset;
    int instructions;
} LineSize;

extern LineSize line_sizes[REMEMBERED_LINES];

int count_instructions(PyObject *code, int offset);

/* Returns how many instructions there are from `offset` to the end of its line. */
static inline int instructions_from(PyObject *code, int offset) {
    size_t hash = (uintptr_t)code / 16 * 31 + (size_t)offset;
    LineSize *size = &line_sizes[hash % REMEMBERED_LINES];
    if (size->code != code || size->offset != offset) {
        *size = (LineSize){code, offset, count_instructions(code, offset)};
    }
    return size->instructions;
}

#endif
