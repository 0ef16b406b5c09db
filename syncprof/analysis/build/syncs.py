"""Lists a profile's syncs: one entry for each place in the source, whichever stacks reach it."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from syncprof.analysis.roofline.operators import to_forward_lines
from syncprof.analysis.rollup import Context, Rollup
from syncprof.analysis.sums import ByStack, Figures, SyncAt, SyncKey
from syncprof.model.source import allows_sync
from syncprof.model.timeline import Site
from syncprof.profile import Place, Profile, Share, Sync
from syncprof.analysis.waits.sync_kinds import library_check_at

MAX_CAUSES = 20


def _where(key: SyncKey) -> tuple[str, int]:
    return (
        (key.location.scope.file, key.location.line)
        if key.location
        else (key.file, key.line)
    )


def _place_of_next_waiter(key: SyncKey | None) -> tuple[str, int]:
    """An empty file is the launch queue."""
    if key is None:
        return "", 0
    if key.kind == "profiler":
        return "<the profiler's closing sync>", 0
    return _where(key) if _where(key)[0] else ("<a sync outside profiled code>", 0)


def _causes(figures: Figures, rollup: Rollup) -> dict[SyncKey, ByStack]:
    causes: dict[SyncKey, ByStack] = defaultdict(lambda: defaultdict(float))
    for blame, value in figures.waited_on.items():
        causes[SyncKey.of(rollup.chosen_leaf(blame.stack), blame.kind, blame.site)][
            blame.cause
        ] += value
    return causes


def _shares(causes: ByStack, rollup: Rollup) -> list[Share]:
    by_line = Counter(rollup.spread(causes).own).most_common(MAX_CAUSES)
    return [
        Share(at.scope.file, at.line, seconds)
        for at, seconds in by_line
        if at and seconds > 0
    ]


def add_syncs(
    profile: Profile,
    figures: Figures,
    loop: Figures,
    typical_steps: float,
    context: Context,
    rollup: Rollup,
) -> dict[int, Site]:
    """Returns each sync's site, by its id()."""
    sites = {}
    members: dict[SyncKey, list[SyncAt]] = defaultdict(list)
    for at in figures.sync_count:
        if at.kind != "profiler":
            members[SyncKey.of(rollup.chosen_leaf(at.stack), at.kind, at.site)].append(
                at
            )
    waited_on, loop_waited_on = (_causes(period, rollup) for period in (figures, loop))
    next_waiters: dict[SyncKey, Counter[Any]] = defaultdict(Counter)
    for (key, next_waiter), value in figures.savings.moved.items():
        next_waiters[key][next_waiter] += value  # type: ignore[assignment]

    for key, stacks in members.items():

        def total(table: dict[SyncAt, float], stacks: list[SyncAt] = stacks) -> float:
            return sum(table.get(at, 0) for at in stacks)

        site = max(stacks, key=figures.blocked.__getitem__).site
        sync = Sync(
            *_where(key),
            key.kind,
            max(round(total(figures.sync_count)), 1),
            total(figures.blocked) / 1e9,
        )
        sync.site, sync.fix = (
            Place(key.file, key.line, site.expression),
            fix_for(sync.kind, site),
        )
        to_forward_lines(
            loop_waited_on[key],
            figures.sample.backward_gpu,
            figures.sample.gpu,
            rollup.stacks,
        )
        sync.waited_on, sync.loop_waited_on = (
            _shares(causes[key], rollup) for causes in (waited_on, loop_waited_on)
        )
        # A caller's comment excuses the syncs under it.
        sync.allowed = all(
            at.site.is_allowed
            or any(
                allows_sync(context.statement(line.scope.file, line.line))
                for line in rollup.path(at.stack)
            )
            for at in stacks
        )
        sync.loop_count, sync.loop_blocked_s = (
            round(total(loop.sync_count)),
            total(loop.blocked) / 1e9,
        )
        if profile.step_count > 1:
            # Slow steps gather where a recording is cut, so a scaled count of the others comes out too low.
            is_scaled = bool(figures.unrecorded.span)
            typical = total(loop.typical_count)
            has_typical = typical_steps and not (
                is_scaled and typical > 0.9 * sync.count
            )
            rate = (
                typical / typical_steps
                if has_typical
                else sync.count / profile.step_count
            )
            sync.per_step = float(f"{rate:.{2 if is_scaled else 3}g}")
        if key in figures.savings.of_sync and profile.gpu_mode != "sync":
            sync.saving_s = max(figures.savings.of_sync[key], 0) / 1e9
            sync.loop_saving_s = (
                max(loop.savings.of_sync.get(key, 0), 0) / 1e9 * bool(sync.loop_count)
            )
            for next_waiter, value in next_waiters[key].most_common(1):
                if value / 1e9 > 0.25 * sync.blocked_s:
                    sync.moves_to = Share(*_place_of_next_waiter(next_waiter), value / 1e9)
        if (
            sync.kind == "full-queue"
            and profile.gpu_mode != "kernels"
            and sync.blocked_s < 0.001 * profile.wall_s
        ):
            continue  # too little to tell from noise
        is_listed = key.location or context.lists_outside_syncs
        sites[id(sync)] = site
        (profile.syncs if is_listed else profile.outside_syncs).append(sync)
    for syncs in (profile.syncs, profile.outside_syncs):
        syncs.sort(key=lambda sync: -sync.blocked_s)
    return sites


FIXES = {
    "explicit": "Remove it, or make a stream wait instead.",
    "read": "Accumulate on the device and read every N steps.",
    "branch": "Use torch.where, or torch._assert_async for a check.",
    "download": "Copy to a pinned buffer with non_blocking=True, and wait on an event before reading.",
    "upload": "Pin the source and pass non_blocking=True, or create it on the device.",
    "pageable-copy": "Pin the host memory: non_blocking=True cannot help a pageable copy.",
    "data-dependent-shape": "Use three-argument torch.where, or pass output_size or num_classes.",
    "tensor-as-number": "Keep it a Python int.",
    "library-check": "Turn the library's check off, or call it less often.",
    "allocator": "Keep empty_cache() out of loops; near out-of-memory, try expandable segments.",
    "distributed": "Take it out of the step.",
    "full-queue": None,
    "deliberate": None,
}

def fix_for(kind: str, site: Site) -> str | None:
    checks = {"distribution": "Pass validate_args=False.", "linalg": "Use the _ex variant.", "grad-scaler": "Use a fused optimizer, or bf16 with no GradScaler.", "causal-mask": "Pass is_causal."}
    return (checks.get(library_check_at(site) or "") if kind == "library-check" else None) or FIXES.get(kind)
