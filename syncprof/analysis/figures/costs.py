"""Each line's and module's time on the critical path, and the ceilings of the top
lines.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.roofline.operators import with_backward_on_forward_lines
from syncprof.analysis.sums import ByStack, Pace
from syncprof.model.stacks import Level, Location
from syncprof.profile import Frame

LINES_WITH_CEILING = 10
MIN_REPLAYED_SHARE = 0.5  # of the loop, for a ceiling to be scaled up from it
MAX_FRAMES = 3000
MIN_FRAME_SHARE = 1 / 2000
CallPath = tuple[Location, ...]  # outermost first


class CostFigures(NamedTuple):
    """Its fields are those of Line."""

    critical_s: float
    ceiling_s: float | None
    loop_cpu_s: float


def cpu_on_forward_lines(inputs: BuildInputs, times: ByStack) -> ByStack:
    sample = inputs.sample
    return with_backward_on_forward_lines(
        times, sample.backward_wall, sample.wall, inputs.totals.stacks
    )


def gpu_on_forward_lines(inputs: BuildInputs, times: ByStack) -> ByStack:
    sample = inputs.sample
    return with_backward_on_forward_lines(
        times, sample.backward_gpu, sample.gpu, inputs.totals.stacks
    )


def costs_by_stack(inputs: BuildInputs, pace: Pace) -> ByStack:
    costs = cpu_on_forward_lines(inputs, pace.cpu)
    for stack, time in gpu_on_forward_lines(inputs, pace.gpu).items():
        costs[stack] += time
    return costs


class Costs:
    def __init__(self, inputs: BuildInputs) -> None:
        self._inputs = inputs
        spread = inputs.rollup.spread
        self._by_stack = costs_by_stack(inputs, inputs.pace)
        self._costs = spread(self._by_stack)
        self._cpu = spread(cpu_on_forward_lines(inputs, inputs.pace.cpu_work)).own
        own = self._costs.own
        self._top = set(
            sorted(filter(None, own), key=own.__getitem__)[-LINES_WITH_CEILING:]
        )

    def _ceiling_s(self, line: Location) -> float | None:
        savings = self._inputs.loop.savings
        replayed = savings.replayed.get(line, 0)
        longest = max(savings.replayed.values(), default=0)
        if line not in self._top or replayed <= MIN_REPLAYED_SHARE * longest:
            return None
        saved = savings.without[line] * longest / replayed
        return min(max(saved, 0), self._inputs.pace.span) / 1e9

    def of_line(self, line: Location) -> CostFigures:
        return CostFigures(
            critical_s=max(self._costs.own[line], 0),
            ceiling_s=self._ceiling_s(line),
            loop_cpu_s=max(self._cpu[line], 0),
        )

    def of_module(self, module: Level) -> float:
        return max(self._costs.whole[module], 0)

    def _by_path(self) -> dict[CallPath, float]:
        rollup = self._inputs.rollup
        times: dict[CallPath, float] = defaultdict(float)
        for stack, time in self._by_stack.items():
            if time > 0:
                lines = rollup.path(rollup.stacks.sharers(stack)[-1])
                times[tuple(reversed(lines))] += time
        return times

    def frames(self) -> list[Frame]:
        """Return the flame graph.

        A path that is too cheap to draw is added to its caller.
        """
        own = self._by_path()
        whole: dict[CallPath, float] = defaultdict(float)
        for path, time in own.items():
            for depth in range(1, len(path) + 1):
                whole[path[:depth]] += time
        min_time = MIN_FRAME_SHARE * self._inputs.pace.span
        longest = sorted(whole, key=whole.__getitem__, reverse=True)[:MAX_FRAMES]

        frames: list[Frame] = []
        positions: dict[CallPath, int] = {(): -1}
        for path in sorted(longest, key=len):
            if whole[path] >= min_time and path[:-1] in positions:
                scope, line = path[-1]
                positions[path] = len(frames)
                frames.append(
                    Frame(positions[path[:-1]], scope.name, scope.file, line, 0.0)
                )
        for path, time in own.items():
            while path not in positions:
                path = path[:-1]
            if path:
                frames[positions[path]].seconds += time / 1e9
        return frames
