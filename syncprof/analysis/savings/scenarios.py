"""Chooses which changes to replay, and files what each would save under the period in
which it would.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.path.retime import Unprofiled
from syncprof.analysis.savings.kernel_changes import factors_of_changes, touched_by
from syncprof.analysis.savings.line_removal import LineShares, cpu_time_of, shares_of
from syncprof.analysis.savings.replay import Floats, Outcome, Speedup, replay
from syncprof.analysis.sums import Savings, SyncKey
from syncprof.analysis.waits.sync_kinds import UNREMOVABLE, sync_groups
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import NONE, Ints, Timeline, sums

MAX_SYNCS = 48  # whose removal is replayed, longest wait first
HALVED_LINES = 5


def _end_of_interest(timeline: Timeline) -> int:
    """Return the time up to which savings count.

    Pending work would overlap with the interpreter's exit, but nobody would call that a
    saving.
    """
    ends = [
        int(timeline.work.launched.max()),
        int(timeline.waits.returned.max(initial=timeline.start)),
    ]
    ends += [
        timeline.end if spans.values[-1] else int(spans.times[-1])
        for spans in timeline.lines.values()
    ]
    return min(max(ends), timeline.end)


def _halving_factors(timeline: Timeline, stacks: Stacks) -> dict[Location, Floats]:
    """Return the lines with the most GPU time, each with the factors that halve its
    work.
    """
    work = timeline.work
    gpu_time: Counter[Location] = Counter()
    stacks_of = defaultdict(list)
    for stack, total, _ in sums(work.length, work.stack):
        line = stacks.leaves[stack]
        if line:
            gpu_time[line] += total
            stacks_of[line].append(stack)
    return {
        line: np.where(np.isin(work.stack, stacks_of[line]), 0.5, 1)
        for line, _ in gpu_time.most_common(HALVED_LINES)
    }


def _removable(
    timeline: Timeline, keys: list[SyncKey], group: Ints
) -> dict[SyncKey, set[int]]:
    """Return the syncs with their groups of waits, the longest first.

    A sync is removed from the source, so from every stack that reaches it.
    """
    waits = timeline.waits
    groups: dict[SyncKey, set[int]] = defaultdict(set)
    time: Counter[SyncKey] = Counter()
    for index, total, _ in sums(waits.returned - waits.called, group):
        if keys[index].kind not in UNREMOVABLE:
            groups[keys[index]].add(index)
            time[keys[index]] += total
    return {key: groups[key] for key, _ in time.most_common()}


def _moved_waits(
    outcome: Outcome, scenario: int, keys: list[SyncKey]
) -> Iterator[tuple[SyncKey | None, float]]:
    """Yield the syncs that wait longer in a scenario, and by how much.

    None is the launch queue.
    """
    for index, waited in outcome.waited.items():
        if waited[scenario] > waited[0] and (
            index == NONE or keys[index].kind != "polling"
        ):
            is_queue = index == NONE or keys[index].kind == "full-queue"
            yield None if is_queue else keys[index], float(waited[scenario] - waited[0])


def _add_ceilings(
    savings: Savings, lines: Iterable[Location], saved: Iterable[float], span: int
) -> None:
    for line, time in zip(lines, saved):
        savings.without[line] = time
        savings.replayed[line] = span


def _savings_on_cpu(
    unprofiled: Unprofiled, cuts: list[int], lines: dict[Location, LineShares]
) -> list[Savings]:
    periods = [Savings() for _ in cuts[1:]]
    if unprofiled.timeline.mode == tl.UNRECORDED:
        return periods
    curves = cpu_time_of(unprofiled, lines.values())
    saved = [np.diff(curve.at(np.array(cuts))).tolist() for curve in curves]
    for savings, times, span in zip(periods, zip(*saved), np.diff(cuts).tolist()):
        _add_ceilings(savings, lines, times, span)
    return periods


def _without_lines(
    unprofiled: Unprofiled, lines: Collection[LineShares]
) -> list[Speedup]:
    stacks = unprofiled.timeline.work.stack
    curves = cpu_time_of(unprofiled, lines)
    return [
        Speedup(1 - shares_of(stacks, line.gpu), curve)
        for line, curve in zip(lines, curves)
    ]


def find_savings(
    unprofiled: Unprofiled,
    stacks: Stacks,
    cuts: list[int],
    device: Device,
    lines: dict[Location, LineShares],
) -> list[Savings]:
    """Return the savings between each two neighbouring cuts.

    The last cut is the timeline's end.
    """
    timeline = unprofiled.timeline
    if not len(timeline.work):
        return _savings_on_cpu(unprofiled, cuts, lines)
    periods = [Savings() for _ in cuts[1:]]
    syncs, group = sync_groups(timeline)
    keys = [
        SyncKey.of(stacks.chosen_leaf(stack), kind, site) for stack, kind, site in syncs
    ]
    removable = _removable(timeline, keys, group)
    removed = list(removable)[:MAX_SYNCS]
    halved = _halving_factors(timeline, stacks)
    changed = factors_of_changes(timeline, device)

    # The scenarios: as recorded, without any sync, without each one, and then the
    # factors.
    removals = [set().union(*removable.values()), *(removable[key] for key in removed)]
    first_removed = 2
    first_halved = first_removed + len(removed)
    first_changed = first_halved + len(halved)
    first_without = first_changed + len(changed)
    end = _end_of_interest(timeline)
    marks = [min(cut, end) for cut in cuts[1:]]
    speedups = [Speedup(factors) for factors in (*halved.values(), *changed.values())]
    speedups += _without_lines(unprofiled, lines.values())
    outcome = replay(timeline, group, removals, speedups, marks)

    saved_by_period = np.diff(outcome.saved, axis=0, prepend=0).tolist()
    for savings, saved, (start, end) in zip(
        periods, saved_by_period, itertools.pairwise(cuts)
    ):
        savings.of_all = saved[1]
        for key, time in zip(removed, saved[first_removed:]):
            if removable[key] & outcome.waited.keys():
                savings.of_sync[key] = time
        savings.halved.update(zip(halved, saved[first_halved:]))
        savings.of_change.update(zip(changed, saved[first_changed:]))
        _add_ceilings(savings, lines, saved[first_without:], end - start)
        savings.touched.update(touched_by(timeline, changed, start, end))
    for scenario, key in enumerate(removed, first_removed):
        for next_waiter, time in _moved_waits(outcome, scenario, keys):
            periods[0].moved[key, next_waiter] += time
    return periods
