"""Turns timed CUDA events into work and waits.

A marker is an event recorded where a line ends or a sync begins. The bracket before it runs from
the moment at which the stream could start on that line's work to the moment the marker was reached:

    host     |-- line A --|-- line B --|
    markers               a            b
    stream      [   A's work   ]a[  B's work  ]b      both reached late, so both are GPU time

A marker that is reached as soon as it is recorded only says that the GPU was idle by then.
"""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from syncprof.analysis.constants import (
    COMMAND_NS,
    EMPTY_BRACKET_NS,
    QUEUE_DEPTH,
    WAKE_NS,
)
from syncprof.analysis.waits import statements
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Ranges, Site, Timeline, Waits, Work

# A marker reached this long after it was recorded had work in front of it.
LATE_NS = 8000
# The least host time of a line and of a launch, to estimate how many it made.
LINE_NS = 12_000
LAUNCH_NS = 8500
# A line that allocates less often than this works in place.
LAUNCHES_AN_ALLOCATION = 1.3
OPERATOR_NS = 400_000
DEEP_QUEUE = 0.83 * QUEUE_DEPTH  # the commands in a bracket are only estimated
STALL_NS = 25_000
FEW_COMMANDS = 6
FULL_MARGIN = 20  # commands
COPY_NS = 300_000  # less than this may be the host's own part in a small copy


# There are many of these, and the garbage collector's passes over them would land on the program's lines.
class Bracket(Struct, eq=False, gc=False):
    start: int
    end: int
    lane: Lane
    launched: int
    thread: int
    stack: int
    after: Bracket | None
    commands: float = 1


@dataclass(slots=True, eq=False)
class Lane:
    """A stream."""

    device: int
    number: int
    last: Marker | None = None
    brackets: list[Bracket] = field(default_factory=list)
    # (reached, commands, start).
    queue: deque[tuple[int, float, int]] = field(default_factory=deque)
    queued: float = 0
    full_at: float = QUEUE_DEPTH

    def depth_at(self, time: int) -> float:
        """In estimated commands. Times must not go back."""
        while self.queue and self.queue[0][0] <= time:
            self.queued -= self.queue.popleft()[1]
        reached, oldest, start = self.queue[0] if self.queue else (time, 0, time)
        return self.queued - (oldest > FEW_COMMANDS) * oldest * max(
            time - start, 0
        ) / max(reached - start, 1)


class MarkedSync(NamedTuple):
    kind: int
    site: int
    awaited: list[Marker]


class Marker(Struct, eq=False, gc=False):
    lane: Lane
    since: int  # when the host began what this closes
    before: int  # the host clock around the call that recorded it
    after: int
    thread: int
    stack: int
    blamed: int  # the stack that is held up if recording it stalls
    tag: str = ""
    awaits: list[Marker] | None = None
    # With several devices, only one marker speaks for the host's time.
    is_main: bool = True
    sync: MarkedSync | None = None
    allocations: int = 0  # counted for long lines only
    reached: int = 0
    work: Bracket | None = None  # the last work in front of it


