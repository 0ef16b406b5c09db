"""Builds each thread's stack over time from the best that a trace offers.

In order: our own line ranges; exact lines from `Call stack`; Python functions, with
exact lines where `CallFrom` gives them; annotations, NVTX ranges and operators.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from syncprof.analysis.waits.activity_names import range_name
from syncprof.importers.raw import Frames, RawTrace
from syncprof.model import timeline as tl
from syncprof.model.ownership import LIBRARY, RUNTIME, USER, WRAPPERS, owner_of
from syncprof.model.stacks import CONTINUED, Location, Scope, Stacks, parse_line_label
from syncprof.model.timeline import NONE, Ints, Ranges, Spans

ROUNDING_NS = 1000  # older traces are in whole microseconds
_FRAME = re.compile(r"(.+?)\((-?\d{1,9})\): (.+)", re.DOTALL)
_CALL_SITE = re.compile(r"(.+?)[:(](\d{1,9})\)?")
FOREVER = 2**62
# In a trace from Windows, a path's `\t` or `\n` is read as an escape.
_UNESCAPE = str.maketrans(
    {"\t": "\\t", "\n": "\\n", "\r": "\\r", "\b": "\\b", "\f": "\\f"}
)


class TraceFrame(NamedTuple):
    file: str
    line: int
    name: str


@functools.lru_cache(65536)
def parse_frame(text: str) -> TraceFrame | None:
    """Parse "train.py(12): main"."""
    match = _FRAME.fullmatch(text.strip())
    if not match:
        return None
    return TraceFrame(match[1].translate(_UNESCAPE), max(int(match[2]), 0), match[3])


def _parse_stack(text: str) -> list[TraceFrame]:
    """Parse a `Call stack`, which has the innermost frame first."""
    frames = map(parse_frame, re.split(r";|\n", text))
    return [frame for frame in frames if frame]


@dataclass
class Attribution:
    level: str
    lines: dict[int, Spans] = field(default_factory=dict)
    hits: Counter[int] = field(default_factory=Counter)
    calls: Counter[Scope] = field(default_factory=Counter)


def _sweep_thread(
    ranges: Ranges,
    rows: Ints,
    enter: Callable[[int, int], int],
    hits: Counter[int] | None,
) -> Spans:
    times: list[int] = []
    values: list[int] = []
    open_ends = [FOREVER]
    open_values = [0]

    def close_until(time: int) -> None:
        while open_ends[-1] <= time:
            times.append(open_ends.pop())
            open_values.pop()
            values.append(open_values[-1])

    starts = ranges.start[rows].tolist()
    ends = ranges.end[rows].tolist()
    for row, start, end in zip(rows.tolist(), starts, ends):
        if open_ends[-1] <= start:
            close_until(start)
        # A range that outlasts the open one by far only seems to be in it, by rounding.
        while open_ends[-1] - start <= ROUNDING_NS < end - open_ends[-1]:
            open_ends[-1] = start
            close_until(start)
        value = enter(open_values[-1], row)
        if value == open_values[-1]:
            continue
        open_ends.append(min(end, open_ends[-1]))
        open_values.append(value)
        times.append(start)
        values.append(value)
        if hits is not None:
            hits[value] += 1
    close_until(FOREVER - 1)
    return Spans(np.array(times, np.int64), np.array(values, np.int64))


def sweep(
    ranges: Ranges, enter: Callable[[int, int], int], hits: Counter[int] | None = None
) -> dict[int, Spans]:
    """Nest each thread's ranges.

    `enter` maps the enclosing value and a row to the value inside that row.
    """
    found = {}
    for thread, rows in tl.groups(ranges.thread).items():
        outermost_first = rows[np.lexsort((-ranges.end[rows], ranges.start[rows]))]
        spans = _sweep_thread(ranges, outermost_first, enter, hits)
        if len(spans.times):
            found[thread] = spans
    return found


def _named(name: str, kind: str) -> Location:
    return Location(Scope(f"<{name}>", name, 0, kind), 0)


class Attributor:
    def __init__(self, trace: RawTrace, stacks: Stacks, library_frames: bool) -> None:
        self._trace = trace
        self._stacks = stacks
        self._texts = trace.names.texts
        self._least_reach = LIBRARY if library_frames else USER

    def attribute(self) -> Attribution:
        return (
            self._by_labels()
            or self._by_call_stacks()
            or self._by_frames()
            or self._by_ranges()
        )

    def _nest(
        self, level: str, ranges: Ranges, location_of: Callable[[int], Location | None]
    ) -> Attribution:
        result = Attribution(level)
        stacks = self._stacks
        locations = {
            name: location_of(name) for name in np.unique(ranges.name).tolist()
        }
        wanted = [name for name, location in locations.items() if location]
        ranges = ranges.take(np.isin(ranges.name, wanted))
        names = ranges.name.tolist()

        @functools.cache
        def child(outer: int, name: int) -> int:
            location = locations[name]
            assert location
            return stacks.child(outer, location)

        continued = {
            name for name in locations if self._texts[name].endswith(CONTINUED)
        }

        def enter(outer: int, row: int) -> int:
            stack = child(outer, names[row])
            result.hits[stack] += 0 if names[row] in continued else 1
            return stack

        result.lines = sweep(ranges, enter)
        for stack, count in result.hits.items():
            leaf = stacks.leaves[stack]
            if not count or not leaf:
                continue
            if leaf.scope.kind == "lines":
                # A function is called no more often than its rarest line runs.
                result.calls[leaf.scope] = min(
                    result.calls.get(leaf.scope, count), count
                )
            else:
                result.calls[leaf.scope] += count
        return result

    def _by_labels(self) -> Attribution | None:
        result = self._nest(
            "lines",
            self._trace.annotations,
            lambda name: parse_line_label(self._texts[name]),
        )
        return result if result.lines else None

    def _reach(self, files: set[str]) -> int | None:
        """Choose whose frames are shown: the user's, or without any, those of libraries
        other than torch.
        """
        nearest = min(map(owner_of, files), default=RUNTIME)
        return None if nearest == RUNTIME else max(nearest, self._least_reach)

    def _by_call_stacks(self) -> Attribution | None:
        stacked = self._trace.stacked
        paths = {
            origin: _parse_stack(self._texts[origin])
            for origin in np.unique(stacked.origin).tolist()
        }
        frames = {frame for path in paths.values() for frame in path}
        reach = self._reach({frame.file for frame in frames})
        if reach is None:
            return None
        first_lines: dict[tuple[str, str], int] = {}
        for file, line, name in frames:
            first_lines[file, name] = min(first_lines.get((file, name), line), line)
        stack_of = {}
        for origin, path in paths.items():
            stack = 0
            for file, line, name in reversed(path):
                if owner_of(file) <= reach:
                    scope = Scope(file, name, first_lines[file, name])
                    stack = self._stacks.child(stack, Location(scope, line))
            stack_of[origin] = stack
        result = Attribution("lines (Call stack)")
        origins = stacked.origin.tolist()
        result.lines = sweep(
            stacked, lambda outer, row: stack_of[origins[row]] or outer, result.hits
        )
        return result

    def _by_frames(self) -> Attribution | None:
        frames = self._trace.frames
        parsed = {
            name: parse_frame(self._texts[name])
            for name in np.unique(frames.name).tolist()
        }
        reach = self._reach({frame.file for frame in parsed.values() if frame})
        if reach is None:
            return None
        has_lines = bool((frames.origin != NONE).any())
        kind = "lines" if has_lines else "function"
        entries = {}
        for name, frame in parsed.items():
            if frame and owner_of(frame.file) <= reach:
                scope = Scope(frame.file, frame.name, frame.line, kind)
                entries[name] = Location(scope, frame.line)
        if has_lines:
            return self._by_call_sites(frames, entries)
        return self._nest("Python functions", frames, entries.get)

    def _moved_to_call_site(self, stack: int, origin: int) -> int:
        """Return the caller's stack on the line that a call came from, or 0 if that is
        unknown.
        """
        caller = self._stacks.leaves[stack]
        site = _CALL_SITE.fullmatch(self._texts[origin]) if origin != NONE else None
        # A caller that is already on a line is further out than this call's own.
        if not caller or not site or caller.line != caller.scope.first_line:
            return 0
        file = caller.scope.file
        if not site[1].endswith(file) and not file.endswith(site[1]):
            return 0
        location = Location(caller.scope, int(site[2]))
        return self._stacks.child(self._stacks.parents[stack], location)

    def _by_call_sites(
        self, frames: Frames, entries: dict[int, Location]
    ) -> Attribution:
        """Attribute time by `CallFrom`.

        A call says which line of its caller it came from. Between calls, only the
        function is known.
        """
        result = Attribution("lines (CallFrom), else Python functions")
        names = frames.name.tolist()
        origins = frames.origin.tolist()
        moved_to_call_site = functools.cache(self._moved_to_call_site)

        def enter(outer: int, row: int) -> int:
            moved = moved_to_call_site(outer, origins[row])
            entry = entries.get(names[row])
            if not entry:
                return moved or outer
            result.calls[entry.scope] += 1
            result.hits[moved] += 1
            return self._stacks.child(moved or outer, entry)

        result.lines = sweep(frames, enter, result.hits)
        return result

    def _by_ranges(self) -> Attribution:
        trace = self._trace
        operators = trace.operators.take(tl.outermost(trace.operators))
        annotations = set(trace.annotations.name.tolist())
        both = Ranges.concatenate([trace.annotations, operators])
        if not len(both) and len(trace.calls):  # the runtime calls are all there is
            both = Ranges.concatenate([trace.calls])  # type: ignore[list-item]
            both.end = np.maximum(both.end, both.start + 1)

        def location_of(name: int) -> Location | None:
            text = range_name(self._texts[name])
            text = text.removeprefix("autograd::engine::evaluate_function: ")
            if text == "ProfilerStep":
                return None
            return _named(text, "annotation" if name in annotations else "operator")

        parts = []
        if annotations:
            parts.append("annotations" if trace.is_torch else "NVTX ranges")
        if len(operators):
            parts.append("operators")
        return self._nest(" and ".join(parts) or "runtime calls", both, location_of)

    def innermost_frames(self, threads: Ints, times: Ints) -> list[TraceFrame | None]:
        """Find the site of a sync at each moment: the innermost Python frame that is
        more than a wrapper.
        """
        if len(self._trace.stacked):
            ranges = self._trace.stacked
            texts = ranges.origin
        else:
            ranges = self._trace.frames
            texts = ranges.name
        keys = texts + 1  # since 0 stands for no frame
        sites = {}
        for key in np.unique(keys).tolist():
            for frame in map(parse_frame, self._texts[key - 1].split(";")):
                if frame and not WRAPPERS.search(f"/{frame.file}"):
                    sites[key] = frame
                    break

        # Only the frames around one of the moments need nesting.
        ordered = np.sort(times)
        moments_before = np.searchsorted(ordered, ranges.start)
        is_needed = moments_before < np.searchsorted(ordered, ranges.end, side="right")
        is_needed &= np.isin(keys, list(sites))
        needed_keys = keys[is_needed].tolist()
        spans = sweep(ranges.take(is_needed), lambda _, row: needed_keys[row])
        return [sites.get(key) for key in tl.look_up(spans, threads, times).tolist()]
