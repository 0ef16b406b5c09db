"""Finds which thread and line hold the program back on the CPU at each moment.

That is the thread that does the training, except while it waits for another thread.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from syncprof.analysis.path.gil import gil_waits
from syncprof.analysis.waits.join import callers
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Mask,
    Spans,
    Timeline,
    Waits,
)

IDLE_GAP_NS = 200_000  # a thread that leaves profiled code for less goes on working


class CpuPath(NamedTuple):
    """Each value holds from its time until the next.

    The first time is the timeline's start.
    """

    times: Ints
    stacks: Ints
    threads: Ints  # whose waits for the GPU count
    # Which thread runs the line: the same, autograd's, or one that holds the GIL.
    runners: Ints
    # False where another thread's work only runs ahead of a wait for it.
    is_blocking: Mask

    def rows_at(self, times: Ints) -> Ints:
        return np.maximum(np.searchsorted(self.times, times, side="right") - 1, 0)

    def holds(self, waits: Waits) -> Mask:
        return self.threads[self.rows_at(waits.start)] == waits.thread


class _ThreadWait(NamedTuple):
    end: int
    start: int
    thread: int
    releaser: int
    released_at: int


def _by_count(threads: Ints) -> list[int]:
    distinct, counts = np.unique(threads[threads != NONE], return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")].tolist()


def _time_in_lines(spans: Spans, end: int) -> int:
    return int(np.diff(spans.times, append=end)[spans.values != 0].sum())


def _leaders(timeline: Timeline, autograd: set[int]) -> list[int]:
    """Rank the threads that can hold the program back by themselves."""
    phases = timeline.phases
    working = _by_count(timeline.named(phases, "optimizer").thread)
    working += _by_count(timeline.work.thread[timeline.work.kind != tl.UNSEEN])
    working += _by_count(timeline.named(phases, "forward").thread)
    ranked = [thread for thread in working if thread not in autograd] or working
    others = []
    if not ranked:
        lines = timeline.lines
        others = sorted(
            lines, key=lambda thread: -_time_in_lines(lines[thread], timeline.end)
        )
    return list(dict.fromkeys([*ranked, timeline.main_thread, *others]))


def _assign(
    column: Ints, times: Ints, thread: int, spans: Spans, start: int, end: int
) -> None:
    """Give the thread the moments from `start` to `end` at which it runs profiled code."""
    if not spans.values[-1]:
        end = min(end, spans.times[-1])
    first, last = np.searchsorted(times, (max(start, spans.times[0]), end))
    column[first:last][spans.at(times[first:last]) != 0] = thread


class _Handovers:
    """Follows waits on joins, queues and futures back to the threads that ended them."""

    def __init__(self, timeline: Timeline, leader_at: Spans) -> None:
        table = timeline.thread_waits
        columns = (
            table.end,
            table.start,
            table.thread,
            table.releaser,
            table.released_at,
        )
        self._waits = sorted(map(_ThreadWait, *(column.tolist() for column in columns)))
        self._waits_of: dict[int, list[_ThreadWait]] = defaultdict(list)
        for wait in self._waits:
            self._waits_of[wait.thread].append(wait)
        self._timeline = timeline
        self._leader_at = leader_at
        self._busy: dict[int, Coverage] = {}
        self.stretches: list[tuple[int, int, int]] = []  # start, end and thread

    def _leads(self, thread: int, time: int) -> bool:
        row = int(np.searchsorted(self._leader_at.times, time, side="right")) - 1
        return self._leader_at.values[max(row, 0)] == thread

    def _busy_since(self, thread: int, time: int) -> int:
        """Return since when the thread had been running profiled code without a break."""
        if thread not in self._busy:
            times, stacks = self._timeline.lines[thread]
            ends = np.append(times[1:], self._timeline.end) + IDLE_GAP_NS
            self._busy[thread] = Coverage(times[stacks != 0], ends[stacks != 0])
        busy = self._busy[thread]
        row = np.searchsorted(busy.starts, time, side="right") - 1
        return int(busy.starts[row]) if row >= 0 and busy.ends[row] > time else time

    def _follow(self, wait: _ThreadWait, until: int) -> int:
        """Walk back through other threads, and return when the leader has the path
        again.
        """
        waiting_since = wait.start
        while wait.releaser in self._timeline.lines:
            thread = wait.releaser
            until = min(until, wait.released_at)
            since = self._busy_since(thread, waiting_since)
            own_waits = self._waits_of[thread]
            earlier = bisect_right(own_waits, until - 1, key=lambda each: each.end)
            if not earlier or own_waits[earlier - 1].end <= since:
                self.stretches.append((since, until, thread))
                return since
            wait = own_waits[earlier - 1]
            self.stretches.append((wait.end, until, thread))
            until = wait.end
            waiting_since = min(waiting_since, wait.start)
            if self._leads(wait.releaser, wait.released_at):
                return wait.released_at
        return min(until, waiting_since)

    def walk(self) -> Coverage:
        """Fill in `stretches`, and return the time in which the leader waits."""
        own = [wait for wait in self._waits if self._leads(wait.thread, wait.end - 1)]
        until = self._timeline.end
        for wait in reversed(own):
            if wait.start < until:
                until = self._follow(wait, until)
        return Coverage.of(tl.Table.from_rows([(wait.start, wait.end) for wait in own]))


def _times_with(timeline: Timeline, times: Iterable[Ints]) -> Ints:
    joined = tl.distinct_times(np.concatenate([[timeline.start], *times]))
    return joined[(joined >= timeline.start) & (joined <= timeline.end)]


def _leading_threads(timeline: Timeline, times: Ints, leaders: list[int]) -> Ints:
    known = [thread for thread in leaders if thread != NONE]
    threads = np.full(len(times), known[0] if known else NONE, np.int64)
    for thread in reversed(known):
        if thread in timeline.lines:
            _assign(
                threads,
                times,
                thread,
                timeline.lines[thread],
                timeline.start,
                timeline.end + 1,
            )
    return threads


def _with_autograd(
    timeline: Timeline, stacks: Stacks, path: CpuPath, autograd: set[int]
) -> None:
    """Let the lines that autograd's threads run stand in for the backward() that waits
    for them.
    """
    for thread in autograd & timeline.lines.keys():
        rows = np.flatnonzero(timeline.lines[thread].at(path.times) != 0)
        served, grafted = callers(
            timeline, stacks, np.full(len(rows), thread), path.times[rows]
        )
        is_awaited = served == path.threads[rows]
        path.stacks[rows[is_awaited]] = grafted[is_awaited]
        path.runners[rows[is_awaited]] = thread


def cpu_path(timeline: Timeline, stacks: Stacks) -> CpuPath:
    lines = timeline.lines
    autograd = set(timeline.named(timeline.phases, "autograd").thread.tolist())
    leaders = _leaders(timeline, autograd)
    thread_waits = timeline.thread_waits
    held_by_gil = gil_waits(
        timeline, stacks, leaders[0], lines.keys() - {*leaders, *autograd}
    )
    edges = (
        thread_waits.start,
        thread_waits.end,
        thread_waits.released_at,
        held_by_gil.start,
    )
    times = _times_with(timeline, [*(spans.times for spans in lines.values()), *edges])

    leading = _leading_threads(timeline, times, leaders)
    threads = leading.copy()
    handovers = _Handovers(timeline, Spans(times, leading))
    leader_waits = handovers.walk()
    for start, end, thread in handovers.stretches:
        _assign(threads, times, thread, lines[thread], start, end)

    runners = threads.copy()
    for start, end, holder in zip(
        held_by_gil.start, held_by_gil.end, held_by_gil.thread
    ):
        _assign(runners, times, holder, lines[holder], start, end)
    runners = np.where(threads == leading, runners, threads)
    is_blocking = (threads == leading) | leader_waits.holds(times)
    path = CpuPath(
        times, tl.look_up(lines, runners, times), threads, runners, is_blocking
    )
    _with_autograd(timeline, stacks, path, autograd)
    return path
