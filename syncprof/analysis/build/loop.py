"""The part of a profile that is about the judged span: its steps, its budget and its lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from syncprof.analysis.totals.budget import BUSY_KEYS, KEYS
from syncprof.analysis.totals.accumulator import STEPS, Accumulator
from syncprof.analysis.roofline.operators import to_forward_lines
from syncprof.analysis.rollup import Context, Rollup
from syncprof.analysis.sums import Account, ByStack, Counters, Figures, Sample
from syncprof.analysis.verdict import verdict_of
from syncprof.model.stacks import Location
from syncprof.profile import (
    Evidence,
    Frame,
    Line,
    Loop,
    Module,
    Period,
    Profile,
    Share,
    SlowStep,
    SpanKernel,
    Step,
)

MAX_KERNELS, LINES_A_KERNEL, MAX_FRAMES = 200, 5, 3000


def add_steps(
    profile: Profile, totals: Accumulator, context: Context, rollup: Rollup
) -> None:
    if not totals.steps or not totals.steps.count:
        return
    has_gpu, is_judged = bool(totals.whole.modes), totals.basis == STEPS
    profile.step_source, profile.step_name, profile.step_count = (
        context.step_source,
        context.step_name,
        totals.steps.count,
    )
    for number, row in totals.steps.rows.items():
        step = Step(
            number + context.first_step,
            row.host / 1e9,
            warm_up=is_judged and number < totals.warm_up,
        )
        if has_gpu and row.blocked is not None and row.gpu is not None:
            step.blocked_s, step.gpu_s = row.blocked / 1e9, row.gpu / 1e9
        profile.steps.append(step)
    # Where the steps are not the loop, they still have a length. Work that a step leaves queued is part of it.
    lengths = [max(step.wall_s, step.gpu_s or 0) for step in profile.steps]
    profile.step_s = sum(lengths) / len(lengths) if lengths else None
    for slow in (
        sorted(totals.steps.slow, key=lambda slow: slow.number) if is_judged else ()
    ):
        at = rollup.leaf(slow.stack)
        place = (at.scope.file, at.line) if at else ("", 0)
        profile.slow_steps.append(
            SlowStep(
                slow.number + context.first_step,
                slow.length / 1e9,
                *place,
                float(slow.excess) / 1e9,
            )
        )


def _own_times(
    account: Account, totals: Accumulator, counters: Counters, sample: Sample
) -> tuple[ByStack, ByStack, ByStack]:
    """By stack: host time, the part of it that was no wait, and the waits that its work caused."""
    logged, held_up = totals.whole.logged().wall, totals.whole.held_up
    wall, working, caused = (defaultdict[int, float](float) for _ in range(3))
    for stack, value in account.wall.items():
        # The log merges very short lines and may have gaps. The counters are exact, but know no periods.
        exact, seen = (
            counters.wall.get(stack, 0) + held_up.get(stack, 0),
            logged.get(stack, 0) + held_up.get(stack, 0),
        )
        wall[stack] = working[stack] = value * exact / seen if seen else 0
    for (waiter, cause), value in account.waited.items():
        working[totals.stacks.own_stacks.get(waiter, waiter)] -= value
        caused[cause] += value
    for stack, value in account.queued.items():
        caused[stack] += value
    working = defaultdict(
        float, {stack: max(value, 0) for stack, value in working.items()}
    )
    to_forward_lines(working, sample.backward_wall, sample.wall, totals.stacks)
    to_forward_lines(caused, sample.backward_gpu, sample.gpu, totals.stacks)
    return wall, working, caused


def _period(seconds: float, wall: ByStack, rollup: Rollup) -> Period:
    own = rollup.spread(wall).own
    top = max((at for at in own if at), key=own.__getitem__, default=None)
    return Period(
        max(seconds, 0),
        top and Share(top.scope.file, top.line, min(own[top], max(seconds, 0))),
    )


def _budget(
    account: Account, figures: Figures, can_remove_syncs: bool
) -> dict[str, float]:
    seen = sum(account.budget.values())
    budget = {
        key: account.budget.get(key, 0) * account.span / seen / 1e9 for key in KEYS
    }
    saving = max(figures.savings.of_all, 0) / 1e9 * can_remove_syncs
    idle = budget["host"] + budget["launch"]
    budget["sync"] = min(saving, idle)
    for key in ("host", "launch"):
        budget[key] *= 1 - budget["sync"] / (idle or 1)
    return budget


def _kernels(figures: Figures, rollup: Rollup) -> list[SpanKernel]:
    seconds: dict[str, Counter[Any]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for (stack, name), value in figures.kernel_time.items():
        seconds[name][rollup.leaf(stack)] += value / 1e9  # type: ignore[assignment]
        counts[name] += round(figures.kernel_count[stack, name])
    kernels = [
        SpanKernel(
            name,
            counts[name],
            by_line.total(),
            [
                Share(at.scope.file, at.line, s)
                for at, s in by_line.most_common(LINES_A_KERNEL)
                if at
            ],
        )
        for name, by_line in seconds.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.gpu_s)[:MAX_KERNELS]


def _frames(
    working: ByStack, caused: ByStack, beside: ByStack, rollup: Rollup, span: float
) -> list[Frame]:
    """Paths too cheap to draw are added to their callers."""
    own: Counter[tuple[Location, ...]] = Counter()
    whole = own.copy()
    for stack in working.keys() | caused.keys():
        if (
            value := working.get(stack, 0) + caused.get(stack, 0) - beside.get(stack, 0)
        ) > 0:
            own[
                path := tuple(reversed(rollup.path(rollup.stacks.sharers(stack)[-1])))
            ] += value  # type: ignore[assignment]
            whole.update({path[:depth]: value for depth in range(1, len(path) + 1)})
    kept = sorted(
        (
            path
            for path, value in whole.most_common(MAX_FRAMES)
            if value >= span / 2000
        ),
        key=len,
    )
    frames, positions = list[Frame](), dict[tuple[Location, ...], int]()
    for path in (path for path in kept if len(path) == 1 or path[:-1] in positions):
        positions[path] = len(frames)
        frames.append(
            Frame(
                positions.get(path[:-1], -1),
                path[-1].scope.name,
                path[-1].scope.file,
                path[-1].line,
                0.0,
            )
        )
    for path, value in own.items():
        if shown := next(
            (
                path[:depth]
                for depth in range(len(path), 0, -1)
                if path[:depth] in positions
            ),
            None,
        ):
            frames[positions[shown]].seconds += value / 1e9
    return frames


def loop_account(totals: Accumulator) -> Account:
    return (
        Account()
        .add(totals.loop.account, totals.loop.figures.scaling(totals.stacks))
        .add(totals.queued)
    )


def add_loop(
    profile: Profile, totals: Accumulator, figures: Figures, counters: Counters, rollup: Rollup,
    lines: dict[Location, Line], modules: dict[int, Module],
) -> None:  # fmt: skip
    account, sample = loop_account(totals), figures.sample
    wall, working, caused = _own_times(account, totals, counters, sample)
    gpu = defaultdict(float, figures.gpu)
    to_forward_lines(gpu, sample.backward_gpu, sample.gpu, totals.stacks)
    adjusted, own_wall, own_gpu = (
        rollup.spread(working, caused),
        rollup.spread(wall).own,
        rollup.spread(gpu).own,
    )
    beside = rollup.spread(account.beside).own
    for location, line in lines.items():
        line.loop_s, line.loop_wall_s = (
            max(adjusted.own[location], 0),
            max(own_wall[location], 0),
        )
        line.beside_s = min(beside[location], line.loop_s) or None
        line.loop_gpu_s = None if line.gpu_s is None else max(own_gpu[location], 0)
    for number, module in modules.items():
        module.loop_s = max(adjusted.whole[number], 0)
    profile.stacks = _frames(working, caused, account.beside, rollup, account.span)
    span_s, tail = account.span / 1e9, totals.tail.account
    tail_s = min(tail.span / 1e9 - totals.queued.span / 1e9, profile.wall_s - span_s)
    # Imports in the midst of a loop without steps are set-up too.
    set_up_wall = (
        totals.whole.logged().wall if not totals.set_up.span else totals.set_up.wall
    )
    if not totals.set_up.span:
        set_up_wall = defaultdict(
            float,
            {
                stack: value - account.wall.get(stack, 0) - tail.wall.get(stack, 0)
                for stack, value in set_up_wall.items()
            },
        )
    set_up = _period(profile.wall_s - span_s - max(tail_s, 0), set_up_wall, rollup)
    in_lines = sum((line.loop_s or 0) - (line.beside_s or 0) for line in lines.values())
    profile.loop = Loop(
        span_s, round(totals.loop.steps), set_up, _period(tail_s, tail.wall, rollup)
    )
    profile.loop.profiler_s = min(account.ours / 1e9, max(span_s - in_lines, 0))
    profile.loop.outside_s = max(span_s - in_lines - profile.loop.profiler_s, 0)
    if totals.loop.steps:
        profile.step_s = span_s / totals.loop.steps
    if not any(account.budget.get(key) for key in BUSY_KEYS) or not account.span:
        whole = totals.whole
        is_unknown = (
            whole.lost_launches
            or whole.busy
            or whole.unrecorded.span > whole.recorded.span
            or "imported" in whole.modes
        )
        profile.verdict = None if is_unknown else "cpu-only"
        if not totals.whole.busy or not sum(account.budget.values()):
            return
    in_loop = [
        sync
        for sync in (*profile.syncs, *profile.outside_syncs)
        if sync.loop_saving_s is not None and sync.loop_count
    ]
    budget = profile.budget = _budget(account, figures, bool(in_loop))
    removable = sum(budget[key] for key in KEYS if key != "compute")
    for sync in in_loop:
        sync.loop_saving_s = min(sync.loop_saving_s or 0, removable)
    stalled = (
        sum(value for at, value in figures.blocked.items() if at.kind == "full-queue")
        / 1e9
    )
    parts = (
        budget["compute"] + budget["transfer"],
        budget["communication"],
        budget["input"],
        budget["sync"],
        stalled,
    )
    profile.evidence = Evidence(span_s, *(min(part / span_s, 1) for part in parts))
    profile.verdict, profile.kernels = verdict_of(budget), _kernels(figures, rollup)
    profile.loop.launches = (
        round(sum(figures.launches.values())) if figures.launches else None
    )
