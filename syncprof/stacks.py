"""Call stacks of profiled lines, shared as a tree. Stack 0 is "outside profiled code"."""

from __future__ import annotations

import re
from typing import NamedTuple

CONTINUED = " (continued)"  # after a label: the rest of a hit that a pause cut in two


class Scope(NamedTuple):
    """A function, or what a trace has in place of one."""

    file: str
    name: str
    first_line: int
    kind: str = "lines"  # or "compiled", "function", "annotation", "operator": timed as a whole


class Location(NamedTuple):
    scope: Scope
    line: int


class Stacks:
    def __init__(self) -> None:
        self.parents = [0]
        self.leaves: list[Location | None] = [None]
        self._children: dict[tuple[int, Location], int] = {}
        # A grafted stack has no host time of its own: that stays with the stack it was copied from.
        self.origins: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.parents)

    def child(self, parent: int, location: Location) -> int:
        stack = self._children.get((parent, location))
        if stack is None:
            stack = self._children[parent, location] = len(self.parents)
            self.parents.append(parent)
            self.leaves.append(location)
        return stack

    def path(self, stack: int) -> list[Location]:
        """Outermost first."""
        locations = []
        while (leaf := self.leaves[stack]) is not None:
            locations.append(leaf)
            stack = self.parents[stack]
        return locations[::-1]

    def graft(self, caller: int, stack: int) -> int:
        """`stack`, as if `caller` had called it: an autograd thread's under the backward() line."""
        known, grafted = len(self), caller
        for location in self.path(stack):
            grafted = self.child(grafted, location)
        if grafted >= known:
            self.origins[grafted] = stack
        return grafted


def line_label(location: Location) -> str:
    """How a line is named in NVTX ranges and exported traces."""
    scope = location.scope
    return f"{scope.file}:{location.line} in {scope.name}:{scope.first_line}"


def parse_line_label(label: str) -> Location | None:
    match = re.fullmatch(r"(.+):(\d{1,9}) in (\S+):(\d{1,9})", label.removesuffix(CONTINUED))
    return Location(Scope(match[1], match[3], int(match[4])), int(match[2])) if match else None
