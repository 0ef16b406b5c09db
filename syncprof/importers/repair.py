"""Makes a raw trace fit for analysis: one process to a trace, and no impossible kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.importers.raw import RawTrace
from syncprof.model import timeline as tl
from syncprof.model.text import counted
from syncprof.model.timeline import NONE, Calls, Ints, Work

TOO_EARLY_NS = 1_000_000_000  # before its own launch; clocks are never that far apart
# Past the end of the next on its stream; neighbours may overlap a little.
TOO_LONG_NS = 1_000_000
_BY_THREAD = (
    "calls",
    "operators",
    "annotations",
    "frames",
    "stacked",
    "phases",
    "callbacks",
)


def _cut_overruns(work: Work) -> int:
    """End each kernel that runs far past the next one where that begins.

    Return how many did.
    """
    count = 0
    for rows in tl.groups(work.stream_keys).values():
        rows = rows[np.argsort(work.start[rows], kind="stable")]
        this = rows[:-1]
        following = rows[1:]
        is_overrun = work.end[this] > work.end[following] + TOO_LONG_NS
        until_next_end = work.end[following] - work.start[this]
        is_overrun &= work.end[this] - work.start[this] > 10 * until_next_end
        # A graph's branches run side by side under one stream's number.
        is_overrun &= work.correlation[this] != work.correlation[following]
        work.end[this[is_overrun]] = work.start[following[is_overrun]]
        count += int(is_overrun.sum())
    return count


def repair_work(trace: RawTrace) -> None:
    rows = rows_by_correlation(trace.calls, trace.work.correlation)
    launched = tl.pick(trace.calls.start, rows)
    is_too_early = (rows != NONE) & (trace.work.start < launched - TOO_EARLY_NS)
    trace.work = trace.work.take(~is_too_early)
    overruns = _cut_overruns(trace.work)

    repairs = []
    if is_too_early.any():
        repairs.append(f"{counted(int(is_too_early.sum()), 'kernel')} left out")
    if overruns:
        repairs.append(f"{counted(overruns, 'kernel')} cut short")
    if repairs:
        trace.warnings["kernels-impossible"] = (
            f"{trace.path} has impossible kernel times: {' and '.join(repairs)}"
        )


def _ranks_of_work(work: Work, calls: Calls, call_ranks: Ints, rank_count: int) -> Ints:
    """Assign the work to the ranks.

    Each process counts its calls from 1, so a kernel goes to the nearest launch of its
    number.
    """
    ranks = np.zeros(len(work), np.int64)
    nearest = np.full(len(work), np.inf)
    for rank in range(rank_count):
        own = calls.take(call_ranks == rank)
        rows = rows_by_correlation(own, work.correlation)
        gap = np.where(rows != NONE, abs(work.start - tl.pick(own.start, rows)), np.inf)
        ranks[gap < nearest] = rank
        nearest = np.minimum(gap, nearest)

    # Where each rank has streams of its own, those are the better guide.
    streams = list(tl.groups(work.stream_keys).values())
    majorities = [int(np.bincount(ranks[rows]).argmax()) for rows in streams]
    if len(set(majorities)) == rank_count:
        for rows, majority in zip(streams, majorities):
            ranks[rows] = majority
    return ranks


def by_process(trace: RawTrace) -> list[RawTrace]:
    """Split a trace in which several processes launch work.

    They are ranks, in the order of their ids.
    """
    calls = trace.calls
    launchers = np.unique(calls.thread[calls.kind == tl.LAUNCH]).tolist()
    processes = {trace.processes.get(thread, "") for thread in launchers}
    if len(processes) < 2:
        return [trace]
    ordered = sorted(processes, key=lambda name: (len(name), name))
    ranks = {process: rank for rank, process in enumerate(ordered)}

    def rank_of(thread: int) -> int:
        return ranks.get(trace.processes.get(thread, ""), NONE)

    call_ranks = tl.map_distinct(rank_of, calls.thread)
    work_ranks = _ranks_of_work(trace.work, calls, call_ranks, len(ranks))
    parts = []
    for rank in ranks.values():
        tables: dict[str, Any] = {"work": trace.work.take(work_ranks == rank)}
        for name in _BY_THREAD:
            table = getattr(trace, name)
            tables[name] = table.take(tl.map_distinct(rank_of, table.thread) == rank)
        parts.append(
            replace(
                trace,
                **tables,
                rank=rank,
                world_size=len(ranks),
                warnings=dict(trace.warnings),
            )
        )
    return parts
