"""What would be gone if a line took no time: its own work on the CPU and the GPU, and
its share of backward.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from syncprof.analysis.path.overhead import Curve
from syncprof.analysis.path.retime import Unprofiled
from syncprof.analysis.roofline.operators import backward_shares
from syncprof.analysis.sums import Pace, Sample
from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import Coverage, Ints, distinct_times

# More than the ten that get a ceiling, since the order may change as the run goes on.
REPLAYED_LINES = 14
Shares = dict[int, float]  # by stack


class LineShares(NamedTuple):
    """The share of each stack's time that is one line's."""

    cpu: Shares
    gpu: Shares


def _by_line(
    timed: Iterable[int], backward: dict[int, Shares], stacks: Stacks
) -> dict[Location, Shares]:
    shares: dict[Location, Shares] = defaultdict(lambda: defaultdict(float))
    for stack in timed:
        makers = backward.get(stack, {})
        for owner, share in (*makers.items(), (stack, 1 - sum(makers.values()))):
            sharers = stacks.sharers(owner)
            for sharer in sharers:
                line = stacks.leaves[sharer]
                if line:
                    shares[line][stack] += share / len(sharers)
    return shares


def costliest_lines(
    paces: Iterable[Pace], launching: Ints, sample: Sample, stacks: Stacks
) -> dict[Location, LineShares]:
    """Pick the lines with the most time on the path so far.

    `launching` are the stacks of the work to replay.
    """
    cpu: Counter[int] = Counter()
    gpu: Counter[int] = Counter()
    timed = set(np.unique(launching).tolist())
    for pace in paces:
        cpu.update(pace.cpu)
        gpu.update(pace.gpu)
        timed.update(pace.cpu, pace.gpu, pace.cpu_work)
    on_cpu = _by_line(
        timed, backward_shares(sample.backward_wall, sample.wall, stacks), stacks
    )
    on_gpu = _by_line(
        timed, backward_shares(sample.backward_gpu, sample.gpu, stacks), stacks
    )
    costs: dict[Location, float] = defaultdict(float)
    for times, shares in ((cpu, on_cpu), (gpu, on_gpu)):
        for line, by_stack in shares.items():
            costs[line] += sum(
                times[stack] * share for stack, share in by_stack.items()
            )
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)[:REPLAYED_LINES]
    return {line: LineShares(on_cpu[line], on_gpu[line]) for line in costliest}


def shares_of(stacks: Ints, shares: Shares) -> Any:
    """Look up the share of each of the stacks."""
    table = np.zeros(max(stacks.max(initial=0), max(shares, default=0)) + 1)
    table[list(shares)] = list(shares.values())
    return table[stacks]


def cpu_time_of(unprofiled: Unprofiled, lines: Iterable[LineShares]) -> list[Curve]:
    """Return the CPU time of each line up to any moment, without its waits."""
    timeline = unprofiled.timeline
    path = unprofiled.path
    standing = Coverage.of(unprofiled.waits, timeline.pauses)
    edges = np.concatenate([path.times, standing.starts, standing.ends, [timeline.end]])
    edges = distinct_times(np.clip(edges, timeline.start, timeline.end))
    rows = path.rows_at(edges[:-1])
    lengths = np.where(
        path.is_blocking[rows], np.diff(edges - standing.until(edges)), 0
    )
    stacks = path.stacks[rows]
    return [
        Curve.of_amounts(edges, lengths * shares_of(stacks, line.cpu)) for line in lines
    ]
