"""Each line's and module's GPU time, with every wait moved to the work that caused it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from syncprof.analysis.figures.cpu_times import CpuFigures
from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.model.stacks import Level, Location
from syncprof.profile import Kernel, Operator, Outside

MAX_KERNELS = 8  # and operators, for a line


class GpuFigures(NamedTuple):
    """Its fields are those of Line."""

    adjusted_s: float
    self_adjusted_s: float
    gpu_s: float
    self_gpu_s: float
    gpu_upper_s: float | None
    blocked_s: float
    caused_s: float
    idle_s: float
    starving_s: float
    backward_s: float | None
    launches: int | None
    communication_s: float | None
    self_communication_s: float | None
    exposed_s: float | None
    collective_wait_s: float | None
    halved_saving_s: float | None
    kernels: list[Kernel]


class GpuTimes:
    def __init__(self, inputs: BuildInputs) -> None:
        whole = inputs.whole
        sample = inputs.sample
        spread = inputs.rollup.spread
        blames = whole.waited_on.items()
        self._gpu = spread(whole.gpu)
        self._blocked = spread(
            (sync.stack, time) for sync, time in whole.blocked.items()
        )
        self._caused = spread((blame.cause, time) for blame, time in blames)
        self._on_peers = spread(
            (blame.cause, time) for blame, time in blames if blame.is_collective
        ).own
        self._idle = spread(whole.idle).whole
        self._starving = spread(inputs.loop.starving).own
        self._maybe_gpu = spread(whole.gpu_bound).whole
        self._communication = spread(whole.communication)
        self._exposed = spread(whole.exposed).whole
        self._launches = spread(whole.launches, unit=1).whole
        self._kernel_time = inputs.rollup.named(whole.kernel_time)
        self._kernel_count = inputs.rollup.named(whole.kernel_count)
        self._halved = whole.savings.halved
        self._backward = spread(
            (maker, time * whole.gpu[stack] / sample.gpu[stack])
            for (stack, maker), time in sample.backward_gpu.items()
            if sample.gpu[stack]
        ).whole
        has_backward = bool(sample.backward_wall or sample.backward_gpu)
        self._knows_backward = has_backward or inputs.context.lists_operators
        self._knows_launches = inputs.gpu_mode not in ("events", "sync")
        recorded = spread(whole.recorded.wall, whole.before_cuda.wall).whole
        self._unrecorded = spread(whole.unrecorded.wall).whole.keys() - recorded.keys()

    @property
    def blocked_s(self) -> float:
        return sum(self._blocked.own.values())

    @property
    def outside(self) -> Outside:
        return Outside(
            self._blocked.own[None], self._caused.own[None], self._gpu.own[None]
        )

    def _kernels(self, level: Any) -> list[Kernel]:
        return [
            Kernel(name, round(self._kernel_count[level][name]), nanoseconds / 1e9)
            for name, nanoseconds in self._kernel_time[level].most_common(MAX_KERNELS)
        ]

    def figures_of(self, level: Level, cpu: CpuFigures) -> GpuFigures | None:
        """Return None if it ran only while nothing recorded the GPU."""
        if level in self._unrecorded:
            return None
        gpu_s = self._gpu.whole[level]
        # Clocks differ by microseconds, and two autograd threads can wait under one
        # line.
        blocked_s = min(self._blocked.whole[level], cpu.wall_s)
        caused_s = self._caused.whole[level]
        own_work_s = max(cpu.self_wall_s - self._blocked.own[level], 0)
        idle_s = min(self._idle[level], cpu.wall_s)
        communicates = bool(self._communication.whole[level])
        collective_wait_s = cpu.collective_wait_s
        if self._on_peers[level]:
            collective_wait_s = (collective_wait_s or 0) + self._on_peers[level]
        halved_saving_s = None
        if isinstance(level, Location) and level in self._halved:
            halved_saving_s = max(self._halved[level], 0) / 1e9
        return GpuFigures(
            adjusted_s=cpu.wall_s - blocked_s + caused_s,
            self_adjusted_s=own_work_s + self._caused.own[level],
            gpu_s=gpu_s,
            self_gpu_s=self._gpu.own[level],
            gpu_upper_s=gpu_s + self._maybe_gpu[level]
            if self._maybe_gpu[level]
            else None,
            blocked_s=blocked_s,
            caused_s=caused_s,
            idle_s=idle_s,
            starving_s=min(self._starving[level], idle_s),
            backward_s=self._backward[level] if self._knows_backward else None,
            launches=round(self._launches[level]) if self._knows_launches else None,
            communication_s=self._communication.whole[level] if communicates else None,
            self_communication_s=self._communication.own[level]
            if communicates
            else None,
            exposed_s=self._exposed[level] if communicates else None,
            collective_wait_s=collective_wait_s,
            halved_saving_s=halved_saving_s,
            kernels=self._kernels(level),
        )


def operators_by_line(inputs: BuildInputs) -> dict[Location, list[Operator]]:
    """Return each line's longest operators, scaled from the sample to the whole run."""
    sample = inputs.sample

    def scaled(table: dict[tuple[int, str], float]) -> dict[Location, Counter[str]]:
        values = {}
        for (stack, name), value in table.items():
            origin = inputs.totals.stacks.origins.get(stack, stack)
            sampled_hits = sample.hits.get(origin) or math.inf
            values[stack, name] = value * max(
                inputs.counters.hits.get(origin, 0) / sampled_hits, 1
            )
        return inputs.rollup.named(values)

    time = scaled(sample.operator_time)
    gpu = scaled(sample.operator_gpu)
    count = scaled(sample.operator_count)
    operators = defaultdict(list)
    for line in list(time):
        for name, _ in (time[line] + gpu[line]).most_common(MAX_KERNELS):
            gpu_s = gpu[line][name] / 1e9 if inputs.has_gpu else None
            operators[line].append(
                Operator(name, round(count[line][name]), time[line][name] / 1e9, gpu_s)
            )
    return operators
