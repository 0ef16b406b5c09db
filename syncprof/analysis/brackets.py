"""Turns timed CUDA events into work and waits.

A marker is an event recorded where a line ends or a sync begins. The bracket before it runs from
the moment at which the stream could start on that line's work to the moment the marker was reached:

    host     |-- line A --|-- line B --|
    markers               a            b
    stream      [   A's work   ]a[  B's work  ]b      both reached late, so both are GPU time

A marker that is reached as soon as it is recorded only says that the GPU was idle by then.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from syncprof import timeline as tl
from syncprof.timeline import NONE, Timeline, Waits, Work

LATE_NS = 8000  # a marker reached this long after it was recorded had work in front of it
EMPTY_NS = 2600  # between two queued events with nothing in between
WAKE_NS = 12_000
LINE_NS, LAUNCH_NS = 12_000, 8500  # the least host time of a line and of a launch, to estimate how many it made
DEEP_QUEUE = 850  # estimated commands; NVIDIA blocks at about 1,022
STALL_NS = 25_000
FEW_COMMANDS = 6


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
    stream: Any = None
    awaits: list[Marker] = field(default_factory=list)  # told to wait for these since its last marker
    last: Marker | None = None
    brackets: list[Bracket] = field(default_factory=list)
    queue: deque[tuple[int, float, int]] = field(default_factory=deque)  # (reached, commands, start)
    queued: float = 0


class Marker(Struct, eq=False, gc=False):
    event: Any
    lane: Lane
    since: int  # when the host began what this closes
    before: int  # the host clock around the call that recorded it
    after: int
    thread: int
    node: int
    blamed: int  # the node that is held up if recording it stalls
    tag: str = ""
    stack: int = NONE  # the node's, unless one of autograd's threads recorded it
    awaits: list[Marker] | None = None
    is_main: bool = True  # with several devices, only one marker speaks for the host's time
    sync: tuple[int, int, list[Marker]] | None = None  # kind, site, and what the call waits for
    reached: int = 0
    work: Bracket | None = None  # the last work in front of it


class Brackets:
    def __init__(self, stack_of: Any, may_copy: Any) -> None:
        self._stack_of, self._may_copy = stack_of, may_copy
        self._lanes: dict[Lane, None] = {}
        self._waits: list[tuple[int, int, int, int, int, int, Bracket | None, int, int]] = []
        self._bounds: dict[int, int] = defaultdict(int)
        self._quickest: dict[tuple[object, ...], int] = {}
        self._previous: dict[int, Marker] = {}
        self._keep_from = 0
        self.stalled_nodes: dict[int, int] = defaultdict(int)  # stalls of our own calls, still to be charged

    def add(self, marker: Marker) -> None:
        """In the order of recording, with `reached` on the host's clock."""
        lane = marker.lane
        self._lanes[lane] = None
        if marker.stack == NONE:
            marker.stack = self._stack_of(marker.node)
        cause = lane.last
        for awaited in marker.awaits or ():
            if cause is None or awaited.reached > cause.reached:
                cause = awaited
        cleared = cause.reached if cause else 0
        ready = max(cleared, marker.since)
        marker.work, marker.awaits = cause.work if cause else None, None
        lag, host_part = marker.reached - marker.after, marker.before - ready
        # On an idle GPU the launch may have come anywhere in the line. Only a backlog shows that it was early.
        start = ready if lag * 10 >= host_part else marker.before
        has_work = lag > LATE_NS and marker.reached - start > EMPTY_NS
        if has_work:
            marker.work = Bracket(
                start, marker.reached, lane, marker.before - 1, marker.thread, marker.stack, marker.work
            )
            lane.brackets.append(marker.work)
        else:
            self._settle_race(marker, lane.last)
        if marker.is_main and host_part > 0 and (not has_work or start > ready):
            self._bounds[marker.stack] += host_part
        if marker.is_main:
            self._find_stalls(marker, has_work)
            self._find_pageable_copy(marker, cause)
            self._previous[marker.thread] = marker
        if marker.sync:
            self._add_sync(marker, *marker.sync)
            self._previous[marker.thread] = marker
        lane.last, self._keep_from = marker, marker.before

    @staticmethod
    def _settle_race(marker: Marker, rival: Marker | None) -> None:
        """Two threads share the stream, and both lines were running. The shorter is the likelier to have launched."""
        if rival and rival.thread != marker.thread and rival.work and rival.work.end == rival.reached:
            if marker.since < rival.before and marker.before - marker.since < rival.before - rival.since:
                rival.work.thread, rival.work.stack = marker.thread, marker.stack

    def _wait(self, marker: Marker, start: int, end: int, kind: int, target: Bracket | None, **changes: int) -> None:
        stack, site = changes.get("stack", marker.stack), changes.get("site", NONE)
        self._waits.append(
            (start, max(end, start), start, max(end, start + 2), marker.thread, kind, target, stack, site)
        )

    def _add_sync(self, marker: Marker, kind: int, site: int, awaited: list[Marker]) -> None:
        last = max(awaited, key=lambda other: other.reached, default=None)
        has_waited = last is not None and last.reached - marker.after > LATE_NS
        end = last.reached + WAKE_NS if last and has_waited else marker.after
        self._wait(marker, marker.after, end, kind, last.work if last else None, site=site)
        marker.sync = kind, site, []

    def _find_stalls(self, marker: Marker, has_work: bool) -> None:
        """A line that launches is slower than it can be, while the queue is deep enough to be full."""
        lane, previous = marker.lane, self._previous.get(marker.thread)
        while lane.queue and lane.queue[0][0] <= marker.before:
            lane.queued -= lane.queue.popleft()[1]
        key = (previous.stack, previous.tag, marker.stack, marker.tag) if previous else ()
        length = marker.before - marker.since
        is_known = key in self._quickest  # a first run may be slow for loading modules
        quickest = self._quickest[key] = min(self._quickest.get(key, length), length)
        commands = 1 + has_work * max(1, is_known * (quickest - LINE_NS) / LAUNCH_NS)
        if has_work and marker.work:
            marker.work.commands = commands
        lane.queue.append((marker.reached, commands, marker.work.start if has_work and marker.work else marker.reached))
        lane.queued += commands
        reached, oldest, start = lane.queue[0]
        retired = oldest * max(marker.before - start, 0) / max(reached - start, 1)
        if lane.queued - retired >= DEEP_QUEUE and not (previous and previous.sync):
            if has_work and length - quickest > STALL_NS + 0.3 * quickest:
                self._add_stall(marker, marker.since + int(1.1 * quickest), marker.before, marker.stack)
            if marker.after - marker.before > STALL_NS:
                if self._add_stall(marker, marker.before, marker.after, self._stack_of(marker.blamed)):
                    self.stalled_nodes[marker.blamed] += marker.after - marker.before

    def _add_stall(self, marker: Marker, start: int, end: int, stack: int) -> bool:
        """A stall ends when a command retires. While one long kernel runs, a slow line is only noise."""
        brackets = marker.lane.brackets
        running = bisect_left(brackets, end, key=lambda bracket: bracket.end)
        if running == len(brackets):
            return False
        has_retired = running > 0 and brackets[running - 1].end > max(start, end - 4 * STALL_NS)
        if not has_retired and brackets[running].commands <= FEW_COMMANDS:
            return False
        # Nor does a stall begin while short kernels retire faster than the host can launch.
        first = brackets[bisect_left(brackets, start, key=lambda bracket: bracket.end)]
        if first.end - first.start < STALL_NS and end - start < 20 * STALL_NS:
            return False
        self._wait(marker, start, end, tl.ON_QUEUE, brackets[running], stack=stack)
        return True

    def _find_pageable_copy(self, marker: Marker, cause: Marker | None) -> None:
        """torch announces no such wait. The sign is a copying line that lasts until the GPU has drained."""
        previous = self._previous.get(marker.thread)
        if cause is None or (previous and previous.sync) or marker.reached - marker.after > 10 * LATE_NS:
            return
        waited = cause.reached - marker.since
        if waited > 4 * STALL_NS and 0 <= marker.before - cause.reached < 4 * waited and self._may_copy(marker.node):
            self._wait(marker, marker.since, marker.before, tl.ON_PAGEABLE, cause.work)

    def fill(self, timeline: Timeline) -> None:
        """Hand over what is new, with the earlier work that was still running."""
        lanes = sorted(self._lanes, key=lambda lane: (lane.device, lane.number))
        brackets = [bracket for lane in lanes for bracket in lane.brackets]
        rows: dict[Bracket | None, int] = {bracket: row for row, bracket in enumerate(brackets)}
        timeline.work = Work.from_rows(
            [
                (b.start, b.end, b.lane.device, b.lane.number, tl.KERNEL, NONE, NONE, b.launched, b.thread, b.stack,
                 rows.get(b.after, NONE))
                for b in brackets
            ]
        )  # fmt: skip
        timeline.waits = Waits.from_rows([(*w[:6], rows.get(w[6], NONE), *w[7:]) for w in self._waits])
        timeline.bounds = dict(self._bounds)
        self._waits, self._bounds = [], defaultdict(int)
        for lane in lanes:
            done = bisect_left(lane.brackets, self._keep_from, key=lambda bracket: bracket.end)
            for bracket in lane.brackets[:done]:
                bracket.after = None  # or the chain would keep the whole run alive
            del lane.brackets[:done]
