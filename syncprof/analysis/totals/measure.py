"""Reduces one timeline to sums that can be added to those of others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from syncprof.analysis.kernel_names import readable
from syncprof.analysis.sums import Blame, Figures
from syncprof.analysis.waits.attribution import share_waits
from syncprof.analysis.waits.join import callers
from syncprof.analysis.waits.sync_kinds import sync_groups
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Ranges,
    Timeline,
    Work,
    sums,
)


def measure(
    timeline: Timeline, stacks: Stacks, slow_steps: Coverage | None = None
) -> Figures:
    figures = Figures()
    _add_host(figures, timeline)
    work = timeline.work.take(timeline.launched_here)
    busy = Coverage(
        *(
            np.clip(times, timeline.start, timeline.end)
            for times in (timeline.work.start, timeline.work.end)
        )
    )
    figures.busy, figures.lost_launches = busy.total, len(timeline.lost)
    if timeline.mode != tl.UNRECORDED:
        _add_work(figures, timeline, work)
        _add_waits(figures, timeline, slow_steps)
        _add_idle(figures, timeline, work, busy)
    _add_ranges(figures, timeline, work, stacks)
    return figures


def line_times(
    timeline: Timeline, thread: int, without: Coverage, since: int | None = None
) -> tuple[Ints, Ints]:
    """The stack of each of the thread's stays on a line, and how long it lasted outside `without`."""
    spans = timeline.lines[thread]
    times = np.clip(
        np.append(spans.times, timeline.end),
        timeline.start if since is None else since,
        timeline.end,
    )
    return spans.values, np.diff(times) - np.diff(without.until(times))


def ours_in(timeline: Timeline, thread: int) -> Coverage:
    return Coverage.of(
        timeline.pauses, timeline.callbacks.take(timeline.callbacks.thread == thread)
    )


def _add_host(figures: Figures, timeline: Timeline) -> None:
    host = {tl.UNUSED: figures.before_cuda, tl.UNRECORDED: figures.unrecorded}.get(
        timeline.mode, figures.recorded
    )
    host.span = timeline.end - timeline.start - Coverage.of(timeline.pauses).total
    if host is figures.recorded:
        figures.modes[timeline.mode] = host.span
    elif host is figures.unrecorded and not timeline.lines:
        figures.unlogged = host.span
    for thread in timeline.lines:
        stack_of, lengths = line_times(timeline, thread, ours_in(timeline, thread))
        for stack, total, count in sums(lengths, stack_of):
            if stack:
                host.wall[stack] += total
                host.hits[stack] += count
    for name, by_stack in (("gc", figures.gc), ("peer wait", figures.peer_wait)):
        overheads = timeline.named(timeline.overheads, name)
        for stack, total, _ in sums(
            overheads.length,
            tl.look_up(timeline.lines, overheads.thread, overheads.end - 1),
        ):
            by_stack[stack] += total
    for ranges, by_stack in (
        (timeline.held_up, figures.held_up),
        (timeline.bounds, figures.gpu_bound),
    ):
        for stack, total, _ in sums(ranges.length, ranges.name):
            by_stack[stack] += total


def _add_work(figures: Figures, timeline: Timeline, work: Work) -> None:
    for stack, name, total, count in sums(work.length, work.stack, work.name):
        figures.gpu[stack] += total
        if name != NONE:
            figures.launches[stack] += count
            figures.kernel_time[stack, readable(timeline.names[name])] += total
            figures.kernel_count[stack, readable(timeline.names[name])] += count
    is_graph = np.array(["GraphLaunch" in text for text in [*timeline.names.texts, ""]])
    figures.graph_launches = int(is_graph[timeline.calls.name].sum())
    collectives = work.take(work.kind == tl.COLLECTIVE)
    length = collectives.length
    exposed = length.copy()
    for device, rows in tl.groups(collectives.device).items():
        compute = timeline.work.take(
            (timeline.work.device == device) & (timeline.work.kind != tl.COLLECTIVE)
        )
        exposed[rows] -= Coverage.of(compute).within(
            collectives.start[rows], collectives.end[rows]
        )
    for by_stack, values in (
        (figures.communication, length),
        (figures.exposed, exposed),
    ):
        for stack, total, _ in sums(values, collectives.stack):
            by_stack[stack] += total


