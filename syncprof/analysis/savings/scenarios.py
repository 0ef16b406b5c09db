"""Chooses which changes to replay, and files what each would save under the period in which it would."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from syncprof.analysis.savings.kernel_changes import Changes, touched_by
from syncprof.analysis.savings.replay import Floats, replay
from syncprof.analysis.sums import Savings, SyncKey
from syncprof.analysis.waits.sync_kinds import UNREMOVABLE, sync_groups
from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import NONE, Timeline, sums

MAX_SYNCS = 48  # whose removal is replayed, longest wait first
HALVED_LINES = 5


def _end_of_interest(timeline: Timeline) -> int:
    """Pending work would overlap with the interpreter's exit, but nobody would call that a saving."""
    ends = [
        int(timeline.work.launched.max()),
        int(timeline.waits.returned.max(initial=timeline.start)),
    ]
    ends += [
        timeline.end if spans.values[-1] else int(spans.times[-1])
        for spans in timeline.lines.values()
    ]
    return min(max(ends), timeline.end)


def _heaviest_lines(timeline: Timeline, stacks: Stacks) -> dict[Location, Floats]:
    work, gpu_time, stacks_of = timeline.work, Counter[Location](), defaultdict(list)
    for stack, total, _ in sums(work.length, work.stack):
        if leaf := stacks.leaves[stack]:
            gpu_time[leaf] += total
            stacks_of[leaf].append(stack)
    return {
        at: np.where(np.isin(work.stack, stacks_of[at]), 0.5, 1)
        for at, _ in gpu_time.most_common(HALVED_LINES)
    }


def find_savings(
    timeline: Timeline, stacks: Stacks, cuts: list[int], changes: Changes
) -> list[Savings]:
    """One for each period between two neighbouring cuts. The last of the cuts is the timeline's end."""
    periods, waits = [Savings() for _ in cuts[1:]], timeline.waits
    if not len(timeline.work):
        return periods
    keys, group = sync_groups(timeline)
    # A sync is removed from the source, so from every stack that reaches it.
    members: dict[SyncKey, set[int]] = defaultdict(set)
    weight: Counter[SyncKey] = Counter()
    sync_keys = [
        SyncKey.of(stacks.chosen_leaf(stack), kind, site) for stack, kind, site in keys
    ]
    for index, total, _ in sums(waits.returned - waits.called, group):
        if keys[index].kind not in UNREMOVABLE:
            members[sync_keys[index]].add(index)
            weight[sync_keys[index]] += total
    chosen = [key for key, _ in weight.most_common(MAX_SYNCS)]
    removed = [set().union(*members.values()), *(members[key] for key in chosen)]
    halved, changed = _heaviest_lines(timeline, stacks), changes(timeline)
    last = _end_of_interest(timeline)
    marks = [min(cut, last) for cut in cuts[1:]]
    outcome = replay(
        timeline.work,
        waits,
        group,
        removed,
        [*halved.values(), *changed.values()],
        timeline.start,
        marks,
    )

    for savings, saved in zip(
        periods, np.diff(outcome.saved, axis=0, prepend=0).tolist()
    ):
        savings.of_all = saved[1]
        for key, value in zip(chosen, saved[2:]):
            if members[key] & outcome.waited.keys():
                savings.of_sync[key] = value
        savings.halved.update(zip(halved, saved[2 + len(chosen) :]))
        savings.of_change.update(zip(changed, saved[2 + len(chosen) + len(halved) :]))
    for savings, start, end in zip(periods, cuts, cuts[1:]):
        savings.touched.update(touched_by(timeline, changed, start, end))
    for scenario, key in enumerate(chosen, 2):
        for index, waited in outcome.waited.items():
            if waited[scenario] > waited[0]:
                next_waiter = (
                    None
                    if index == NONE or keys[index].kind == "full-queue"
                    else sync_keys[index]
                )
                periods[0].moved[key, next_waiter] += float(
                    waited[scenario] - waited[0]
                )
    return periods
