"""Divides a span by what the GPU was doing."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.constants import LAUNCH_GAP_NS
from syncprof.analysis.sums import Pace
from syncprof.model import timeline as tl
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Table,
    Timeline,
    Work,
    sums,
)

BUSY_KEYS = ("compute", "communication", "transfer")
KEYS = (
    "compute",
    "transfer",
    "communication",
    "input",
    "sync",
    "gc",
    "compile",
    "checkpoint",
    "launch",
    "host",
)


def main_stream(work: Work) -> Ints:
    """Return the rows of the stream with the most launches."""
    return max(
        tl.groups(work.stream_keys).values(),
        key=len,
        default=np.zeros(0, np.int64),
    )


def caught_up(work: Work, times: Ints) -> Ints:
    """Return when the GPU had finished what was launched before each time, or the time
    itself if that is later.
    """
    order = np.argsort(work.launched, kind="stable")
    ends = np.concatenate([[0], np.maximum.accumulate(work.end[order])])
    before = np.searchsorted(work.launched[order], times)
    return np.where(before > 0, np.maximum(ends[before], times), times)


def _layers(timeline: Timeline) -> dict[str, Table]:
    """Return what can explain a moment, the best explanation first."""
    work = timeline.work
    calls = timeline.calls
    overheads = timeline.overheads
    is_copy = np.isin(work.kind, (tl.UPLOAD, tl.DOWNLOAD))
    is_collective = work.kind == tl.COLLECTIVE
    loading = timeline.named(timeline.phases, "data")
    # A loader in another thread runs beside the loop, and is no reason why the GPU
    # idles.
    if (work.thread != NONE).any():
        loading = loading.take(np.isin(loading.thread, work.thread))
    launches = np.sort(calls.start[np.isin(calls.kind, (tl.LAUNCH, tl.COPY))])
    gaps = Table(launches[:-1], launches[1:])
    compiling = [timeline.named(overheads, name) for name in ("compile", "loading")]
    return {
        "compute": work.take(~is_copy & ~is_collective),
        "communication": work.take(is_collective),
        "transfer": work.take(is_copy),
        "gc": timeline.named(overheads, "gc"),
        "compile": Table.concatenate(compiling),
        "input": loading,
        "checkpoint": timeline.named(overheads, "checkpoint"),
        "launch": gaps.take(gaps.length <= LAUNCH_GAP_NS),
    }


def add_budget(
    pace: Pace, timeline: Timeline, since: int, until: int, left_out: Coverage
) -> None:
    """Give each moment to the first layer that covers it, and idle moments to the line
    on the path too.
    """
    layers = _layers(timeline) | {"host": Table(np.array([since]), np.array([until]))}
    times, stacks = timeline.lines[tl.PATH].between(since, until)
    edges = np.clip(np.append(times, until), since, until)
    explained = left_out
    for key, layer in layers.items():
        if not len(layer):
            continue
        before = explained
        explained = Coverage.of(before, layer)
        pace.budget[key] += int(
            explained.within(since, until) - before.within(since, until)
        )
        if key not in BUSY_KEYS:
            idle = np.diff(explained.until(edges) - before.until(edges))
            for stack, total, _ in sums(idle[idle > 0], stacks[idle > 0]):
                pace.idle_at[stack, key] += total
