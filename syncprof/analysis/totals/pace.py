"""Reduces a part of an unprofiled timeline to its critical path and its budget."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.path.retime import Unprofiled
from syncprof.analysis.path.walk import gpu_path
from syncprof.analysis.sums import ByStack, Pace
from syncprof.analysis.totals.account import imports_in, last_queued
from syncprof.analysis.totals.budget import add_budget, main_stream
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Coverage, Ranges, Table, Timeline, sums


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


def _add_cpu_time(
    into: ByStack, timeline: Timeline, since: int, until: int, without: Coverage
) -> None:
    times, stacks = timeline.lines[tl.PATH].between(since, until)
    edges = np.clip(np.append(times, until), since, until)
    lengths = np.diff(edges - without.until(edges))
    for stack, total, _ in sums(lengths[lengths > 0], stacks[lengths > 0]):
        into[stack] += total


def _add_gpu_time(pace: Pace, on_gpu: Ranges, left_out: Coverage) -> None:
    lengths = on_gpu.length - left_out.within(on_gpu.start, on_gpu.end)
    for stack, total, _ in sums(lengths, on_gpu.name):
        pace.gpu[stack] += total


def pace_of(
    unprofiled: Unprofiled, since: int, until: int, *, without_imports: bool
) -> Pace:
    """Divide the time from `since` to `until`, which are on the unprofiled clock."""
    timeline = unprofiled.timeline
    since = min(max(since, timeline.start), until)
    left_out = Coverage.of(
        timeline.pauses, imports_in(timeline, without_imports=without_imports)
    )
    pace = Pace(span=until - since - int(left_out.within(since, until)))
    on_gpu = gpu_path(
        timeline.work, unprofiled.waits, since, until, pending_at(timeline, until)
    )
    _add_gpu_time(pace, on_gpu, left_out)
    _add_cpu_time(pace.cpu, timeline, since, until, Coverage.of(left_out, on_gpu))
    waiting = Coverage.of(
        left_out,
        unprofiled.waits,
        Table.of(start=[timeline.end], end=max(until, timeline.end)),
    )
    _add_cpu_time(pace.cpu_work, timeline, since, until, waiting)
    pace.loading = int(
        Coverage.of(timeline.named(timeline.phases, "data")).within(since, until)
    )
    if timeline.mode != tl.UNRECORDED:
        add_budget(pace, timeline, since, until, left_out)
    return pace


def pace_of_queue(
    unprofiled: Unprofiled, since: int, launched_from: int, launched_until: int
) -> Pace:
    """Divide the time that the GPU needs for the work that was still queued when the
    loop ended.
    """
    timeline = unprofiled.timeline
    last = last_queued(timeline.work, launched_from, launched_until)
    since = max(since, launched_until)
    if last == NONE or timeline.work.end[last] <= since:
        return Pace()
    until = int(timeline.work.end[last])
    pace = Pace(span=until - since)
    nothing = Coverage.of(Table.of())
    _add_gpu_time(
        pace, gpu_path(timeline.work, tl.Waits.of(), since, until, last), nothing
    )
    add_budget(pace, timeline, since, until, nothing)
    pace.idle_at.clear()  # the lines of that time are not the loop's
    return pace