class Brackets:
    def __init__(self, statement_of: Callable[[int], str], sites: list[Site]) -> None:
        """`statement_of` takes a stack. Events say little, so the source fills some gaps."""
        self._may_copy = functools.cache(
            lambda stack: statements.may_copy_from_pageable(statement_of(stack))
        )
        self._is_inert = functools.cache(
            lambda stack: statements.launches_nothing(statement_of(stack))
        )
        self._ends_in_upload = functools.cache(
            lambda stack, site: (
                site != NONE
                and statements.ends_in_upload(
                    statement_of(stack), sites[site].expression
                )
            )
        )
        self._closers: deque[Marker] = deque(maxlen=8)  # of the latest brackets
        # Of work, and of work that either of two threads may have launched.
        self.total_ns = 0
        self.raced_ns = self.total_ns
        self._lanes: dict[Lane, None] = {}
        self._waits: list[
            tuple[int, int, int, int, int, int, Bracket | None, int, int]
        ] = []
        self._bounds: list[tuple[int, int, int, int]] = []
        self._quickest: dict[tuple[object, ...], int] = {}
        self._previous: dict[int, Marker] = {}
        self._held_up: list[tuple[int, int, int, int]] = []

    def add(self, marker: Marker) -> None:
        """In the order of recording, with `reached` on the host's clock."""
        lane = marker.lane
        self._lanes[lane] = None
        self._add_upload(marker)
        cause = lane.last
        for awaited in marker.awaits or ():
            if cause is None or awaited.reached > cause.reached:
                cause = awaited
        cleared = cause.reached if cause else 0
        ready = max(cleared, marker.since)
        marker.work = cause.work if cause else None
        marker.awaits = None
        lag = marker.reached - marker.after
        host_part = marker.before - ready
        # On an idle GPU the launch may have come anywhere in the line. Only a backlog shows that it was early.
        start = ready if lag * 10 >= host_part else marker.before
        has_work = lag > LATE_NS and marker.reached - start > EMPTY_BRACKET_NS
        if has_work:
            marker.work = Bracket(
                start,
                marker.reached,
                lane,
                marker.before - 1,
                marker.thread,
                marker.stack,
                marker.work,
            )
            self.total_ns += marker.reached - start
            lane.brackets.append(marker.work)
        self._settle_race(marker, has_work)
        if has_work:
            self._closers.append(marker)
        if marker.is_main and host_part > 0 and (not has_work or start > ready):
            self._bounds.append((ready, marker.before, marker.thread, marker.stack))
        if marker.is_main:
            self._find_stalls(marker, has_work)
            self._find_pageable_copy(marker, cause)
            self._previous[marker.thread] = marker
        if marker.sync:
            self._add_sync(marker, *marker.sync)
            self._previous[marker.thread] = marker
        lane.last = marker

    def _add_upload(self, marker: Marker) -> None:
        """torch announces an upload before it begins. If nothing follows it on its line, the rest is the copy."""
        previous = self._previous.get(marker.thread)
        if not (
            previous
            and previous.sync
            and previous.sync[0] == tl.ON_STREAM
            and previous is marker.lane.last
        ):
            return
        start = max(previous.reached, previous.after)
        end = marker.before - LINE_NS
        site = previous.sync[1]
        if (
            end - start < COPY_NS
            or marker.stack != previous.stack
            or not self._ends_in_upload(previous.stack, site)
        ):
            return
        copy = Bracket(
            start,
            end,
            marker.lane,
            previous.after,
            marker.thread,
            previous.stack,
            previous.work,
        )
        marker.lane.brackets.append(copy)
        previous.work = copy
        previous.reached = end
        for row in range(len(self._waits) - 1, -1, -1):
            if self._waits[row][0] == previous.after:
                del self._waits[row]
                break
        self._wait(previous, previous.after, end, tl.ON_STREAM, copy, site=site)

    def _settle_race(self, marker: Marker, has_work: bool) -> None:
        """Another thread's marker went into the stream while this line ran, and may have closed this line's work."""
        for rival in reversed(self._closers):
            if rival.before <= marker.since:
                return
            if (
                rival.lane is not marker.lane
                or not rival.work
                or rival.work.thread == marker.thread
            ):
                continue
            if self._is_inert(marker.stack):
                return
            length = marker.before - marker.since
            theirs = rival.before - rival.since
            if not self._is_inert(rival.stack) and length < 4 * theirs:
                self.raced_ns += rival.work.end - rival.work.start
            # Failing better evidence, the shorter line is the likelier to have launched.
            if self._is_inert(rival.stack) or (not has_work and length < theirs):
                rival.work.thread = marker.thread
                rival.work.stack = marker.stack

    def _wait(
        self,
        marker: Marker,
        start: int,
        end: int,
        kind: int,
        target: Bracket | None,
        **changes: int,
    ) -> None:
        stack = changes.get("stack", marker.stack)
        site = changes.get("site", NONE)
        self._waits.append(
            (
                start,
                max(end, start),
                start,
                max(end, start + 2),
                marker.thread,
                kind,
                target,
                stack,
                site,
            )
        )

    def _add_sync(
        self, marker: Marker, kind: int, site: int, awaited: list[Marker]
    ) -> None:
        last = max(awaited, key=lambda other: other.reached, default=None)
        has_waited = last is not None and last.reached - marker.after > LATE_NS
        end = last.reached + WAKE_NS if last and has_waited else marker.after
        self._wait(
            marker, marker.after, end, kind, last.work if last else None, site=site
        )
        if kind == tl.ON_PROFILER:
            self._held_up.append((marker.after, end, marker.thread, marker.stack))
        marker.sync = MarkedSync(kind, site, [])

    def _find_stalls(self, marker: Marker, has_work: bool) -> None:
        """A line that launches is slower than it can be, while the queue is deep enough to be full."""
        lane = marker.lane
        previous = self._previous.get(marker.thread)
        # A call that returns late finds the queue drained, so its depth counts as the line began.
        began = lane.depth_at(marker.since)
        ended = lane.depth_at(marker.before)
        key = (
            (previous.stack, previous.tag, marker.stack, marker.tag) if previous else ()
        )
        length = marker.before - marker.since
        is_known = key in self._quickest  # a first run may be slow for loading modules
        quickest = min(self._quickest.get(key, length), length)
        self._quickest[key] = quickest
        commands = 1 + has_work * max(
            1, is_known * (quickest > 3 * LINE_NS) * (quickest - LINE_NS) / LAUNCH_NS
        )
        if marker.allocations * OPERATOR_NS > quickest:
            # A model spends far longer on a launch than a bare loop.
            commands = min(commands, 1 + marker.allocations * LAUNCHES_AN_ALLOCATION)
        if has_work and marker.work:
            commands = min(
                commands, 1 + (marker.work.end - marker.work.start) / COMMAND_NS
            )
            marker.work.commands = commands
        lane.queue.append(
            (
                marker.reached,
                commands,
                marker.work.start if has_work and marker.work else marker.reached,
            )
        )
        lane.queued += commands
        if previous and previous.sync:
            return
        is_one_launch = commands <= FEW_COMMANDS
        if has_work and length - quickest > STALL_NS + 0.3 * quickest:
            start = marker.since + int(1.1 * quickest)
            depth = (began if is_one_launch else ended) + commands
            self._add_stall(
                marker, start, marker.before, marker.stack, depth, is_one_launch
            )
        if marker.after - marker.before > STALL_NS:
            if self._add_stall(
                marker,
                marker.before,
                marker.after,
                marker.blamed,
                ended + commands,
                True,
            ):
                self._held_up.append(
                    (marker.before, marker.after, marker.thread, marker.blamed)
                )

    def _add_stall(
        self,
        marker: Marker,
        start: int,
        end: int,
        stack: int,
        depth: float,
        is_one_launch: bool,
    ) -> bool:
        """A stall ends when a command retires. While one long kernel runs, a slow line is only noise."""
        lane = marker.lane
        brackets = marker.lane.brackets
        if depth < DEEP_QUEUE:
            return False
        first, running = (
            bisect_left(brackets, time, key=lambda bracket: bracket.end)
            for time in (start, end)
        )
        if running == len(brackets) or (
            first == running and brackets[running].commands <= FEW_COMMANDS
        ):
            return False
        # Nor does a stall begin while short kernels retire faster than the host can launch.
        if (
            brackets[first].end - brackets[first].start < STALL_NS
            and end - start < 20 * STALL_NS
        ):
            return False
        if is_one_launch and brackets[first].commands <= FEW_COMMANDS:
            # One launch needs one retirement. A call that returns on cue shows how deep a full queue is. One that
            # returns late may only have lost its core, so it is believed at that depth alone.
            running = max(
                range(first, min(first + FEW_COMMANDS, running)),
                key=lambda row: brackets[row].end - brackets[row].start,
            )
            awaited = brackets[running]
            if awaited.end - awaited.start < STALL_NS:
                return False
            if end - awaited.end < 4 * STALL_NS < awaited.end - start:
                lane.full_at = depth
            elif depth < lane.full_at - FULL_MARGIN:
                return False
        self._wait(marker, start, end, tl.ON_QUEUE, brackets[running], stack=stack)
        return True

    def _find_pageable_copy(self, marker: Marker, cause: Marker | None) -> None:
        """torch announces no such wait. The sign is a copying line that lasts until the GPU has drained."""
        previous = self._previous.get(marker.thread)
        if (
            cause is None
            or (previous and previous.sync)
            or marker.reached - marker.after > 10 * LATE_NS
        ):
            return
        waited = cause.reached - marker.since
        if (
            waited > 4 * STALL_NS
            and 0 <= marker.before - cause.reached < 4 * waited
            and self._may_copy(marker.stack)
        ):
            self._wait(marker, marker.since, marker.before, tl.ON_PAGEABLE, cause.work)

    def fill(self, timeline: Timeline) -> None:
        lanes = sorted(self._lanes, key=lambda lane: (lane.device, lane.number))
        brackets = [bracket for lane in lanes for bracket in lane.brackets]
        rows: dict[Bracket | None, int] = {
            bracket: row for row, bracket in enumerate(brackets)
        }
        timeline.work = Work.from_rows(
            [
                (b.start, b.end, b.lane.device, b.lane.number, tl.KERNEL, NONE, NONE, b.launched, b.thread, b.stack,
                 rows.get(b.after, NONE), NONE)
                for b in brackets
            ]
        )  # fmt: skip
        timeline.waits = Waits.from_rows(
            [(*w[:6], rows.get(w[6], NONE), *w[7:]) for w in self._waits]
        )
        timeline.bounds = Ranges.from_rows(self._bounds)
        timeline.held_up = Ranges.from_rows(self._held_up)

    def __len__(self) -> int:
        return len(self._bounds) + sum(len(lane.brackets) for lane in self._lanes)

    def forget_before(self, time: int) -> None:
        self._waits = [wait for wait in self._waits if wait[2] >= time]
        self._bounds, self._held_up = (
            [row for row in rows if row[0] >= time]
            for rows in (self._bounds, self._held_up)
        )
        for lane in self._lanes:
            done = bisect_left(lane.brackets, time, key=lambda bracket: bracket.end)
            for bracket in lane.brackets[:done]:
                bracket.after = None  # or the chain would keep the whole run alive
            del lane.brackets[:done]
