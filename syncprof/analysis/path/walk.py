"""Walks back along the critical path, always to whatever finished last, to find the
GPU's part in it.

CPU      [a][b][ sleep ][---- sync ----][c]
GPU       [    a's work    ][ b's work ]        the path is a, a's work, b's work, c
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from syncprof.analysis.constants import GAP_NS, START_NS
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Mask, Ranges, Waits, Work


def is_queued(work: Work) -> Mask:
    """Tell whether each piece of work waited for other work, and not for its launch."""
    could_start = np.minimum(work.start, work.launched + START_NS)
    return (work.after != NONE) & (
        tl.pick(work.end, work.after) + GAP_NS >= could_start
    )


def is_for_all_streams(work: Work, waits: Waits) -> Mask:
    """Tell which waits are syncs of the only device.

    In a replay, such a sync waits for whichever stream then ends last.
    """
    has_one_device = len(np.unique(work.device)) == 1
    return (waits.kind == tl.ON_DEVICE) & (waits.target != NONE) & has_one_device


class _Walk:
    def __init__(self, work: Work, since: int) -> None:
        self._since = since
        self._stacks = work.stack
        # Where records overlap on a stream, the earlier one keeps the moment.
        self._ends = work.end.copy()
        for rows in tl.groups(work.stream_keys).values():
            self._ends[rows] = np.maximum.accumulate(work.end[rows])
        # Each piece of work also has the time from its cause to its start.
        queued = is_queued(work)
        caused_at = np.where(
            queued,
            tl.pick(self._ends, work.after),
            np.minimum(work.launched, work.start),
        )
        self._starts = np.minimum(caused_at, self._ends)
        self._cause = np.where(queued, work.after, NONE)

        rows = np.arange(len(work))
        is_head = (self._cause != rows - 1) | (
            np.diff(work.stream_keys, prepend=NONE) != 0
        )
        self._heads = np.maximum.accumulate(np.where(is_head, rows, 0))
        # The first row, the last row, and until when.
        self._runs: list[tuple[int, int, int]] = []

    def follow(self, row: int, until: int) -> int:
        """Walk back from some work to a launch, and return the time of that."""
        for _ in range(len(self._ends)):  # broken records could go round in a circle
            head = int(self._heads[row])
            self._runs.append((head, row, until))
            until = min(until, int(self._starts[head]))
            row = int(self._cause[head])
            if row == NONE or until <= self._since:
                break
        return until

    def stretches(self) -> Ranges:
        first, last, until = np.array(self._runs, np.int64).reshape(-1, 3).T
        run, rows = tl.expand(first, last)
        start = np.maximum(self._starts[rows], self._since)
        end = np.minimum(self._ends[rows], until[run])
        return Ranges.of(start=start, end=end, name=self._stacks[rows]).take(
            end > start
        )


def gpu_path(
    work: Work, waits: Waits, since: int, until: int, pending: int = NONE
) -> Ranges:
    """Return the stretches in which GPU work is on the path.

    The name of each is its stack.

    The walk begins at `until`: on the CPU, or on the row `pending` of the work.
    """
    walk = _Walk(work, since)
    if pending != NONE:
        until = walk.follow(pending, until)
    waits = waits.take((waits.length > 0) & (waits.target != NONE))
    waits = waits.take(np.argsort(waits.start, kind="stable"))
    starts = waits.start.tolist()
    ends = waits.end.tolist()
    targets = waits.target.tolist()
    row = bisect_left(starts, until) - 1
    while row >= 0 and ends[row] > since:
        until = walk.follow(targets[row], min(until, ends[row]))
        row = bisect_left(starts, until, hi=row) - 1
    return walk.stretches()
