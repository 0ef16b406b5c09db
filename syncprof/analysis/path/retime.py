"""Moves a timeline to when its events would have happened without the profiler.

The CPU's work comes earlier by the overhead before it. Kernels then start as soon as
their launches and the work before them allow, and each wait lasts until its work ends.
Without overhead, nothing moves.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from syncprof.analysis.constants import GAP_NS, START_NS, WAKE_NS
from syncprof.analysis.path.overhead import Curve, overhead_on
from syncprof.analysis.path.polling import polls
from syncprof.analysis.path.threads import CpuPath, cpu_path
from syncprof.analysis.path.walk import is_for_all_streams, is_queued
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Ints,
    Ranges,
    Spans,
    Table,
    Timeline,
    Waits,
    Work,
)

T = TypeVar("T", bound=Table)
LONG_AGO = -(2**62)


class Unprofiled(NamedTuple):
    """A timeline on the clock of the unprofiled program."""

    timeline: Timeline  # its only thread is the path
    path: CpuPath
    waits: Waits  # those that are on the path
    clock: Callable[[Ints], Ints]  # from recorded times to its own
    overhead: Curve  # on the CPU, by recorded time
    # When its GPU is as far behind as the recorded one was at the end. The next
    # timeline goes on from there.
    end: int

    def time_of(self, recorded: int) -> int:
        return int(self.clock(np.array([recorded]))[0])


class _Schedule:
    """Plays launches and waits in their order, on a CPU that has no overhead."""

    def __init__(
        self, work: Work, waits: Waits, cpu_clock: Callable[[Ints], Ints]
    ) -> None:
        self._work = work
        self._waits = waits
        self._cpu_clock = cpu_clock
        self.ends = [*cpu_clock(work.end).tolist(), LONG_AGO]  # the last is for NONE
        self.shifts = [0] * len(waits)  # how much later the CPU is after each wait

    def _launches(self) -> Iterator[tuple[int, ...]]:
        """Yield each launch's earliest end, the work that it follows, and its length
        after that.
        """
        work = self._work
        rows = np.arange(len(work))
        is_first = np.diff(work.stream_keys, prepend=NONE) != 0
        previous = np.where(is_first, NONE, rows - 1)
        awaited = np.where(work.after != previous, work.after, work.awaits)
        ready = np.maximum(
            *(tl.pick(work.end, each, LONG_AGO) for each in (previous, awaited))
        )
        # What did not decide the start is taken to need no more than is usual.
        latency = work.start - work.launched
        gap = work.start - ready
        was_queued = is_queued(work)
        latency = np.where(was_queued, np.minimum(latency, START_NS), latency)
        gap = np.where(was_queued, gap, np.minimum(gap, GAP_NS))
        earliest = self._cpu_clock(work.launched) + latency + work.length
        order = np.lexsort((work.start, work.launched))
        columns = rows, earliest, previous, awaited, gap + work.length
        return zip(*(column[order].tolist() for column in columns))

    def _wait_rows(self) -> Iterator[tuple[int, ...]]:
        """Yield for each wait: the launches before it, its work, its earliest end, its
        recorded end and its wake.
        """
        work = self._work
        waits = self._waits
        launched = np.searchsorted(np.sort(work.launched), waits.returned)
        is_ours = waits.kind == tl.ON_PROFILER
        target = np.where(is_ours, NONE, waits.target)
        wake = waits.end - tl.pick(work.end, target)
        wake = np.where(waits.length > 0, wake, np.minimum(wake, WAKE_NS))
        wake[target == NONE] = 0
        is_for_device = is_for_all_streams(work, waits)
        end = self._cpu_clock(waits.end)
        earliest = np.where(
            (target != NONE) | is_ours, self._cpu_clock(waits.start), end
        )
        columns = launched, target, is_for_device & (wake >= 0), earliest, end, wake
        return zip(*(column.tolist() for column in columns))

    def _launch(
        self, launches: Iterable[tuple[int, ...]], shift: int, latest: int
    ) -> int:
        """Return when the last of all work so far ends."""
        ends = self.ends
        for row, earliest, previous, awaited, length in launches:
            # This runs for every launch, and max() would double its time.
            ready = ends[previous]
            if ends[awaited] > ready:
                ready = ends[awaited]
            end = ready + length
            if earliest + shift > end:
                end = earliest + shift
            ends[row] = end
            if end > latest:
                latest = end
        return latest

    def play(self) -> None:
        launches = self._launches()
        played = 0
        shift = 0
        latest = LONG_AGO
        for number, wait in enumerate(self._wait_rows()):
            launched, target, is_for_device, earliest, end, wake = wait
            if launched > played:
                latest = self._launch(
                    itertools.islice(launches, launched - played), shift, latest
                )
                played = launched
            done = (
                max(latest, self.ends[target]) if is_for_device else self.ends[target]
            )
            shift = max(earliest + shift, done + wake) - end
            self.shifts[number] = shift
        self._launch(launches, shift, latest)


def _in_turn(waits: Waits) -> Waits:
    """Sort waits, and cut them so that they do not overlap.

    One that did not block ends with its call.
    """
    end = np.where(waits.length > 0, waits.end, waits.returned)
    waits = replace(waits, start=np.where(waits.length > 0, waits.start, end), end=end)
    waits = waits.take(np.argsort(waits.end, kind="stable"))
    waits.start[1:] = np.maximum(waits.start[1:], waits.end[:-1])
    return waits


def _shift_curve(waits: Waits, shifts: list[int], origin: int) -> Curve:
    """Return how much later the CPU is at each time.

    That changes in the course of each wait.
    """
    after = np.array(shifts, np.int64)
    before = np.concatenate([[0], after[:-1]])[: len(after)]
    starts = np.minimum(waits.start, waits.end - 1)
    times = np.stack([starts, waits.end], axis=1).ravel()
    values = np.stack([before, after], axis=1).ravel()
    times = np.maximum.accumulate(
        np.concatenate([[min(origin, times.min(initial=origin))], times])
    )
    return Curve(times, np.concatenate([[0], values]))


def _moved(table: T, clock: Callable[[Ints], Ints]) -> T:
    start = clock(table.start)
    return replace(table, start=start, end=np.maximum(clock(table.end), start))


def _moved_waits(waits: Waits, clock: Callable[[Ints], Ints]) -> Waits:
    """A call that did not block may do so now."""
    moved = _moved(waits, clock)
    moved.called = clock(waits.called)
    moved.returned = np.maximum(clock(waits.returned), moved.end)
    now_blocks = (waits.length == 0) & (
        moved.returned - moved.called > waits.returned - waits.called + 1
    )
    moved.start = np.where(now_blocks, clock(waits.returned - 1), moved.start)
    moved.end = np.where(now_blocks, moved.returned, moved.end)
    return moved


def as_recorded(timeline: Timeline, stacks: Stacks) -> Unprofiled:
    """Return the timeline with its path, and with no overhead taken out."""
    path = cpu_path(timeline, stacks)
    waits = Waits.concatenate([timeline.waits, polls(timeline)])
    lines = {tl.PATH: Spans(path.times, path.stacks)}
    no_overhead = Curve(np.array([timeline.start]), np.zeros(1))
    with_path = replace(timeline, lines=lines, waits=waits, callbacks=Ranges.of())
    return Unprofiled(
        with_path,
        path,
        waits.take(path.holds(waits)),
        lambda times: times,
        no_overhead,
        timeline.end,
    )


def without_overhead(timeline: Timeline, stacks: Stacks) -> Unprofiled:
    recorded = as_recorded(timeline, stacks)
    if not timeline.tracing and not len(timeline.callbacks):
        return recorded
    waits = _in_turn(recorded.waits)
    overhead = overhead_on(recorded.path, timeline, waits)

    def cpu_clock(times: Ints) -> Ints:
        return times - overhead.at(times).astype(np.int64)

    schedule = _Schedule(timeline.work, waits, cpu_clock)
    schedule.play()
    shift = _shift_curve(waits, schedule.shifts, timeline.start)

    def clock(times: Ints) -> Ints:
        return cpu_clock(times) + shift.at(times).astype(np.int64)

    old = timeline.work
    ends = np.array(schedule.ends[:-1], np.int64)
    work = replace(old, start=ends - old.length, end=ends, launched=clock(old.launched))
    times = np.maximum.accumulate(clock(recorded.path.times))
    path = recorded.path._replace(times=times)
    end = max(int(clock(np.array([timeline.end]))[0]), int(times[-1]))
    moved = replace(
        recorded.timeline,
        end=end,
        lines={tl.PATH: Spans(times, path.stacks)},
        work=work,
        waits=_moved_waits(recorded.timeline.waits, clock),
        calls=_moved(timeline.calls, clock),
        phases=_moved(timeline.phases, clock),
        overheads=_moved(timeline.overheads, clock),
        pauses=_moved(timeline.pauses, clock),
    )
    backlog = np.maximum(old.end - timeline.end, 0)
    caught_up = int((ends - backlog).max(initial=end))
    return Unprofiled(
        moved, path, _moved_waits(recorded.waits, clock), clock, overhead, caught_up
    )
