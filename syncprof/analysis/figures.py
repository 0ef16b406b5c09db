"""Reduces one timeline to sums that can be added to those of others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from syncprof import timeline as tl
from syncprof.analysis.attribution import share_waits
from syncprof.analysis.join import callers, rows_by_correlation
from syncprof.analysis.kernel_names import readable
from syncprof.analysis.replay import replay
from syncprof.analysis.sync_kinds import UNREMOVABLE, kind_of
from syncprof.analysis.totals import Figures, StepFigures, SyncKey
from syncprof.stacks import Location, Stacks
from syncprof.timeline import NONE, Coverage, Ints, Ranges, Site, Timeline, Waits, Work

MAX_SCENARIOS = 48  # syncs whose removal is replayed, longest wait first
HALVED_LINES = 5
MAX_COLLECTIVES = 4096
NO_SITE = Site("", 0)


def sums(values: Any, *keys: Ints) -> Iterator[tuple[Any, ...]]:
    """(key, ..., sum, count) for each distinct combination of keys."""
    if not len(keys[0]):
        return iter(())
    order = np.lexsort(keys)
    columns = np.stack(keys)[:, order]
    firsts = np.flatnonzero(np.concatenate([[True], (columns[:, 1:] != columns[:, :-1]).any(axis=0)]))
    totals = np.add.reduceat(np.broadcast_to(values, len(order))[order], firsts)
    return zip(*columns[:, firsts].tolist(), totals.tolist(), np.diff(firsts, append=len(order)).tolist())


def measure(timeline: Timeline, stacks: Stacks) -> Figures:
    figures = Figures(timeline.end - timeline.start)
    everything = timeline.work
    work = everything.take((everything.launched >= timeline.start) & (everything.kind != tl.UNSEEN))
    until = max(timeline.end, timeline.drained_at)
    starts, ends = (np.clip(times, timeline.start, until) for times in (everything.start, everything.end))
    is_compute = everything.kind != tl.COLLECTIVE
    busy, computing = Coverage(starts, ends), Coverage(starts[is_compute], ends[is_compute])
    figures.tables["busy"][None] = busy.total
    figures.lost_launches, figures.launches = timeline.lost_launches, len(work) + timeline.lost_launches

    _add_work(figures, timeline, work)
    keys, group = _sync_groups(timeline)
    _add_waits(figures, timeline, keys, group)
    _add_backlog(figures, timeline, keys, group)
    _add_idle(figures, timeline, work, busy)
    _add_ranges(figures, timeline, work)
    _add_operators(figures, timeline, work, stacks)
    _add_steps(figures, timeline, work, busy, computing)
    if len(everything):
        _add_savings(figures, timeline, stacks, keys, group)
    return figures


def _add_work(figures: Figures, timeline: Timeline, work: Work) -> None:
    tables = figures.tables
    for stack, name, total, count in sums(work.end - work.start, work.stack, work.name):
        tables["gpu"][stack,] += total
        if name != NONE:
            tables["kernel_time"][stack, readable(timeline.names[name])] += total
            tables["kernel_count"][stack, readable(timeline.names[name])] += count
    for stack, bound in timeline.bounds.items():
        tables["gpu_bound"][stack,] += bound
    collectives = work.take(work.kind == tl.COLLECTIVE)
    length = collectives.end - collectives.start
    exposed = length.copy()
    for device, rows in tl.groups(collectives.device).items():
        compute = timeline.work.take((timeline.work.device == device) & (timeline.work.kind != tl.COLLECTIVE))
        exposed[rows] -= Coverage(compute.start, compute.end).within(collectives.start[rows], collectives.end[rows])
    for table, values in (("communication", length), ("exposed", exposed)):
        for stack, total, _ in sums(values, collectives.stack):
            tables[table][stack,] += total
    figures.collectives = length[np.argsort(collectives.launched, kind="stable")][:MAX_COLLECTIVES].tolist()


def _sync_groups(timeline: Timeline) -> tuple[list[tuple[int, str, Site]], Ints]:
    """The distinct (stack, kind, site) of the waits, and each wait's index among them."""
    waits = timeline.waits
    combinations, group = np.unique(np.stack([waits.stack, waits.kind, waits.site]), axis=1, return_inverse=True)
    keys = []
    for stack, observed, index in combinations.T.tolist():
        site = timeline.sites[index] if index != NONE else NO_SITE
        keys.append((stack, kind_of(observed, site), site))
    return keys, group.reshape(-1).astype(np.int64)


