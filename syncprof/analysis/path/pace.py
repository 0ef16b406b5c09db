"""Reduces a part of an unprofiled timeline to its critical path and its budget."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from syncprof.analysis.path.budget import add_budget, main_stream
from syncprof.analysis.path.retime import Unprofiled
from syncprof.analysis.path.walk import gpu_path
from syncprof.analysis.sums import ByStack, Pace
from syncprof.model import timeline as tl
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Ranges,
    Table,
    Timeline,
    Work,
    sums,
)


def pending_at(timeline: Timeline, time: int) -> int:
    """Return the row of the work that the program is behind with at that time, or NONE.

    Work that has been running on a side stream since an earlier timeline is taken to
    hold nothing up.
    """
    work = timeline.work
    counts = work.launched >= timeline.start
    counts[main_stream(work)] = True
    rows = np.flatnonzero(counts & (work.launched < time) & (work.end >= time))
    rows = rows[work.kind[rows] != tl.UNSEEN]
    return int(rows[np.argmax(work.end[rows])]) if len(rows) else NONE


def imports_in(timeline: Timeline, *, without_imports: bool) -> Table:
    """Return the imports and cold calls that a loop without steps leaves out."""
    names = ("import", "cold") if without_imports else ()
    return Table.concatenate(
        [timeline.named(timeline.overheads, name) for name in names]
    )


def last_queued(work: Work, launched_from: int, launched_until: int) -> int:
    """Return the row that ends last, of the work that was launched in that time, or
    NONE.
    """
    is_own = (work.launched >= launched_from) & (work.launched < launched_until)
    own = np.flatnonzero(is_own & (work.kind != tl.UNSEEN))
    return int(own[np.argmax(work.end[own])]) if len(own) else NONE


class CriticalPath:
    """The path from `since` to `until`, which are on the unprofiled clock."""

    def __init__(
        self, unprofiled: Unprofiled, since: int, until: int, *, without_imports: bool
    ) -> None:
        timeline = unprofiled.timeline
        self._timeline = timeline
        self._waits = unprofiled.waits
        self.since = min(max(since, timeline.start), until)
        self.until = until
        imports = imports_in(timeline, without_imports=without_imports)
        self._left_out = Coverage.of(timeline.pauses, imports)
        pending = pending_at(timeline, until)
        self._on_gpu = gpu_path(timeline.work, self._waits, self.since, until, pending)

    def _cpu_time(self, since: int, until: int, without: Coverage) -> ByStack:
        times, stacks = self._timeline.lines[tl.PATH].between(since, until)
        edges = np.clip(np.append(times, until), since, until)
        return _by_stack(np.diff(edges - without.until(edges)), stacks)

    def costs(self, since: int, until: int, without: Coverage) -> ByStack:
        """Return each stack's time on a part of the path."""
        until = min(until, self.until)
        left_out = Coverage.of(self._left_out, without)
        on_gpu = self._on_gpu.take(
            (self._on_gpu.end > since) & (self._on_gpu.start < until)
        )
        on_gpu.start = np.maximum(on_gpu.start, since)
        on_gpu.end = np.minimum(on_gpu.end, until)
        costs = self._cpu_time(since, until, Coverage.of(left_out, on_gpu))
        for stack, time in _gpu_time(on_gpu, left_out).items():
            costs[stack] += time
        return costs

    def pace(self, without: Table) -> Pace:
        """Divide its time, but for those stretches."""
        timeline = self._timeline
        since = self.since
        until = self.until
        left_out = Coverage.of(self._left_out, without)
        after_the_cpu = Table.of(start=[timeline.end], end=max(until, timeline.end))
        waiting = Coverage.of(left_out, self._waits, after_the_cpu)
        loading = Coverage.of(timeline.named(timeline.phases, "data"))
        pace = Pace(
            span=until - since - int(left_out.within(since, until)),
            cpu=self._cpu_time(since, until, Coverage.of(left_out, self._on_gpu)),
            gpu=_gpu_time(self._on_gpu, left_out),
            cpu_work=self._cpu_time(since, until, waiting),
            loading=int(loading.within(since, until)),
        )
        if timeline.mode != tl.UNRECORDED:
            add_budget(pace, timeline, since, until, left_out)
        return pace


class QueuedPath:
    """The path through the work that was still queued when the loop ended."""

    def __init__(
        self,
        unprofiled: Unprofiled,
        since: int,
        launched_from: int,
        launched_until: int,
    ) -> None:
        self._timeline = unprofiled.timeline
        work = self._timeline.work
        last = last_queued(work, launched_from, launched_until)
        self.since = max(since, launched_until)
        self.until = self.since
        self._on_gpu = Ranges.of()
        if last != NONE and work.end[last] > self.since:
            self.until = int(work.end[last])
            self._on_gpu = gpu_path(work, tl.Waits.of(), self.since, self.until, last)

    def pace(self, without: Table) -> Pace:
        if self.since == self.until:
            return Pace()
        left_out = Coverage.of(without)
        span = self.until - self.since - int(left_out.within(self.since, self.until))
        pace = Pace(span=span, gpu=_gpu_time(self._on_gpu, left_out))
        add_budget(pace, self._timeline, self.since, self.until, left_out)
        pace.idle_at.clear()  # the lines of that time are not the loop's
        return pace


def _by_stack(lengths: Ints, stacks: Ints) -> ByStack:
    totals = sums(lengths[lengths > 0], stacks[lengths > 0])
    return defaultdict(float, {stack: total for stack, total, _ in totals})


def _gpu_time(on_gpu: Ranges, left_out: Coverage) -> ByStack:
    lengths = on_gpu.length - left_out.within(on_gpu.start, on_gpu.end)
    return _by_stack(lengths, on_gpu.name)
