"""How a recorder treats a code object."""

from typing import NamedTuple

IGNORED = 0
# Line by line. Its outermost calls can be steps.
FUNCTION = 1
# Line by line, but never a step: a module, a cell, a `with` block or a library's
# function.
BODY = 2
# A lambda or comprehension, whose time belongs to the lines around it.
INLINE = 3
# Compiled code, timed as a whole.
REGION = 4
# The call of an nn.Module, which is a level in the tree.
MODULE = 5

WITH_LINES = frozenset({FUNCTION, BODY, INLINE})

# Code of any kind can also be a probe: its outermost calls are reported to Python.
# Calls under these two probes are no steps.
USER_IMPORT = 1
LIBRARY_IMPORT = 2

NEVER = 2**63 - 1
NOT_RESUMABLE = 2**31 - 1


class CodeClass(NamedTuple):
    kind: int
    code_id: int
    probe: int  # or 0
    first_offset: int  # a call at a later bytecode offset is a resumption

    @property
    def is_watched(self) -> bool:
        return self.kind != IGNORED or self.probe != 0


UNRECORDED = CodeClass(IGNORED, 0, 0, NOT_RESUMABLE)