def _add_waits(figures: Figures, timeline: Timeline, keys: list[tuple[int, str, Site]], group: Ints) -> None:
    tables, waits, work = figures.tables, timeline.waits, timeline.work
    for index, total, count in sums(waits.end - waits.start, group):
        tables["blocked"][keys[index]] += total
        tables["sync_count"][keys[index]] += count
    edges = timeline.step_edges
    if len(edges):
        step = timeline.first_step + np.searchsorted(edges, waits.called, side="right") - 1
        for index, _, count in sums(0, group[step >= 1]):
            tables["stepped_count"][keys[index]] += count
        for index, _, count in sums(0, group[(step >= 1) & (waits.called >= edges[-1])]):
            figures.open_step_syncs[keys[index]] += count
    shares = share_waits(work, waits)
    # A moment with no work behind it stays on the waiting line.
    cause = np.where(shares.work != NONE, np.append(work.stack, 0)[shares.work], waits.stack[shares.wait])
    is_collective = (np.append(work.kind, NONE)[shares.work] == tl.COLLECTIVE).astype(np.int64)
    for index, stack, collective, total, _ in sums(shares.duration, group[shares.wait], cause, is_collective):
        tables["waited_on"][(*keys[index], stack, bool(collective))] += total


def _add_backlog(figures: Figures, timeline: Timeline, keys: list[tuple[int, str, Site]], group: Ints) -> None:
    """The work that each sync would also have waited for, had the host come sooner."""
    waits = timeline.waits
    since = np.full(len(waits), timeline.start)
    for rows in tl.groups(waits.thread).values():
        since[rows[1:]] = waits.end[rows[:-1]]
    sooner = replace(waits, start=np.minimum((since + waits.start) // 2, waits.start), end=waits.start)
    shares = share_waits(timeline.work, sooner)
    wait, work, duration = (column[shares.work != NONE] for column in shares)
    is_collective = (timeline.work.kind[work] == tl.COLLECTIVE).astype(np.int64)
    for index, stack, collective, total, _ in sums(duration, group[wait], timeline.work.stack[work], is_collective):
        figures.backlog[(*keys[index], stack, bool(collective))] += total


def _add_idle(figures: Figures, timeline: Timeline, work: Work, busy: Coverage) -> None:
    # Idle time before the first launch, or in the first step, is set-up and starves nothing.
    windows = {"idle": (timeline.start, timeline.end)}
    if len(work):
        windows["starving"] = int(work.launched.min()), int(min(work.end.max(), timeline.end))
    edges = timeline.step_edges[max(1 - timeline.first_step, 0) :]
    if len(edges) > 1:
        windows["starving_stepped"] = max(int(edges[0]), timeline.start), min(int(edges[-1]), timeline.end)
    launching = set(np.unique(work.thread).tolist())
    for thread, spans in timeline.lines.items():
        for table, (start, end) in windows.items():
            if table != "idle" and thread not in launching:
                continue  # a logging thread that sleeps holds nothing up
            times = np.clip(np.append(spans.times, end), start, max(start, end))
            for stack, total, _ in sums(np.diff(times) - np.diff(busy.until(times)), spans.values):
                figures.tables[table][stack,] += total


def _within(ranges: Ranges, threads: Ints, times: Ints, values: Ints) -> Iterator[tuple[int, int]]:
    """For each range name, the sum of the values whose time lies in a range of that name."""
    own_rows = tl.groups(threads)
    for thread, rows in tl.groups(ranges.thread).items():
        if thread in own_rows:
            own = own_rows[thread][np.argsort(times[own_rows[thread]])]
            own_times, running = times[own], np.concatenate([[0], np.cumsum(values[own])])
            for name, named in tl.groups(ranges.name[rows]).items():
                union = Coverage(ranges.start[rows[named]], ranges.end[rows[named]])
                first, last = np.searchsorted(own_times, union.starts), np.searchsorted(own_times, union.ends)
                yield name, int((running[last] - running[first]).sum())


def _add_ranges(figures: Figures, timeline: Timeline, work: Work) -> None:
    waits = timeline.waits
    for table, ranges in (("range", timeline.ranges), ("phase", timeline.phases)):
        for name, total in _within(ranges, work.thread, work.launched, work.end - work.start):
            figures.tables[f"{table}_gpu"][timeline.names[name]] += total
        for name, total in _within(ranges, waits.thread, waits.called, waits.end - waits.start):
            figures.tables[f"{table}_blocked"][timeline.names[name]] += total


def _add_operators(figures: Figures, timeline: Timeline, work: Work, stacks: Stacks) -> None:
    operators, tables = timeline.operators, figures.tables
    if not len(operators):
        return
    top = operators.take(tl.outermost(operators))
    _, stack_of = callers(timeline, stacks, top.thread, top.start)
    launcher = np.append(timeline.calls.thread, NONE)[rows_by_correlation(timeline.calls, work.correlation)]
    row = tl.enclosing(top, launcher, work.launched)
    gpu = np.bincount(row[row != NONE], (work.end - work.start)[row != NONE], len(top))
    for table, values in (("operator_time", top.end - top.start), ("operator_gpu", gpu), ("operator_count", 1)):
        for stack, name, total, _ in sums(values, stack_of, top.name):
            tables[table][stack, timeline.names[name].removeprefix("autograd::engine::evaluate_function: ")] += total

    # Operators that make no node repeat the next one's number, so the last with a number made it.
    forward = operators.take((operators.is_backward == 0) & (operators.sequence != NONE))
    forward = forward.take(tl.enclosing(top.take(top.is_backward == 1), forward.thread, forward.start) == NONE)
    forward = forward.take(np.lexsort((forward.start, forward.sequence)))
    nodes = np.flatnonzero((top.is_backward == 1) & (top.sequence != NONE))
    if len(forward) and len(nodes):
        maker = np.searchsorted(forward.sequence, top.sequence[nodes], side="right") - 1
        found = (maker >= 0) & (forward.sequence[maker] == top.sequence[nodes])
        stack_of = tl.look_up(timeline.lines, forward.thread[maker[found]], forward.start[maker[found]])
        for stack, total, _ in sums(gpu[nodes[found]], stack_of):
            tables["backward"][stack,] += total


def _add_steps(figures: Figures, timeline: Timeline, work: Work, busy: Coverage, computing: Coverage) -> None:
    waits, phases = timeline.waits, timeline.phases
    data = phases.take(phases.name == timeline.names.ids.get("data", NONE))
    loading = Coverage(data.start, data.end)
    either = Coverage(np.concatenate([loading.starts, busy.starts]), np.concatenate([loading.ends, busy.ends]))
    stalls: Waits = waits.take(waits.kind == tl.ON_QUEUE)

    def between(edges: Ints) -> list[StepFigures]:
        def started(times: Ints, values: Ints) -> Any:
            slot = np.searchsorted(edges, times, side="right")
            return np.bincount(slot, values, len(edges) + 1)[1:-1]

        busy_ns, computing_ns = np.diff(busy.until(edges)), np.diff(computing.until(edges))
        columns = [
            np.diff(edges),
            started(waits.called, waits.end - waits.start),
            started(work.launched, work.end - work.start),
            computing_ns,
            busy_ns - computing_ns,
            np.diff(either.until(edges)) - busy_ns,
            started(stalls.called, stalls.end - stalls.start),
        ]
        return [StepFigures(*row) for row in np.stack(columns, axis=1).tolist()]

    if len(work):
        first, last = int(work.launched.min()), int(min(work.end.max(), max(timeline.end, timeline.drained_at)))
        edges = np.array([timeline.start, first, last, max(timeline.end, last)])
        figures.lead_in, figures.active, figures.lead_out = between(edges)
    else:
        figures.lead_in = between(np.array([timeline.start, timeline.end]))[0]
    if len(timeline.step_edges):
        edges = np.clip(np.append(timeline.step_edges, timeline.end), timeline.start, timeline.end)
        figures.steps = dict(enumerate(between(edges), timeline.first_step))


def _end_of_interest(timeline: Timeline) -> int:
    """Pending work would overlap with the interpreter's exit, but nobody would call that a saving."""
    ends = [int(timeline.work.launched.max()), int(timeline.waits.returned.max(initial=timeline.start))]
    ends += [timeline.end if spans.values[-1] else int(spans.times[-1]) for spans in timeline.lines.values()]
    return min(max(ends), timeline.end)


def _add_savings(
    figures: Figures, timeline: Timeline, stacks: Stacks, keys: list[tuple[int, str, Site]], group: Ints
) -> None:
    work, waits, tables = timeline.work, timeline.waits, figures.tables
    # A sync is removed from the source, so from every stack that reaches it.
    members: dict[SyncKey, set[int]] = defaultdict(set)
    weight: Counter[SyncKey] = Counter()
    sync_keys = [SyncKey.of(stacks.leaves[stack], kind, site) for stack, kind, site in keys]
    for index, total, _ in sums(waits.returned - waits.called, group):
        if keys[index][1] not in UNREMOVABLE:
            members[sync_keys[index]].add(index)
            weight[sync_keys[index]] += total
    chosen = [key for key, _ in weight.most_common(MAX_SCENARIOS)]
    removed = [set().union(*members.values()), *(members[key] for key in chosen)]

    gpu_time: Counter[Location] = Counter()
    stacks_of: dict[Location, list[int]] = defaultdict(list)
    for stack, total, _ in sums(work.end - work.start, work.stack):
        if leaf := stacks.leaves[stack]:
            gpu_time[leaf] += total
            stacks_of[leaf].append(stack)
    heaviest = [location for location, _ in gpu_time.most_common(HALVED_LINES)]
    halved = [np.isin(work.stack, stacks_of[location]) for location in heaviest]

    outcome = replay(work, waits, group, removed, halved, (timeline.start, _end_of_interest(timeline)))
    saved = outcome.saved / outcome.share
    tables["saving_all"][None] += float(saved[1])
    for scenario, location in enumerate(heaviest, 2 + len(chosen)):
        tables["halved_saving"][location] += float(saved[scenario])
    for scenario, key in enumerate(chosen, 2):
        if members[key] & outcome.waited.keys():
            tables["saving"][key] += float(saved[scenario])
        for index, waited in outcome.waited.items():
            if waited[scenario] > waited[0]:
                heir = None if index == NONE or keys[index][1] == "full-queue" else sync_keys[index]
                tables["moved"][key, heir] += float(waited[scenario] - waited[0]) / outcome.share
