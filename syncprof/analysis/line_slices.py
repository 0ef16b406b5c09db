"""A thread's lines as nested slices of time, for drawing and exporting."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import Spans


class LineSlice(NamedTuple):
    depth: int
    location: Location
    start: int
    end: int


def line_slices(
    spans: Spans, stacks: Stacks, start: int, end: int
) -> Iterator[LineSlice]:
    """Yield each stay on a line, callees included, as it ends."""
    path_of = functools.cache(stacks.path)
    times, values = spans.between(start, end)
    moves = zip(np.maximum(times, start).tolist(), values.tolist())
    opened: list[tuple[Location, int]] = []
    was_in_module = False
    for time, stack in [*moves, (end, 0)]:
        path = path_of(stack)
        shared = 0
        while (
            shared < min(len(path), len(opened)) and path[shared] == opened[shared][0]
        ):
            shared += 1
        # The same line again is another hit, unless a module's call begins or ends.
        is_in_module = bool(stacks.modules[stack])
        is_same_line = 0 < shared == len(path) == len(opened)
        if is_same_line and not is_in_module and not was_in_module:
            shared -= 1
        was_in_module = is_in_module
        while len(opened) > shared:
            location, since = opened.pop()
            yield LineSlice(len(opened), location, since, time)
        opened += [(location, time) for location in path[shared:]]
