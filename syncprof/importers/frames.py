"""Builds each thread's stack over time from the best that a trace offers.

In order: our own line ranges; exact lines from `Call stack`; Python functions, with exact lines
where `CallFrom` gives them; annotations, NVTX ranges and operators.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from syncprof.analysis.waits.activity_names import range_name
from syncprof.importers.raw import Frames, RawTrace
from syncprof.model import timeline as tl
from syncprof.model.ownership import LIBRARY, RUNTIME, USER, WRAPPERS, owner_of
from syncprof.model.stacks import CONTINUED, Location, Scope, Stacks, parse_line_label
from syncprof.model.timeline import NONE, Ints, Ranges, Spans

_FRAME = re.compile(r"(.+?)\((-?\d{1,9})\): (.+)", re.DOTALL)
# In a trace from Windows, a path's `\t` or `\n` is read as an escape.
_UNESCAPE = str.maketrans(
    {"\t": "\\t", "\n": "\\n", "\r": "\\r", "\b": "\\b", "\f": "\\f"}
)


@functools.lru_cache(65536)
def parse_frame(text: str) -> tuple[str, int, str] | None:
    match = _FRAME.fullmatch(text)
    return (
        (match[1].translate(_UNESCAPE), max(int(match[2]), 0), match[3])
        if match
        else None
    )


@dataclass
class Attribution:
    level: str
    lines: dict[int, Spans] = field(default_factory=dict)
    hits: Counter[int] = field(default_factory=Counter)
    calls: Counter[Scope] = field(default_factory=Counter)


def sweep(
    ranges: Ranges, enter: Callable[[int, int], int], hits: Counter[int] | None = None
) -> dict[int, Spans]:
    """Nest each thread's ranges. `enter` maps the enclosing value and a row to the value inside that row."""
    found = {}
    for thread, rows in tl.groups(ranges.thread).items():
        rows = rows[np.lexsort((-ranges.end[rows], ranges.start[rows]))]
        times: list[int] = []
        values: list[int] = []
        opened = [(2**62, 0)]
        for row, start, end in zip(
            [*rows.tolist(), NONE],
            [*ranges.start[rows].tolist(), 2**62 - 1],
            [*ranges.end[rows].tolist(), 0],
        ):
            while opened[-1][0] <= start:
                times.append(opened.pop()[0])
                values.append(opened[-1][1])
            if row != NONE and (value := enter(opened[-1][1], row)) != opened[-1][1]:
                opened.append((min(end, opened[-1][0]), value))
                times.append(start)
                values.append(value)
                if hits is not None:
                    hits[value] += 1
        if times:
            found[thread] = Spans(np.array(times, np.int64), np.array(values, np.int64))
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
        ranges = ranges.take(
            np.isin(
                ranges.name, [name for name, location in locations.items() if location]
            )
        )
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
            result.hits[stack] += names[row] not in continued
            return stack

        result.lines = sweep(ranges, enter)
        for stack, count in result.hits.items():
            if count and (leaf := stacks.leaves[stack]):
                known = result.calls[leaf.scope]
                result.calls[leaf.scope] = (
                    (min(known, count) if known else count)
                    if leaf.scope.kind == "lines"
                    else known + count
                )
        return result

    def _by_labels(self) -> Attribution | None:
        result = self._nest(
            "lines",
            self._trace.annotations,
            lambda name: parse_line_label(self._texts[name]),
        )
        return result if result.lines else None

    def _reach(self, files: set[str]) -> int | None:
        """The user's frames if there are any, else those of libraries other than torch."""
        nearest = min(map(owner_of, files), default=RUNTIME)
        return None if nearest == RUNTIME else max(nearest, self._least_reach)

    def _by_call_stacks(self) -> Attribution | None:
        stacked = self._trace.stacked
        paths = {
            origin: [
                frame
                for text in re.split(r";|\n", self._texts[origin])
                if (frame := parse_frame(text.strip()))
            ][::-1]
            for origin in np.unique(stacked.origin).tolist()
        }
        reach = self._reach({frame[0] for path in paths.values() for frame in path})
        if reach is None:
            return None
        first_lines: dict[tuple[str, str], int] = {}
        for file, line, name in (frame for path in paths.values() for frame in path):
            first_lines[file, name] = min(first_lines.get((file, name), line), line)
        stack_of = {}
        for origin, path in paths.items():
            stack = 0
            for file, line, name in path:
                if owner_of(file) <= reach:
                    stack = self._stacks.child(
                        stack,
                        Location(Scope(file, name, first_lines[file, name]), line),
                    )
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
            name: frame
            for name in np.unique(frames.name).tolist()
            if (frame := parse_frame(self._texts[name]))
        }
        reach = self._reach({frame[0] for frame in parsed.values()})
        if reach is None:
            return None
        chosen = {
            name: frame for name, frame in parsed.items() if owner_of(frame[0]) <= reach
        }
        has_lines = bool((frames.origin != NONE).any())
        scopes = {
            name: Scope(f[0], f[2], f[1], "lines" if has_lines else "function")
            for name, f in chosen.items()
        }
        if has_lines:
            return self._by_call_sites(frames, scopes)
        return self._nest(
            "Python functions",
            frames,
            lambda n: (
                Location(scopes[n], scopes[n].first_line) if n in scopes else None
            ),
        )

    def _by_call_sites(self, frames: Frames, scopes: dict[int, Scope]) -> Attribution:
        """A call says which line of its caller it came from. Between calls, only the function is known."""
        result = Attribution("lines (CallFrom), else Python functions")
        stacks = self._stacks
        sites = {
            n: re.fullmatch(r"(.+?)[:(](\d{1,9})\)?", self._texts[n])
            for n in np.unique(frames.origin).tolist()
            if n != NONE
        }

        @functools.cache
        def inside(outer: int, name: int, origin: int) -> tuple[int, int]:
            caller = stacks.leaves[outer]
            site = sites.get(origin)
            moved = 0
            # A caller that is already on a line is further out than this call's own.
            if caller and site and caller.line == caller.scope.first_line:
                if site[1].endswith(caller.scope.file) or caller.scope.file.endswith(
                    site[1]
                ):
                    outer = stacks.child(
                        stacks.parents[outer], Location(caller.scope, int(site[2]))
                    )
                    moved = outer
            return stacks.child(
                outer, Location(scopes[name], scopes[name].first_line)
            ) if name in scopes else outer, moved

        names = frames.name.tolist()
        origins = frames.origin.tolist()

        def enter(outer: int, row: int) -> int:
            stack, moved = inside(outer, names[row], origins[row])
            if names[row] in scopes:
                result.calls[scopes[names[row]]] += 1
                result.hits[moved] += 1
            return stack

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
            text = range_name(self._texts[name]).removeprefix(
                "autograd::engine::evaluate_function: "
            )
            return (
                None
                if text == "ProfilerStep"
                else _named(text, "annotation" if name in annotations else "operator")
            )

        parts = ["annotations" if trace.is_torch else "NVTX ranges"] * bool(
            annotations
        ) + ["operators"] * bool(len(operators))
        return self._nest(" and ".join(parts) or "runtime calls", both, location_of)

    def innermost_frames(
        self, threads: Ints, times: Ints
    ) -> list[tuple[str, int, str] | None]:
        """For each moment, the innermost Python frame that is more than a wrapper: the site of a sync."""
        ranges = self._trace.stacked if len(self._trace.stacked) else self._trace.frames
        keys = ranges.origin if ranges is self._trace.stacked else ranges.name
        found = {}
        for key in np.unique(keys).tolist():
            frames = (parse_frame(text.strip()) for text in self._texts[key].split(";"))
            frame = next(
                (f for f in frames if f and not WRAPPERS.search(f"/{f[0]}")), None
            )
            if frame:
                found[key + 1] = frame
        # Only the frames around one of the moments need nesting.
        ordered = np.sort(times)
        is_needed = np.searchsorted(ordered, ranges.start) < np.searchsorted(
            ordered, ranges.end, side="right"
        )
        is_needed &= np.isin(keys + 1, list(found))
        values = (keys[is_needed] + 1).tolist()
        spans = sweep(ranges.take(is_needed), lambda _, row: values[row])
        return [
            found.get(value) for value in tl.look_up(spans, threads, times).tolist()
        ]
