"""Says how much of the CPU's time up to each moment was the profiler's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from syncprof.analysis.path.threads import CpuPath
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Timeline, Waits

# Of a stay on a line. The estimate can be too high, and a line does take some time.
MAX_SHARE = 0.95
MOSTLY_TRACING = 1 / 3  # of a stay
MIN_STAYS = 20
QUIET_QUANTILE = 0.75


class Curve(NamedTuple):
    """A sum that grows evenly between its times."""

    times: Ints
    values: Any

    @classmethod
    def of_amounts(cls, edges: Ints, amounts: Any) -> Curve:
        return cls(edges, np.concatenate([[0], np.cumsum(amounts)]))

    def at(self, times: Ints) -> Any:
        # Clock readings are too large for floats to hold them to the nanosecond.
        origin = self.times[0]
        return np.interp(times - origin, self.times - origin, self.values)


def _with_slowdowns(estimates: Ints, lengths: Ints, stacks: Ints) -> Any:
    """Scale the estimates up where the machine ran slower than usual.

    A busy machine slows the tracing as much as the line, so its share stays the same.
    """
    amounts = estimates.astype(float)
    shares = estimates / np.maximum(lengths, 1)
    mostly_ours = np.flatnonzero(shares >= MOSTLY_TRACING)
    for positions in tl.groups(stacks[mostly_ours]).values():
        if len(positions) >= MIN_STAYS:
            rows = mostly_ours[positions]
            amounts[rows] = lengths[rows] * np.quantile(shares[rows], QUIET_QUANTILE)
    return amounts


def _of_thread(timeline: Timeline, thread: int, waits: Waits, times: Ints) -> Any:
    """Return the thread's overhead up to each time."""
    # Time in a wait would pass anyway, and a pause is left out already.
    standing = Coverage.of(
        waits,
        timeline.pauses,
        timeline.thread_waits.take(timeline.thread_waits.thread == thread),
    )
    callbacks = timeline.callbacks.take(timeline.callbacks.thread == thread)
    off_line = Coverage.of(standing, callbacks)
    in_callbacks = off_line.until(times) - standing.until(times)
    if thread not in timeline.tracing:
        return in_callbacks

    starts, estimates = timeline.tracing[thread]
    edges = np.append(starts, max(timeline.end, starts[-1]))
    on_line = edges - off_line.until(edges)
    lengths = np.diff(on_line)
    stacks = timeline.lines[thread].at(starts)
    amounts = np.minimum(
        _with_slowdowns(estimates, lengths, stacks), MAX_SHARE * lengths
    )
    tracing = Curve.of_amounts(on_line, amounts)
    return in_callbacks + tracing.at(times - off_line.until(times))


def overhead_on(path: CpuPath, timeline: Timeline, waits: Waits) -> Curve:
    """Add up the overhead of whichever thread is on the path.

    `waits` are those on it.
    """
    tables = waits, timeline.callbacks, timeline.pauses
    edges = [column for table in tables for column in timeline.clipped_times(table)]
    times = tl.distinct_times(np.concatenate([path.times, [timeline.end], *edges]))
    amounts = np.zeros(len(times) - 1)
    for thread, rows in tl.groups(path.runners[path.rows_at(times[:-1])]).items():
        both_ends = np.concatenate([times[rows], times[rows + 1]])
        before, after = np.split(_of_thread(timeline, thread, waits, both_ends), 2)
        amounts[rows] = after - before
    return Curve.of_amounts(times, amounts)
