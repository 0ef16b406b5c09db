"""Lists a profile's syncs: one entry for each place in the source, whichever stacks
reach it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from syncprof.analysis.activities.division import Kind
from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.observations import ObservedSync
from syncprof.analysis.roofline.operators import with_backward_on_forward_lines
from syncprof.analysis.sums import Blame, ByStack, Figures, SyncAt, SyncKey
from syncprof.model.source import allows_sync
from syncprof.profile import Place, Share, Sync

MAX_CAUSES = 20
MIN_MOVED_SHARE = 0.25  # of a wait, for its next place to be named
MIN_INFERRED_STALL_SHARE = 0.001  # of the run; less cannot be told from noise


def key_of(inputs: BuildInputs, at: SyncAt | Blame) -> SyncKey:
    return SyncKey.of(inputs.rollup.chosen_leaf(at.stack), at.kind, at.site)


def place_of(key: SyncKey) -> tuple[str, int]:
    if key.location:
        return key.location.scope.file, key.location.line
    return key.file, key.line


def _place_of_next_waiter(key: SyncKey | None) -> tuple[str, int]:
    """Return where the next wait is. An empty file is the launch queue."""
    if key is None:
        return "", 0
    if key.kind == "profiler":
        return "<the profiler's closing sync>", 0
    file, line = place_of(key)
    return (file, line) if file else ("<a sync outside profiled code>", 0)


def _total(table: Mapping[SyncAt, float], stacks: list[SyncAt]) -> float:
    return sum(table.get(at, 0) for at in stacks)


class _SyncList:
    def __init__(self, inputs: BuildInputs, step_count: int) -> None:
        self._inputs = inputs
        self._step_count = step_count
        self._causes = self._causes_in(inputs.whole)
        self._loop_causes = self._causes_in(inputs.loop)
        self._next_waiters: dict[SyncKey, dict[SyncKey | None, float]] = defaultdict(
            dict
        )
        for (key, next_waiter), time in inputs.whole.savings.moved.items():
            self._next_waiters[key][next_waiter] = time

    def _causes_in(self, figures: Figures) -> dict[SyncKey, ByStack]:
        causes: dict[SyncKey, ByStack] = defaultdict(lambda: defaultdict(float))
        for blame, time in figures.waited_on.items():
            causes[key_of(self._inputs, blame)][blame.cause] += time
        return causes

    def _shares(self, causes: ByStack) -> list[Share]:
        by_line = Counter(self._inputs.rollup.spread(causes).own).most_common(
            MAX_CAUSES
        )
        return [
            Share(at.scope.file, at.line, seconds)
            for at, seconds in by_line
            if at and seconds > 0
        ]

    def _is_allowed(self, at: SyncAt) -> bool:
        """Tell whether a comment allows the sync.

        A caller's comment excuses the syncs under it.
        """
        if at.site.is_allowed:
            return True
        context = self._inputs.context
        lines = self._inputs.rollup.path(at.stack)
        return any(
            allows_sync(context.statement(scope.file, line)) for scope, line in lines
        )

    def _count_in(self, stacks: list[SyncAt], *kinds: Kind) -> float:
        activities = self._inputs.activities
        return sum(
            _total(activities[kind].sync_count, stacks)
            for kind in kinds
            if kind in activities
        )

    def _rounds_of(self, kind: Kind) -> float:
        sums = self._inputs.activities.get(kind)
        return sum(sums.by_length.count.values()) if sums else 0

    def _rate(self, stacks: list[SyncAt], count: int) -> float:
        """Return how often a typical step syncs there, without evaluations and
        checkpoints.
        """
        loop = self._inputs.totals.loop
        in_loop = _total(self._inputs.loop.sync_count, stacks)
        requests = self._rounds_of(Kind.REQUEST)
        if requests:
            return in_loop / requests
        is_in_rollouts = (
            self._count_in(stacks, Kind.ROLLOUT) >= self._rounds_of(Kind.ROLLOUT) > 0
        )
        if is_in_rollouts or not loop.typical_steps:
            return count / self._step_count
        typical_count = _total(self._inputs.loop.typical_count, stacks)
        # Slow steps gather where a recording is cut, so a scaled count of the others is
        # too low.
        if self._inputs.whole.unrecorded.span and typical_count > 0.9 * count:
            return count / self._step_count
        # It is not rare if it comes in bursts that add up to one a step.
        apart = self._count_in(stacks, Kind.EVALUATION, Kind.CHECKPOINT)
        if not typical_count and not apart and in_loop >= loop.steps:
            return in_loop / loop.steps
        return typical_count / loop.typical_steps

    def _per_step(self, stacks: list[SyncAt], count: int) -> float | None:
        if self._step_count < 2:
            return None
        digits = 2 if self._inputs.whole.unrecorded.span else 3
        return float(f"{self._rate(stacks, count):.{digits}g}")

    def _with_savings(self, sync: Sync, key: SyncKey) -> Sync:
        inputs = self._inputs
        if key not in inputs.whole.savings.of_sync or inputs.gpu_mode == "sync":
            return sync
        loop_saving = inputs.loop.savings.of_sync.get(key, 0) if sync.loop_count else 0
        moves_to = None
        moved = self._next_waiters[key]
        if moved:
            next_waiter = max(moved, key=moved.__getitem__)
            moved_s = moved[next_waiter] / 1e9
            if moved_s > MIN_MOVED_SHARE * sync.blocked_s:
                moves_to = Share(*_place_of_next_waiter(next_waiter), moved_s)
        return replace(
            sync,
            saving_s=max(inputs.whole.savings.of_sync[key], 0) / 1e9,
            loop_saving_s=max(loop_saving, 0) / 1e9,
            moves_to=moves_to,
        )

    def describe(self, key: SyncKey, stacks: list[SyncAt]) -> ObservedSync:
        inputs = self._inputs
        sample = inputs.sample
        site = max(stacks, key=inputs.whole.blocked.__getitem__).site
        file, line = place_of(key)
        count = max(round(_total(inputs.whole.sync_count, stacks)), 1)
        loop_causes = with_backward_on_forward_lines(
            self._loop_causes[key],
            sample.backward_gpu,
            sample.gpu,
            inputs.totals.stacks,
        )
        sync = Sync(
            file=file,
            line=line,
            kind=key.kind,
            count=count,
            blocked_s=_total(inputs.whole.blocked, stacks) / 1e9,
            site=Place(key.file, key.line, site.expression),
            waited_on=self._shares(self._causes[key]),
            per_step=self._per_step(stacks, count),
            allowed=all(map(self._is_allowed, stacks)),
            loop_count=round(_total(inputs.loop.sync_count, stacks)),
            loop_blocked_s=_total(inputs.loop.blocked, stacks) / 1e9,
            loop_waited_on=self._shares(loop_causes),
        )
        is_outside = not key.location and not inputs.context.lists_outside_syncs
        return ObservedSync(self._with_savings(sync, key), site, is_outside)


def _is_noise(sync: Sync, inputs: BuildInputs) -> bool:
    is_inferred_stall = sync.kind == "full-queue" and inputs.gpu_mode != "kernels"
    return (
        is_inferred_stall and sync.blocked_s < MIN_INFERRED_STALL_SHARE * inputs.wall_s
    )


def list_syncs(inputs: BuildInputs, step_count: int) -> list[ObservedSync]:
    """Return them without their fixes, the longest wait first."""
    if not inputs.has_gpu:
        return []
    sync_list = _SyncList(inputs, step_count)
    stacks_by_key: dict[SyncKey, list[SyncAt]] = defaultdict(list)
    for at in inputs.whole.sync_count:
        if at.kind != "profiler":
            stacks_by_key[key_of(inputs, at)].append(at)
    syncs = [sync_list.describe(key, stacks) for key, stacks in stacks_by_key.items()]
    syncs = [each for each in syncs if not _is_noise(each.sync, inputs)]
    return sorted(syncs, key=lambda each: -each.sync.blocked_s)


def is_removable_in_loop(sync: Sync) -> bool:
    return sync.loop_saving_s is not None and bool(sync.loop_count)


def within_budget(
    observed: ObservedSync, budget: Mapping[str, float] | None
) -> ObservedSync:
    """Cap the savings.

    No sync saves more than the time in which the GPU does not compute.
    """
    sync = observed.sync
    if not budget or not is_removable_in_loop(sync):
        return observed
    max_saving_s = sum(seconds for key, seconds in budget.items() if key != "compute")
    return observed._replace(
        sync=replace(sync, loop_saving_s=min(sync.loop_saving_s or 0, max_saving_s))
    )