def _add_waits(
    figures: Figures, timeline: Timeline, slow_steps: Coverage | None
) -> None:
    waits, work = timeline.waits, timeline.work
    keys, group = sync_groups(timeline)
    for index, total, count in sums(waits.length, group):
        figures.blocked[keys[index]] += total
        figures.sync_count[keys[index]] += count
    typical = (
        group
        if slow_steps is None
        else group[slow_steps.within(waits.called, waits.called + 1) == 0]
    )
    for index, _, count in sums(0, typical):
        figures.typical_count[keys[index]] += count
    shares = share_waits(work, waits)
    # A moment with no work behind it stays on the waiting line.
    cause = np.where(
        shares.work != NONE,
        tl.pick(work.stack, shares.work, default=0),
        waits.stack[shares.wait],
    )
    is_collective = (tl.pick(work.kind, shares.work) == tl.COLLECTIVE).astype(np.int64)
    for index, stack, collective, total, _ in sums(
        shares.duration, group[shares.wait], cause, is_collective
    ):
        figures.waited_on[Blame._make((*keys[index], stack, bool(collective)))] += total


def _add_idle(figures: Figures, timeline: Timeline, work: Work, busy: Coverage) -> None:
    launching = set(np.unique(work.thread).tolist())
    for thread in timeline.lines:
        stack_of, idle = line_times(
            timeline, thread, Coverage.of(busy, ours_in(timeline, thread))
        )
        for stack, total, _ in sums(idle, stack_of):
            figures.idle[stack] += total
            if thread in launching:  # a logging thread that sleeps holds nothing up
                figures.starving[stack] += total


def _within(
    ranges: Ranges, threads: Ints, times: Ints, values: Ints
) -> Iterator[tuple[int, int]]:
    """For each range name, the sum of the values whose time lies in a range of that name."""
    own_rows = tl.groups(threads)
    for thread, rows in tl.groups(ranges.thread).items():
        if thread in own_rows:
            own = own_rows[thread][np.argsort(times[own_rows[thread]])]
            own_times, running = (
                times[own],
                np.concatenate([[0], np.cumsum(values[own])]),
            )
            for name, named in tl.groups(ranges.name[rows]).items():
                union = Coverage(ranges.start[rows[named]], ranges.end[rows[named]])
                first, last = (
                    np.searchsorted(own_times, union.starts),
                    np.searchsorted(own_times, union.ends),
                )
                yield name, int((running[last] - running[first]).sum())


def _add_ranges(
    figures: Figures, timeline: Timeline, work: Work, stacks: Stacks
) -> None:
    waits, paused = timeline.waits, Coverage.of(timeline.pauses)
    # Autograd's work is filed under the thread that called backward(), so its ranges must be too.
    ranges = Ranges.concatenate([timeline.ranges])
    ranges.thread = callers(
        timeline, stacks, ranges.thread, (ranges.start + ranges.end) // 2
    )[0]
    has_ended = ranges.end <= timeline.end, timeline.phases.goes_on != 1
    for sort, table, counts in zip(
        ("range", "phase"), (ranges, timeline.phases), has_ended
    ):
        start, end = (
            np.clip(times, timeline.start, timeline.end)
            for times in (table.start, table.end)
        )
        for into, values in (
            (figures.range_wall, end - start - paused.within(start, end)),
            (figures.range_count, counts * 1),
        ):
            for name, total, _ in sums(values, table.name):
                into[sort, timeline.names[name]] += total
        for name, total in _within(table, work.thread, work.launched, work.length):
            figures.range_gpu[sort, timeline.names[name]] += total
        for name, total in _within(table, waits.thread, waits.called, waits.length):
            figures.range_blocked[sort, timeline.names[name]] += total
