"""Makes a raw trace fit for analysis: one process to a trace, and no impossible kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.importers.raw import RawTrace
from syncprof.model import timeline as tl
from syncprof.model.text import counted
from syncprof.model.timeline import NONE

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


def repair_work(trace: RawTrace) -> None:
    work = trace.work
    calls = trace.calls
    launched = np.append(calls.start, np.iinfo(np.int64).min // 2)[
        rows_by_correlation(calls, work.correlation)
    ]
    is_impossible = work.start < launched - TOO_EARLY_NS
    work = work.take(~is_impossible)
    trace.work = work
    clipped = 0
    for rows in tl.groups(work.device << 32 | work.stream & 0xFFFFFFFF).values():
        rows = rows[np.argsort(work.start[rows], kind="stable")]
        # A graph's branches run side by side under one stream's number.
        is_overrun = (work.end[rows[:-1]] > work.end[rows[1:]] + TOO_LONG_NS) & (
            np.diff(work.correlation[rows]) != 0
        )
        is_overrun &= work.end[rows[:-1]] - work.start[rows[:-1]] > 10 * (
            work.end[rows[1:]] - work.start[rows[:-1]]
        )
        work.end[rows[:-1][is_overrun]] = work.start[rows[1:][is_overrun]]
        clipped += int(is_overrun.sum())
    parts = [
        f"{counted(count, 'kernel')} {what}"
        for count, what in (
            (int(is_impossible.sum()), "left out"),
            (clipped, "cut short"),
        )
        if count
    ]
    if parts:
        trace.warnings["kernels-impossible"] = (
            f"{trace.path} has impossible kernel times: {' and '.join(parts)}"
        )


def by_process(trace: RawTrace) -> list[RawTrace]:
    """Several processes that launch work are ranks, in the order of their ids."""
    calls = trace.calls
    work = trace.work
    names = sorted(
        {
            trace.processes.get(t, "")
            for t in np.unique(calls.thread[calls.kind == tl.LAUNCH]).tolist()
        },
        key=lambda name: (len(name), name),
    )
    if len(names) < 2:
        return [trace]

    def ranks_of(threads: tl.Ints) -> tl.Ints:
        distinct, inverse = np.unique(threads, return_inverse=True)
        owners = (trace.processes.get(thread, "") for thread in distinct.tolist())
        return np.array(
            [names.index(name) if name in names else NONE for name in owners], np.int64
        )[inverse]

    # Each process counts its calls from 1, so a kernel goes to the latest launch of its number, and then by device.
    call_ranks = ranks_of(calls.thread)
    work_ranks = np.zeros(len(work), np.int64)
    lead = np.full(len(work), np.inf)
    for rank in range(len(names)):
        own = calls.take(call_ranks == rank)
        rows = rows_by_correlation(own, work.correlation)
        gap = np.where(
            rows != NONE, abs(work.start - tl.pick(own.start, rows, default=0)), np.inf
        )
        work_ranks = np.where(gap < lead, rank, work_ranks)
        lead = np.minimum(gap, lead)
    streams = tl.groups(work.device << 32 | work.stream & 0xFFFFFFFF)
    majorities = {
        key: int(np.bincount(work_ranks[rows]).argmax())
        for key, rows in streams.items()
    }
    if len(set(majorities.values())) == len(names):
        for key, rows in streams.items():
            work_ranks[rows] = majorities[key]
    parts = []
    for rank in range(len(names)):
        tables: dict[str, Any] = {
            name: (table := getattr(trace, name)).take(ranks_of(table.thread) == rank)
            for name in _BY_THREAD
        }
        parts.append(
            replace(
                trace,
                **tables,
                work=work.take(work_ranks == rank),
                rank=rank,
                world_size=len(names),
                warnings=dict(trace.warnings),
            )
        )
    return parts
