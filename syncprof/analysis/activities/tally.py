"""Adds up each activity's share of one part of a timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities.bins import (
    COARSE_BITS,
    add_rounds,
    bin_of,
    percentiles,
)
from syncprof.analysis.activities.division import Division, Kind
from syncprof.analysis.activities.timing import TimedRounds
from syncprof.analysis.path.pace import CriticalPath
from syncprof.analysis.sums import ActivitySums, Binned, Figures, Pace
from syncprof.analysis.waits.sync_kinds import sync_groups
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Spans, Table, Timeline, sums

ByKind = defaultdict[int, ActivitySums]
SLOW_PERCENTILE = 90
SLOW_TIMES = 1.2  # the median
MIN_COST_SHARE = 0.005  # of a group of rounds; cheaper stacks are not kept
MIN_ROUNDS_TO_COMPARE = 8
MIN_BIN_NS = 100_000  # of the activities along the run


def by_kind() -> ByKind:
    return defaultdict(ActivitySums)


class Divided(NamedTuple):
    """A timeline's activities."""

    division: Division
    on_path: Spans  # the kinds, on the unprofiled clock
    rounds: TimedRounds

    def segments(self, since: int, until: int) -> tl.Ranges:
        """Return the stretches of each kind, which is their name."""
        times, kinds = self.on_path.between(since, until)
        edges = np.append(np.maximum(times, since), until)
        segments = tl.Ranges.of(start=edges[:-1], end=edges[1:], name=kinds)
        return segments.take(segments.length > 0)

    def idle(self, since: int, until: int) -> Table:
        segments = self.segments(since, until)
        return segments.take(segments.name == Kind.IDLE)


def add_paces(
    into: ByKind,
    segments: tl.Ranges,
    whole: Pace,
    pace_without: Callable[[Table], Pace],
) -> None:
    """Divide `whole`, which is the pace of all the segments but the idle ones."""
    kinds = set(segments.name.tolist())
    for kind in kinds:
        if kinds - {Kind.IDLE} == {kind}:
            into[kind].pace.add(whole)
        elif kind == Kind.IDLE:
            into[kind].pace.span += pace_without(
                segments.take(segments.name != kind)
            ).span
        else:
            into[kind].pace.add(pace_without(segments.take(segments.name != kind)))


def add_along_run(into: ByKind, segments: tl.Ranges, origin: int) -> None:
    """`origin` is when the recording began."""
    if not len(segments):
        return
    first = max(segments.start[0] - origin, MIN_BIN_NS)
    last = max(segments.end[-1] - origin, first)
    # These are closer together than the bins, so they fall into each.
    probes = np.geomspace(first, last, int(400 * np.log2(last / first)) + 2)
    bins = np.unique(bin_of(probes.astype(np.int64)))
    edges = np.concatenate([segments.start[:1], origin + bins[1:], segments.end[-1:]])
    for kind, rows in tl.groups(segments.name).items():
        times = np.diff(Coverage.of(segments.take(rows)).until(edges))
        for key, time in zip(bins[times > 0].tolist(), times[times > 0].tolist()):
            into[kind].along_run[key] += time


def add_gpu_use(into: ByKind, piece: Timeline, kinds: Spans, figures: Figures) -> None:
    """Add the work and the syncs, each to the activity that called for it."""
    present = kinds.between(piece.start, piece.end).values
    if len(present) == 1:
        own = ActivitySums(
            gpu=figures.gpu, sync_count=figures.sync_count, blocked=figures.blocked
        )
        into[int(present[0])].add(own)
        return
    work = piece.work.take(piece.launched_here)
    for kind, stack, total, _ in sums(work.length, kinds.at(work.launched), work.stack):
        into[kind].gpu[stack] += total
    syncs, group = sync_groups(piece)
    waits = piece.waits
    for kind, index, total, count in sums(waits.length, kinds.at(waits.called), group):
        into[kind].sync_count[syncs[index]] += count
        into[kind].blocked[syncs[index]] += total


def add_items(into: ByKind, piece: Timeline, division: Division) -> None:
    inputs = division.inputs
    inputs = inputs.take((inputs.end > piece.start) & (inputs.end <= piece.end))
    for kind, is_of_tokens, total, _ in sums(
        inputs.items, inputs.kind, inputs.is_of_tokens
    ):
        if is_of_tokens:
            into[kind].tokens += total
        else:
            into[kind].samples += total


def add_lengths(into: ByKind, rounds: TimedRounds) -> None:
    for kind, rows in tl.groups(rounds.kind).items():
        own = rounds.take(rows)
        figures = own.count, own.time, own.items
        add_rounds(into[kind].by_length, bin_of(own.time // own.count), *figures)
        add_rounds(into[kind].by_number, bin_of(own.number), *figures)


def _add_group(
    into: ActivitySums,
    group: int | str,
    rounds: TimedRounds,
    path: CriticalPath,
    others: Table,
) -> None:
    if not len(rounds):
        return
    start = int(rounds.start.min())
    end = int(rounds.end.max())
    costs = path.costs(
        start, end, Coverage.of(Coverage.of(rounds).gaps(start, end), others)
    )
    least = MIN_COST_SHARE * sum(costs.values())
    into.rounds_in[group] += int(rounds.count.sum())
    for stack, cost in costs.items():
        if cost >= least:
            into.costs_in[group, stack] += cost


def add_comparisons(
    into: ByKind,
    rounds: TimedRounds,
    usual: Kind,
    path: CriticalPath,
    segments: tl.Ranges,
    earlier: Binned,
) -> None:
    """Add the costs that tell slow requests from the rest, and late rounds from early.

    `earlier` has the lengths of the main activity's rounds so far.
    """
    rounds = rounds.take((rounds.kind == usual) & (rounds.start >= path.since))
    if not len(rounds) or rounds.number[-1] < MIN_ROUNDS_TO_COMPARE:
        return
    own = into[usual]
    others = (
        Table.of() if usual is Kind.REQUEST else segments.take(segments.name != usual)
    )
    for group, rows in tl.groups(bin_of(rounds.number, COARSE_BITS)).items():
        _add_group(own, group, rounds.take(rows), path, others)
    if usual is Kind.REQUEST:
        lengths = earlier.copy().add(own.by_length)
        median, high = percentiles(lengths, [50, SLOW_PERCENTILE])
        # A bin's mean may lie a little above a round that is in it.
        is_slow = rounds.time >= max(0.99 * high, SLOW_TIMES * median)
        _add_group(own, "slow", rounds.take(is_slow), path, others)
        _add_group(
            own, "usual", rounds.take(rounds.time <= SLOW_TIMES * median), path, others
        )
