"""Divides the loop's time among the lines, and sets it apart from set-up and the tail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.rollup import Rollup
from syncprof.analysis.roofline.operators import with_backward_on_forward_lines
from syncprof.analysis.sums import ByStack
from syncprof.model.stacks import Level, Location
from syncprof.profile import Line, Loop, Period, Rate, Share


class LoopFigures(NamedTuple):
    """Its fields are those of Line."""

    loop_s: float
    loop_wall_s: float
    loop_gpu_s: float | None
    beside_s: float | None


def _exact_wall(inputs: BuildInputs) -> ByStack:
    """Return each stack's CPU time in the loop.

    The log merges very short lines and may have gaps. The counters are exact, but know
    no periods.
    """
    logged = inputs.totals.whole.logged().wall
    held_up = inputs.totals.whole.held_up
    wall: ByStack = defaultdict(float)
    for stack, time in inputs.loop_account.wall.items():
        exact = inputs.counters.wall.get(stack, 0) + held_up.get(stack, 0)
        seen = logged.get(stack, 0) + held_up.get(stack, 0)
        wall[stack] = time * exact / seen if seen else 0
    return wall


class LoopTimes:
    def __init__(self, inputs: BuildInputs) -> None:
        account = inputs.loop_account
        sample = inputs.sample
        stacks = inputs.totals.stacks
        spread = inputs.rollup.spread

        wall = _exact_wall(inputs)
        working = wall.copy()
        caused: ByStack = defaultdict(float)
        for (waiter, cause), time in account.waited.items():
            working[stacks.own_stacks.get(waiter, waiter)] -= time
            caused[cause] += time
        for stack, time in account.queued.items():
            caused[stack] += time
        working.update({stack: 0 for stack, time in working.items() if time < 0})

        working = with_backward_on_forward_lines(
            working, sample.backward_wall, sample.wall, stacks
        )
        caused = with_backward_on_forward_lines(
            caused, sample.backward_gpu, sample.gpu, stacks
        )
        gpu = with_backward_on_forward_lines(
            inputs.loop.gpu, sample.backward_gpu, sample.gpu, stacks
        )
        self._adjusted = spread(working, caused)
        self._own_wall = spread(wall).own
        self._own_gpu = spread(gpu).own
        self._beside = spread(account.beside).own

    def of_line(self, line: Location, *, has_gpu: bool) -> LoopFigures:
        loop_s = max(self._adjusted.own[line], 0)
        return LoopFigures(
            loop_s=loop_s,
            loop_wall_s=max(self._own_wall[line], 0),
            loop_gpu_s=max(self._own_gpu[line], 0) if has_gpu else None,
            beside_s=min(self._beside[line], loop_s) or None,
        )

    def of_module(self, module: Level) -> float:
        return max(self._adjusted.whole[module], 0)


def _period(seconds: float, wall: Mapping[int, float], rollup: Rollup) -> Period:
    seconds = max(seconds, 0)
    own = rollup.spread(wall).own
    top = max(filter(None, own), key=own.__getitem__, default=None)
    if top is None:
        return Period(seconds)
    return Period(seconds, Share(top.scope.file, top.line, min(own[top], seconds)))


def _set_up_wall(inputs: BuildInputs) -> Mapping[int, float]:
    totals = inputs.totals
    if totals.set_up.span:
        return totals.set_up.wall
    # Imports in the midst of a loop without steps are set-up too.
    loop = inputs.loop_account.wall
    tail = totals.tail.account.wall
    return {
        stack: time - loop.get(stack, 0) - tail.get(stack, 0)
        for stack, time in totals.whole.logged().wall.items()
    }


def describe_loop(
    inputs: BuildInputs, lines: Iterable[Line], launches: int | None, rate: Rate | None
) -> Loop:
    totals = inputs.totals
    span_s = inputs.loop_account.span / 1e9
    tail = totals.tail.account
    tail_s = min(
        tail.span / 1e9 - totals.queued.account.span / 1e9, inputs.wall_s - span_s
    )
    set_up_s = inputs.wall_s - span_s - max(tail_s, 0)
    unprofiled_s = inputs.pace.span / 1e9
    in_lines_s = sum(line.critical_s or 0 for line in lines)
    return Loop(
        seconds=span_s,
        steps=round(totals.loop.steps),
        set_up=_period(set_up_s, _set_up_wall(inputs), inputs.rollup),
        tail=_period(tail_s, tail.wall, inputs.rollup),
        outside_s=max(unprofiled_s - in_lines_s, 0) + inputs.idle_s,
        launches=launches,
        rate=rate,
        profiler_s=inputs.loop_account.ours / 1e9,
        overhead_s=span_s - unprofiled_s - inputs.idle_s,
        idle_s=inputs.idle_s,
    )
