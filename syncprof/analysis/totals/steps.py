"""Each step's figures, in bounded memory: which are warm-up, which are slow, and the
line behind those.
"""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from syncprof.analysis.activities.division import Inputs
from syncprof.analysis.path.budget import caught_up, main_stream
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Mask, Steps, Timeline, sums

FIRST_ROWS = 100  # always kept, since warm-up shows there
MAX_ROWS = 1000
MAX_UNRECORDED_SHARE = 0.02  # of a step that still gets GPU figures
MIN_PACES = 5  # before any step is called slow
# A slow step takes this many times the upper quartile, and enough longer to be more
# than the scheduler's doing.
SLOW_TIMES = 2
SLOW_BY_NS = 10_000_000
REMEMBERED_PACES = 200
MAX_SLOW_STEPS = 50


class StepRow(NamedTuple):
    host: float
    blocked: float | None
    gpu: float | None
    items: int


class Slow(NamedTuple):
    excess: float
    number: int
    length: float
    stack: int


class Batch(NamedTuple):
    """The steps that end in one timeline.

    Lengths are of one step, where a row has several.
    """

    edges: Ints  # one more than there are rows
    numbers: Ints  # of each row's first step, and of the next
    host: Ints
    unblocked: Ints
    items: Ints  # 0 where they are unknown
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
        duplicate.rows = dict(self.rows)
        duplicate.slow = list(self.slow)
        return duplicate

    def resume(self, time: int) -> None:
        """Begin a step here."""
        self.edge = time
        self._gpu_edge = time
        # Of the step under way: paused, blocked, GPU and unrecorded time.
        self._open = np.zeros(4, np.int64)
        self._open_items = 0

    def _parts(self, timeline: Timeline, edges: Ints) -> Ints:
        """Return each step's paused, blocked, GPU and unrecorded time, and keep the
        open step's.
        """
        work = timeline.work.take(timeline.launched_here)
        waits = timeline.waits
        bounds = np.clip(np.append(edges, timeline.end), timeline.start, timeline.end)

        def by_step(times: Ints, values: Ints) -> Ints:
            steps = np.searchsorted(bounds, times, side="right")
            return np.bincount(steps, values, len(bounds) + 1)[1:-1]

        paused = np.diff(Coverage.of(timeline.pauses).until(bounds))
        blocked = by_step(waits.called, waits.length)
        gpu = by_step(work.launched, work.length)
        unrecorded = np.zeros_like(paused)
        if timeline.mode == tl.UNRECORDED:
            unrecorded = np.diff(bounds) - paused
        table = np.stack([paused, blocked, gpu, unrecorded], axis=1).astype(np.int64)
        table[0] += self._open
        self._open = table[-1]
        return table[:-1].T

    def _thin_out_rows(self) -> None:
        while (self.count - FIRST_ROWS) // self._stride >= MAX_ROWS - FIRST_ROWS:
            self._stride *= 2
            self.rows = {
                number: row
                for number, row in self.rows.items()
                if number < FIRST_ROWS or number % self._stride == 0
            }

    def edges_of(self, steps: Steps) -> Ints:
        return np.maximum.accumulate(np.concatenate([[self.edge], steps.end]))

    def _items(self, inputs: Inputs, edges: Ints) -> Ints:
        """Return each row's items, and keep those of the open step."""
        rows = np.maximum(np.searchsorted(edges, inputs.end) - 1, 0)
        is_in_steps = inputs.end > edges[0]
        items = np.bincount(rows, inputs.items * is_in_steps, len(edges)).astype(
            np.int64
        )
        items[0] += self._open_items
        self._open_items = int(items[-1])
        return items[:-1]

    def add(self, timeline: Timeline, steps: Steps, inputs: Inputs) -> Batch:
        edges = self.edges_of(steps)
        items = self._items(inputs, edges) // steps.count
        paused, blocked, gpu, unrecorded = self._parts(timeline, edges) // steps.count
        gpu_edges = caught_up(timeline.work.take(main_stream(timeline.work)), edges)
        gpu_edges[0] = max(gpu_edges[0], self._gpu_edge)
        host = np.maximum(np.diff(edges) // steps.count - paused, 0)
        pace = np.maximum(np.diff(gpu_edges) // steps.count - paused, 0)
        numbers = self.count + np.concatenate([[0], np.cumsum(steps.count)])
        self.edge = int(edges[-1])
        self._gpu_edge = int(gpu_edges[-1])
        self.count = int(numbers[-1])

        self._thin_out_rows()
        firsts = numbers[:-1]
        next_multiples = (firsts + self._stride - 1) // self._stride * self._stride
        kept = np.where(firsts < FIRST_ROWS, firsts, next_multiples)
        for row in np.flatnonzero(kept < numbers[1:]).tolist():
            figures = StepRow(
                int(host[row]), int(blocked[row]), int(gpu[row]), int(items[row])
            )
            if unrecorded[row] > MAX_UNRECORDED_SHARE * host[row]:
                figures = figures._replace(blocked=None, gpu=None)
            self.rows[int(kept[row])] = figures
        return Batch(edges, numbers, host, host - blocked, items, pace)

    def find_slow(self, timeline: Timeline, batch: Batch, first: int) -> Mask:
        """Return which of the batch's rows from `first` on are slow, and note the line
        behind each.
        """
        remembered = max(REMEMBERED_PACES, len(batch.pace))
        self._paces = (self._paces + batch.pace[first:].tolist())[-remembered:]
        is_slow = np.zeros(len(batch.pace), bool)
        if len(self._paces) < MIN_PACES:
            return is_slow
        usual, upper = np.percentile(self._paces, (50, 75), method="lower")
        limit = max(SLOW_TIMES * upper, usual + SLOW_BY_NS)
        # A step with a larger input may take that much longer.
        expected = usual * _relative_sizes(batch.items[first:])
        is_slow[first:] = batch.pace[first:] > np.maximum(limit, SLOW_TIMES * expected)

        def times_in(row: int) -> Counter[int]:
            return _own_times(
                timeline, int(batch.edges[row]), int(batch.edges[row + 1])
            )

        ordinary = first + np.flatnonzero(~is_slow[first:])
        if len(ordinary) and (is_slow.any() or not self._usual):
            self._usual = times_in(
                ordinary[np.argmin(abs(batch.pace[ordinary] - usual))]
            )
        slow_rows = np.flatnonzero(is_slow)
        for row in slow_rows[np.argsort(-batch.pace[slow_rows])][
            :MAX_SLOW_STEPS
        ].tolist():
            excess = times_in(row) - self._usual
            stack = max(excess, key=excess.__getitem__, default=0)
            length = int(max(batch.pace[row], batch.host[row]))
            self.slow.append(
                Slow(length - usual, int(batch.numbers[row]), length, stack)
            )
        self.slow = sorted(self.slow, reverse=True)[:MAX_SLOW_STEPS]
        return is_slow


def _relative_sizes(items: Ints) -> Any:
    known = items[items > 0]
    return items / np.median(known) if len(known) else np.zeros(len(items))


def _own_times(timeline: Timeline, start: int, end: int) -> Counter[int]:
    """Return what each stack cost in one step: the longer of its host work and its GPU
    work.
    """
    step = timeline.between(max(start, timeline.start), end)
    host = Counter[int]()
    gpu = Counter[int]()
    work = step.work.take(step.launched_here)
    waits = step.waits
    for thread in set(step.lines) & set(work.thread.tolist()) or step.lines:
        stack_of, lengths = line_times(step, thread, ours_in(step, thread))
        host.update({stack: total for stack, total, _ in sums(lengths, stack_of)})
    host.subtract({stack: total for stack, total, _ in sums(waits.length, waits.stack)})
    gpu.update({stack: total for stack, total, _ in sums(work.length, work.stack)})
    return host | gpu
