"""Each step's figures, in bounded memory: which are warm-up, which are slow, and the line behind those."""

from __future__ import annotations

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np

from syncprof.analysis.totals.budget import caught_up, main_stream
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Mask, Steps, Timeline, sums

FIRST_ROWS = 100  # always kept, since warm-up shows there
MAX_ROWS = 1000
SLOW_START = 1.5  # times the median step's host work
COMPILING_STEPS = (
    5  # a compile in one of the first few is warm-up, even after a quick step
)
# A slow step takes this many times the upper quartile, and enough longer to be more than the scheduler's doing.
SLOW_TIMES, SLOW_BY_NS = 2, 10_000_000
REMEMBERED_PACES, MAX_SLOW_STEPS = 200, 50


class StepRow(NamedTuple):
    host: float
    blocked: float | None
    gpu: float | None


class Slow(NamedTuple):
    excess: float
    number: int
    length: float
    stack: int


class Batch(NamedTuple):
    """The steps that end in one timeline. Lengths are of one step, where a row has several."""

    edges: Ints  # one more than there are rows
    numbers: Ints  # of each row's first step, and of the next
    host: Ints
    unblocked: Ints
    pace: Ints  # on the GPU's clock, so that a host that runs ahead makes no step look quick


class StepFigures:
    def __init__(self, start: int, first_number: int = 0) -> None:
        self.rows: dict[int, StepRow] = {}
        self.slow: list[Slow] = []
        self.count = first_number
        self._stride = 1
        self._paces: list[int] = []
        self._usual: Counter[int] = Counter()
        self.resume(start)

    def copy(self) -> StepFigures:
        duplicate = copy.copy(self)
        duplicate.rows, duplicate.slow = dict(self.rows), list(self.slow)
        return duplicate

    def resume(self, time: int) -> None:
        """A step begins here."""
        self.edge = self._gpu_edge = time
        self._open = np.zeros(
            4, np.int64
        )  # of the step under way: paused, blocked, GPU and unrecorded time

    def add(self, timeline: Timeline, steps: Steps) -> Batch:
        work, waits = timeline.work.take(timeline.launched_here), timeline.waits
        edges = np.maximum.accumulate(np.concatenate([[self.edge], steps.end]))
        bounds = np.clip(np.append(edges, timeline.end), timeline.start, timeline.end)

        def started(times: Ints, values: Ints) -> Ints:
            return np.bincount(
                np.searchsorted(bounds, times, side="right"), values, len(bounds) + 1
            )[1:-1]

        paused = np.diff(Coverage.of(timeline.pauses).until(bounds))
        unrecorded = (np.diff(bounds) - paused) * (timeline.mode == tl.UNRECORDED)
        parts = [
            paused,
            started(waits.called, waits.length),
            started(work.launched, work.length),
            unrecorded,
        ]
        table = np.stack(parts, axis=1).astype(np.int64)
        table[0] += self._open
        self._open, (paused, blocked, gpu, unrecorded) = (
            table[-1],
            table[:-1].T // steps.count,
        )
        gpu_edges = caught_up(timeline.work.take(main_stream(timeline.work)), edges)
        gpu_edges[0] = max(gpu_edges[0], self._gpu_edge)
        host, pace = (
            np.maximum(np.diff(times) // steps.count - paused, 0)
            for times in (edges, gpu_edges)
        )
        numbers = self.count + np.concatenate([[0], np.cumsum(steps.count)])
        self.edge, self._gpu_edge, self.count = (
            int(edges[-1]),
            int(gpu_edges[-1]),
            int(numbers[-1]),
        )
        while (self.count - FIRST_ROWS) // self._stride > MAX_ROWS - FIRST_ROWS - 1:
            self._stride *= 2
            self.rows = {
                n: row
                for n, row in self.rows.items()
                if n < FIRST_ROWS or n % self._stride == 0
            }
        kept = -(-numbers[:-1] // self._stride) * self._stride
        kept = np.where(numbers[:-1] < FIRST_ROWS, numbers[:-1], kept)
        for row in np.flatnonzero(kept < numbers[1:]).tolist():
            is_known = unrecorded[row] <= 0.02 * host[row]
            self.rows[int(kept[row])] = StepRow(
                int(host[row]),
                *((int(blocked[row]), int(gpu[row])) if is_known else (None, None)),
            )
        return Batch(edges, numbers, host, host - blocked, pace)

    def find_slow(self, timeline: Timeline, batch: Batch, first: int) -> Mask:
        """Among the batch's rows from `first` on."""
        self._paces = (self._paces + batch.pace[first:].tolist())[
            -max(REMEMBERED_PACES, len(batch.pace)) :
        ]
        is_slow = np.zeros(len(batch.pace), bool)
        if len(self._paces) < 5:
            return is_slow
        usual, upper = np.percentile(self._paces, (50, 75), method="lower")
        is_slow[first:] = batch.pace[first:] > max(
            SLOW_TIMES * upper, usual + SLOW_BY_NS
        )
        if len(ordinary := np.flatnonzero(~is_slow[first:]) + first) and (
            is_slow.any() or not self._usual
        ):
            row = ordinary[np.argmin(abs(batch.pace[ordinary] - usual))]
            self._usual = _own_times(
                timeline, int(batch.edges[row]), int(batch.edges[row + 1])
            )
        slowest = np.flatnonzero(is_slow)
        for row in slowest[np.argsort(-batch.pace[slowest])][:MAX_SLOW_STEPS].tolist():
            excess = (
                _own_times(timeline, int(batch.edges[row]), int(batch.edges[row + 1]))
                - self._usual
            )
            stack, length = (
                max(excess, key=excess.__getitem__, default=0),
                int(max(batch.pace[row], batch.host[row])),
            )
            self.slow.append(
                Slow(length - usual, int(batch.numbers[row]), length, stack)
            )
        self.slow = sorted(self.slow, reverse=True)[:MAX_SLOW_STEPS]
        return is_slow


def _own_times(timeline: Timeline, start: int, end: int) -> Counter[int]:
    """What each stack cost in one step: the longer of its host work and its GPU work."""
    step, host, gpu = (
        timeline.between(max(start, timeline.start), end),
        Counter[int](),
        Counter[int](),
    )
    work, waits = step.work.take(step.launched_here), step.waits
    for thread in set(step.lines) & set(work.thread.tolist()) or step.lines:
        stack_of, lengths = line_times(step, thread, ours_in(step, thread))
        host.update({stack: total for stack, total, _ in sums(lengths, stack_of)})
    host.subtract({stack: total for stack, total, _ in sums(waits.length, waits.stack)})
    gpu.update({stack: total for stack, total, _ in sums(work.length, work.stack)})
    return host | gpu


def count_warm_up(timeline: Timeline, batch: Batch, starts_clean: bool) -> int:
    """Leading rows that were slow on the host. Waits are left out: they say nothing of warm-up."""
    rows, count = len(batch.host), int(not starts_clean)
    if rows < 2:
        return count
    limit = SLOW_START * np.median(batch.unblocked[1:]) + 0.05 * np.median(batch.pace)
    most = min(rows // 2, FIRST_ROWS)
    compiling = np.diff(
        Coverage.of(timeline.named(timeline.overheads, "compile")).until(batch.edges)
    )
    compiled = np.flatnonzero(
        (2 * compiling > batch.host)[: min(COMPILING_STEPS, most)]
    )
    count = max(count, int(compiled.max(initial=-1)) + 1)
    while count < most and batch.unblocked[count] > limit:
        count += 1
    return count
