"""How a recorder treats a code object. events.h has the same numbers."""

IGNORED = 0
FUNCTION = 1  # line by line; its outermost calls can be steps
BODY = 2  # line by line, but never a step: a module, a cell or a `with` block
INLINE = 3  # a lambda or comprehension, whose time belongs to the lines around it
REGION = 4  # compiled code, timed as a whole
PROBE = 5  # a library function whose outermost calls are reported to Python

NEVER = 2**63 - 1

# The kind, an id of the caller's choice, and the last bytecode offset at which a call is no resumption.
CodeClass = tuple[int, int, int]
