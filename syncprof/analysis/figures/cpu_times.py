"""The first stage: which lines and modules a profile has, with their hits and CPU time."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.model.stacks import Level

MIN_CORES_S = 0.01  # of time over which the CPU clock was read


class CpuFigures(NamedTuple):
    """Its fields are those of Line."""

    hits: int
    wall_s: float
    self_wall_s: float
    gc_s: float
    cores: float | None
    collective_wait_s: float | None
    is_fused: bool


def _hits(inputs: BuildInputs) -> Counter[Any]:
    stacks = inputs.totals.stacks
    counters = inputs.counters
    hits: Counter[Any] = Counter()
    for stack, count in counters.hits.items():
        hits[stacks.level_of(stack)] += round(count)
    if not any(leaf and leaf.scope.kind == "compiled" for leaf in stacks.leaves):
        return hits

    # A module inside compiled code is never called, and runs whenever its region does.
    modules_in_regions = set()
    for stack in counters.wall:
        for sharer in stacks.sharers(stack):
            for level in stacks.levels(sharer):
                if isinstance(level, int) and level > 0 and not hits[level]:
                    modules_in_regions.add((level, stacks.region_of(sharer)))
    for module, region in modules_in_regions:
        hits[module] += round(counters.hits.get(region, 0))
    return hits


def cpu_figures(inputs: BuildInputs) -> dict[Level, CpuFigures]:
    counters = inputs.counters
    whole = inputs.whole
    spread = inputs.rollup.spread
    hits = _hits(inputs)
    wall = spread(counters.wall, whole.held_up, counters.detached).whole
    own_wall = spread(counters.wall, whole.held_up).own
    cpu = spread(counters.cpu).whole
    cpu_wall = spread(counters.cpu_wall).whole
    gc = spread(whole.gc).whole
    peer_wait = spread(whole.peer_wait).own
    fused = {
        levels[-1]
        for kernel in inputs.totals.stacks.fused.values()
        for levels in kernel
        if levels
    }

    # A line in a compiled function or a graph has GPU work and no CPU time.
    forward_lines = spread((maker, 1) for _, maker in inputs.sample.backward_gpu).whole
    levels = [
        *wall,
        *spread(whole.gpu).whole,
        *spread(counters.hits).whole,
        *forward_lines,
    ]
    figures = {}
    for level in dict.fromkeys(levels):
        cores = None
        if cpu_wall[level] >= max(wall[level] / 2, MIN_CORES_S):
            cores = round(cpu[level] / cpu_wall[level], 2)
        collective_wait_s = None
        if level in peer_wait:
            collective_wait_s = min(peer_wait[level], own_wall[level])
        figures[level] = CpuFigures(
            hits=hits[level],
            wall_s=wall[level],
            self_wall_s=own_wall[level],
            gc_s=min(gc[level], wall[level]),
            cores=cores,
            collective_wait_s=collective_wait_s,
            is_fused=level in fused,
        )
    return figures
