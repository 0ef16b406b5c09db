"""Finds what a trace holds of the time before it: queued work, and cold starts."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Coverage, Ranges, Timeline

COLD_TIMES = 20  # the later calls of the same name
COLD_BY_NS = 5_000_000


def date_earlier_launches(timeline: Timeline) -> None:
    """Move to before the start the launches of work that is ahead of all recorded ones."""
    work = timeline.work
    is_recorded = rows_by_correlation(timeline.calls, work.correlation) != NONE
    for rows in tl.groups(work.stream_keys).values():
        if is_recorded[rows].any():
            work.launched[rows[: np.argmax(is_recorded[rows])]] = timeline.start - 1


def _cold_among(calls: Ranges, busy: Coverage) -> Ranges:
    calls = calls.take(np.argsort(calls.start, kind="stable"))
    alone = calls.length - busy.within(calls.start, calls.end)
    cold = []
    for row in np.flatnonzero(alone >= COLD_BY_NS).tolist():
        same = np.flatnonzero(calls.name == calls.name[row])
        others = alone[same[1:]]
        if (
            same[0] == row
            and len(others)
            and alone[row] > COLD_TIMES * np.median(others)
        ):
            cold.append(row)
    return calls.take(np.array(cold, np.int64))


def cold_calls(timeline: Timeline) -> Ranges:
    """Find the first calls that took far longer than later ones, with the GPU idle.

    That is when a library such as cuBLAS or cuDNN starts.
    """
    busy = Coverage.of(timeline.work)
    operators = Ranges.concatenate([timeline.operators])
    calls = timeline.calls
    runtime = Ranges(calls.start, calls.end, calls.thread, calls.name)
    cold = Ranges.concatenate(
        [_cold_among(operators, busy), _cold_among(runtime, busy)]
    )
    cold.name[:] = timeline.names.add("cold")
    return cold
