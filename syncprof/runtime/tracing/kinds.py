"""How a recorder treats a code object. state.h has the same numbers."""

IGNORED = 0
FUNCTION = 1  # line by line; its outermost calls can be steps
BODY = 2  # line by line, but never a step: a module, a cell, a `with` block or a library's function
INLINE = 3  # a lambda or comprehension, whose time belongs to the lines around it
REGION = 4  # compiled code, timed as a whole
MODULE = 5  # the call of an nn.Module, which is a level in the tree

# Code of any kind can also be a probe: its outermost calls are reported to Python. Calls under these two are no steps.
USER_IMPORT, LIBRARY_IMPORT = 1, 2

NEVER = 2**63 - 1
NOT_RESUMABLE = 2**31 - 1

# The kind, an id of the caller's choice, a probe or 0, and the last bytecode offset at which a call is no resumption.
CodeClass = tuple[int, int, int, int]
UNRECORDED: CodeClass = (IGNORED, 0, 0, NOT_RESUMABLE)
