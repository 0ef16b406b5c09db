"""A profile's steps, phases and ranges."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.totals.accumulator import Basis
from syncprof.profile import Activity, Range, SlowStep, Step

PHASES = ("data", "forward", "backward", "optimizer")


def step_count(inputs: BuildInputs) -> int:
    return inputs.totals.steps.count if inputs.totals.steps else 0


def list_steps(inputs: BuildInputs) -> list[Step]:
    totals = inputs.totals
    if not totals.steps:
        return []
    warm_up = totals.warm_up if totals.basis is Basis.STEPS else 0
    steps = []
    for number, row in totals.steps.rows.items():
        step = Step(
            number + inputs.context.first_step, row.host / 1e9, warm_up=number < warm_up
        )
        step.items = row.items or None
        if inputs.has_gpu and row.blocked is not None and row.gpu is not None:
            step.blocked_s = row.blocked / 1e9
            step.gpu_s = row.gpu / 1e9
        steps.append(step)
    return steps


def list_slow_steps(inputs: BuildInputs) -> list[SlowStep]:
    totals = inputs.totals
    if not totals.steps or totals.basis is not Basis.STEPS:
        return []
    steps = []
    for slow in sorted(totals.steps.slow, key=lambda slow: slow.number):
        file, line = inputs.rollup.place(slow.stack)
        index = slow.number + inputs.context.first_step
        steps.append(
            SlowStep(index, slow.length / 1e9, file, line, float(slow.excess) / 1e9)
        )
    return steps


def mean_step_s(
    inputs: BuildInputs, steps: list[Step], activities: list[Activity]
) -> float | None:
    if inputs.totals.loop.steps:
        training = [each.seconds for each in activities if each.kind == "train"]
        return (sum(training) or inputs.pace.span / 1e9) / inputs.totals.loop.steps
    if not steps:
        return None
    # These are not the loop, but they have a length. Work that one leaves queued is
    # part of it.
    return sum(max(step.wall_s, step.gpu_s or 0) for step in steps) / len(steps)


def _ranges(inputs: BuildInputs, sort: str) -> Iterator[Range]:
    whole = inputs.whole
    for key, wall in whole.range_wall.items():
        if key[0] != sort:
            continue
        item = Range(key[1], round(whole.range_count[key]), wall / 1e9)
        if inputs.has_gpu:
            item.gpu_s = whole.range_gpu[key] / 1e9
            item.blocked_s = min(whole.range_blocked[key], wall) / 1e9
        yield item


def list_ranges(inputs: BuildInputs) -> list[Range]:
    return sorted(
        _ranges(inputs, "range"), key=lambda item: -max(item.wall_s, item.gpu_s or 0)
    )


def list_phases(inputs: BuildInputs) -> list[Range]:
    by_name = {phase.name: phase for phase in _ranges(inputs, "phase")}
    return [by_name[name] for name in PHASES if name in by_name]
