"""Call stacks of profiled lines, shared as a tree.

Stack 0 is "outside profiled code".
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

CONTINUED = " (continued)"  # after a label: the rest of a hit that a pause cut in two


class Scope(NamedTuple):
    """A function, or what a trace has in place of one."""

    file: str
    name: str
    first_line: int
    # Or "compiled", "function", "annotation", "operator": timed as a whole.
    kind: str = "lines"
    is_followed: bool = False  # a library's, which nobody chose


class Location(NamedTuple):
    scope: Scope
    line: int


Level = Location | int  # a line, or the number of an nn.Module


class Stacks:
    def __init__(self) -> None:
        self.parents = [0]
        self.leaves: list[Location | None] = [None]
        # Where a stack is the call of an nn.Module, its number; its leaf is then its
        # parent's.
        self.modules = [0]
        self._children: dict[tuple[int, Level], int] = {}
        # A grafted stack has no host time of its own: it runs as often as the caller
        # that it was put under.
        self.origins: dict[int, int] = {}
        # A fused kernel's stack is a level of its own, with a number below zero, for
        # the lines that share its time.
        self.fused: dict[int, list[list[Level]]] = {}
        # So is a compiled backward kernel's, for the forward lines that it belongs to,
        # in each layer that runs them.
        self.backward_of: dict[int, list[list[int]]] = {}
        self.own_stacks: dict[int, int] = {}  # the stack that it was copied from

    def __len__(self) -> int:
        return len(self.parents)

    def child(self, parent: int, level: Level) -> int:
        stack = self._children.get((parent, level))
        if stack is None:
            stack = len(self.parents)
            self._children[parent, level] = stack
            self.parents.append(parent)
            self.leaves.append(self.leaves[parent] if isinstance(level, int) else level)
            self.modules.append(level if isinstance(level, int) else 0)
        return stack

    def level_of(self, stack: int) -> Level | None:
        """Return its innermost level."""
        return self.modules[stack] or self.leaves[stack]

    def levels(self, stack: int) -> list[Level]:
        """Return the stack and its callers, outermost first."""
        levels = []
        while stack:
            levels.append(self.level_of(stack) or 0)
            stack = self.parents[stack]
        return levels[::-1]

    def path(self, stack: int) -> list[Location]:
        """Return the lines, outermost first."""
        return [level for level in self.levels(stack) if not isinstance(level, int)]

    def under(self, stack: int, levels: Iterable[Level]) -> int:
        for level in levels:
            stack = self.child(stack, level)
        return stack

    def sharers(self, stack: int) -> list[int]:
        """Return the stacks among which its time is shared equally: itself, unless it
        is a fused kernel's.
        """
        return [
            self.under(self.parents[stack], lines)
            for lines in self.fused.get(self.modules[stack], ())
        ] or [stack]

    def region_of(self, stack: int) -> int:
        """Return the innermost compiled region that it is in, or 0."""
        while (leaf := self.leaves[stack]) and (
            leaf.scope.kind != "compiled" or self.modules[stack]
        ):
            stack = self.parents[stack]
        return stack if leaf else 0

    def chosen_leaf(self, stack: int) -> Location | None:
        """Return the innermost line that is not a followed library's: where a sync is
        said to be.
        """
        while (leaf := self.leaves[stack]) and leaf.scope.is_followed:
            stack = self.parents[stack]
        return leaf

    def graft(self, caller: int, stack: int) -> int:
        """Return `stack`, as if `caller` had called it: an autograd thread's under the
        backward() line.
        """
        grafted = self.under(caller, self.levels(stack))
        if stack and caller:
            self.origins[grafted] = caller
            self.own_stacks[grafted] = stack
        return grafted

    def graft_rest(self, caller: int, stack: int) -> int:
        """Return the same without the callers that the two have in common: a graph's
        captured lines under its replay.
        """
        ours = self.levels(caller)
        theirs = self.levels(stack)
        while ours and theirs and ours[0] == theirs[0]:
            del ours[0], theirs[0]
        grafted = caller
        for level in theirs:
            grafted = self.child(grafted, level)
            self.origins.setdefault(grafted, caller)
        return grafted


def line_label(location: Location) -> str:
    """Return how a line is named in NVTX ranges and exported traces."""
    scope = location.scope
    return f"{scope.file}:{location.line} in {scope.name}:{scope.first_line}"


def parse_line_label(label: str) -> Location | None:
    match = re.fullmatch(
        r"(.+):(\d{1,9}) in (\S+):(\d{1,9})", label.removesuffix(CONTINUED)
    )
    return (
        Location(Scope(match[1], match[3], int(match[4])), int(match[2]))
        if match
        else None
    )
