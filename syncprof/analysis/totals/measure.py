"""Reduces one timeline to sums that can be added to those of others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from syncprof.analysis.kernel_names import readable
from syncprof.analysis.sums import Blame, ByStack, Figures
from syncprof.analysis.waits.attribution import causing_stacks, share_waits
from syncprof.analysis.waits.join import callers
from syncprof.analysis.waits.sync_kinds import sync_groups
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Mask,
    Ranges,
    Timeline,
    Work,
    sums,
)


def measure(
    timeline: Timeline, stacks: Stacks, untypical: Coverage | None = None
) -> Figures:
    figures = Figures()
    _add_host(figures, timeline)
    work = timeline.work.take(timeline.launched_here)
    busy = Coverage(*timeline.clipped_times(timeline.work))
    figures.busy = busy.total
    figures.lost_launches = len(timeline.lost)
    if timeline.mode != tl.UNRECORDED:
        _add_work(figures, timeline, work)
        _add_waits(figures, timeline, untypical)
        _add_idle(figures, timeline, work, busy)
    _add_ranges(figures, timeline, work, stacks)
    return figures


def line_times(
    timeline: Timeline, thread: int, without: Coverage, since: int | None = None
) -> tuple[Ints, Ints]:
    """Return the stack of each of the thread's stays on a line, and how long it lasted
    outside `without`.
    """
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


def _add_by_stack(into: ByStack, values: Ints, stacks: Ints) -> None:
    for stack, total, _ in sums(values, stacks):
        into[stack] += total


def _add_overhead(into: ByStack, timeline: Timeline, name: str) -> None:
    overheads = timeline.named(timeline.overheads, name)
    stacks = tl.look_up(timeline.lines, overheads.thread, overheads.end - 1)
    _add_by_stack(into, overheads.length, stacks)


def _add_host(figures: Figures, timeline: Timeline) -> None:
    span = timeline.end - timeline.start - Coverage.of(timeline.pauses).total
    if timeline.mode == tl.UNUSED:
        host = figures.before_cuda
    elif timeline.mode == tl.UNRECORDED:
        host = figures.unrecorded
        figures.unlogged = 0 if timeline.lines else span
    else:
        host = figures.recorded
        figures.modes[timeline.mode] = span
    host.span = span
    for thread in timeline.lines:
        stacks, lengths = line_times(timeline, thread, ours_in(timeline, thread))
        for stack, total, count in sums(lengths, stacks):
            if stack:
                host.wall[stack] += total
                host.hits[stack] += count
    _add_overhead(figures.gc, timeline, "gc")
    _add_overhead(figures.peer_wait, timeline, "peer wait")
    _add_by_stack(figures.held_up, timeline.held_up.length, timeline.held_up.name)
    _add_by_stack(figures.gpu_bound, timeline.bounds.length, timeline.bounds.name)


def _add_work(figures: Figures, timeline: Timeline, work: Work) -> None:
    for stack, name, total, count in sums(work.length, work.stack, work.name):
        figures.gpu[stack] += total
        if name != NONE:
            key = stack, readable(timeline.names[name])
            figures.launches[stack] += count
            figures.kernel_time[key] += total
            figures.kernel_count[key] += count
    is_graph_launch = timeline.names.matching("GraphLaunch")[timeline.calls.name]
    figures.graph_launches = int(is_graph_launch.sum())

    collectives = work.take(work.kind == tl.COLLECTIVE)
    exposed = collectives.length
    is_compute = timeline.work.kind != tl.COLLECTIVE
    for device, rows in tl.groups(collectives.device).items():
        compute = Coverage.of(
            timeline.work.take(is_compute & (timeline.work.device == device))
        )
        exposed[rows] -= compute.within(collectives.start[rows], collectives.end[rows])
    _add_by_stack(figures.communication, collectives.length, collectives.stack)
    _add_by_stack(figures.exposed, exposed, collectives.stack)


def _add_waits(
    figures: Figures, timeline: Timeline, untypical: Coverage | None
) -> None:
    waits = timeline.waits
    syncs, group = sync_groups(timeline)
    for index, total, count in sums(waits.length, group):
        figures.blocked[syncs[index]] += total
        figures.sync_count[syncs[index]] += count
    typical = group[~untypical.holds(waits.called)] if untypical else group
    for index, _, count in sums(0, typical):
        figures.typical_count[syncs[index]] += count

    shares = share_waits(timeline.work, waits)
    causes = causing_stacks(shares, timeline.work, waits)
    on_collective = (tl.pick(timeline.work.kind, shares.work) == tl.COLLECTIVE).astype(
        np.int64
    )
    for index, cause, is_collective, total, _ in sums(
        shares.duration, group[shares.wait], causes, on_collective
    ):
        stack, kind, site = syncs[index]
        figures.waited_on[Blame(stack, kind, site, cause, bool(is_collective))] += total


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
    """Yield range names, each with a sum of the values whose time lies in a range of
    that name.
    """
    rows_by_thread = tl.groups(threads)
    for thread, range_rows in tl.groups(ranges.thread).items():
        if thread not in rows_by_thread:
            continue
        rows = rows_by_thread[thread]
        rows = rows[np.argsort(times[rows])]
        own_times = times[rows]
        running_sum = np.concatenate([[0], np.cumsum(values[rows])])
        for name, named in tl.groups(ranges.name[range_rows]).items():
            union = Coverage.of(ranges.take(range_rows[named]))
            first = np.searchsorted(own_times, union.starts)
            last = np.searchsorted(own_times, union.ends)
            yield name, int((running_sum[last] - running_sum[first]).sum())


def _add_named(
    figures: Figures,
    timeline: Timeline,
    work: Work,
    sort: str,
    ranges: Ranges,
    has_ended: Mask,
) -> None:
    names = timeline.names
    waits = timeline.waits
    start, end = timeline.clipped_times(ranges)
    lengths = end - start - Coverage.of(timeline.pauses).within(start, end)
    for name, total, _ in sums(lengths, ranges.name):
        figures.range_wall[sort, names[name]] += total
    for name, total, _ in sums(has_ended.astype(np.int64), ranges.name):
        figures.range_count[sort, names[name]] += total
    for name, total in _within(ranges, work.thread, work.launched, work.length):
        figures.range_gpu[sort, names[name]] += total
    for name, total in _within(ranges, waits.thread, waits.called, waits.length):
        figures.range_blocked[sort, names[name]] += total


def _add_ranges(
    figures: Figures, timeline: Timeline, work: Work, stacks: Stacks
) -> None:
    # Autograd's work is filed under the thread that called backward(), so its ranges
    # must be too.
    ranges = timeline.ranges
    threads, _ = callers(
        timeline, stacks, ranges.thread, (ranges.start + ranges.end) // 2
    )
    ranges = Ranges(ranges.start, ranges.end, threads, ranges.name)
    _add_named(figures, timeline, work, "range", ranges, ranges.end <= timeline.end)
    _add_named(
        figures, timeline, work, "phase", timeline.phases, timeline.phases.goes_on != 1
    )
