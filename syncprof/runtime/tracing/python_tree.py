"""The Python recorder's tree of call stacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from syncprof.ipc import layout
from syncprof.ipc.layout import (
    CALLS,
    CODE,
    LINE,
    NO_PATH,
    NO_PATH_REPEATED,
    NODE_WORDS,
    OWNER,
    PARENT,
)
from syncprof.unpatched import RLock

# Past this size, code that is reached by many paths gets no new ones, so memory follows
# the code and not the paths.
FREE_NODES = 16384
NODES_PER_CODE = 128
NODES_PER_MODULE = 16  # more for each, since every layer of a model runs the same lines


class Tree:
    def __init__(
        self, header: memoryview, nodes: memoryview, give_up: Callable[[], None]
    ) -> None:
        self._give_up = give_up
        self._header = header
        self._nodes = nodes
        self._lock = RLock()
        self._contexts = [0]  # of each node: what its callees hang under
        self._children: dict[tuple[int, int, int, int], int] = {}
        self._first_lines: dict[int, int] = {}
        self._node_counts: Counter[int] = Counter()
        self._module_count = 0
        header[layout.NODE_COUNT] = 1

    def add(self, node: int, counter: int, amount: int) -> None:
        with self._lock:
            self._nodes[node * NODE_WORDS + counter] += amount

    def _is_line(self, node: int, code_id: int, line: int) -> bool:
        return (
            self._nodes[node * NODE_WORDS + CODE] == code_id
            and self._nodes[node * NODE_WORDS + LINE] == line
        )

    def _other_context(self, parent: int, code_id: int, line: int) -> int | None:
        """Return what a new node's callees hang under, if that is not the node itself.

        A line that is among its own callers is left out, so that recursion stays small.
        """
        if parent < 0:
            return NO_PATH
        caller = parent
        while caller > 0 and not self._is_line(caller, code_id, line):
            caller = self._nodes[caller * NODE_WORDS + PARENT]
        return parent if caller else None

    def child(self, parent: int, code_id: int, line: int, owner: int) -> int:
        key = parent, code_id, line, owner
        if key in self._children:
            return self._children[key]
        context = self._other_context(parent, code_id, line)
        with self._lock:
            if key in self._children:  # another thread was first
                return self._children[key]
            node = len(self._contexts)
            if node >= layout.MAX_NODES:
                self._give_up()
                return 0
            at = node * NODE_WORDS
            self._nodes[at + PARENT] = parent
            self._nodes[at + CODE] = code_id
            self._nodes[at + LINE] = line
            self._nodes[at + OWNER] = owner
            self._contexts.append(node if context is None else context)
            self._header[layout.NODE_COUNT] = node + 1
            self._children[key] = node
            if line != CALLS:
                self._first_lines.setdefault(code_id, line)
                self._node_counts[code_id] += 1
        return node

    def context_under(self, caller: int, code_id: int, module: int, owner: int) -> int:
        """Return what the lines of a new frame hang under: a node, or NO_PATH."""
        self._module_count = max(self._module_count, module)
        context = self._contexts[caller]
        if context <= 0 or len(self._contexts) < FREE_NODES:
            return context
        allowed = FREE_NODES if module else NODES_PER_CODE
        allowed += NODES_PER_MODULE * self._module_count
        if self._node_counts[code_id] < allowed:
            return context
        first_line = module or self._first_lines.get(code_id)
        is_known_path = (context, code_id, first_line, owner) in self._children
        return context if is_known_path else NO_PATH

    def line_node(
        self, context: int, code_id: int, line: int, owner: int, callers: Iterable[int]
    ) -> int:
        if context == NO_PATH and any(
            self._is_line(caller, code_id, line) for caller in callers
        ):
            context = NO_PATH_REPEATED
        return self.child(context, code_id, line, owner)
