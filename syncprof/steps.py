"""Counts training steps from the best evidence there is, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

MARKED = ("trainer", "explicit", "optimizer")  # the first of these that is seen wins; failing all, calls count
FIRST_ROWS = 100  # always kept, since warm-up shows there
MAX_ROWS = 1000
PATIENCE = 16  # steps of other optimizers before the one being counted is taken to be retired


class StepSeries:
    """The steps of one source. A step runs from the end of the one before it."""

    def __init__(self, source: str, start: int, paused: int) -> None:
        self.source = source
        self.count = self.total_ns = 0
        self.rows: dict[int, int] = {}  # step: its host time
        self.edges = [start]  # of the steps that are still to be joined with GPU records
        self._paused, self._stride = paused, 1

    def end_step(self, time: int, paused: int) -> None:
        length = max(time - self.edges[-1] - (paused - self._paused), 0)
        if self.count < FIRST_ROWS or self.count % self._stride == 0:
            self.rows[self.count] = length
        if len(self.rows) > MAX_ROWS:
            self._stride *= 2
            self.rows = {n: ns for n, ns in self.rows.items() if n < FIRST_ROWS or n % self._stride == 0}
        self.count += 1
        self.total_ns += length
        self.edges.append(time)
        self._paused = paused

    def resume(self, time: int, paused: int) -> None:
        """Recording goes on after steps that were left out."""
        self.edges, self._paused = [time], paused

    def forget_before(self, time: int) -> None:
        passed = next((n for n, edge in enumerate(self.edges) if edge > time), len(self.edges))
        del self.edges[: max(passed - 1, 0)]

    @property
    def first_kept(self) -> int:
        return self.count + 1 - len(self.edges)


class Steps:
    def __init__(self, start: int, paused: int) -> None:
        self._start = start, paused
        self._series: dict[Hashable, StepSeries] = {}
        self._time_in_calls: Counter[Hashable] = Counter()
        self._optimizer: Hashable = None
        self._other_optimizer_steps = 0

    def note(self, source: str, key: Hashable, start: int, end: int, paused: int) -> None:
        """`key` is the function or the optimizer. Only calls have a start."""
        if source == "optimizer":
            self._other_optimizer_steps += 1
            if self._optimizer not in (None, key) and self._other_optimizer_steps <= PATIENCE:
                return
            self._optimizer, self._other_optimizer_steps = key, 0
        if source == "calls":
            if start < self._start[0] or any(marked in self._series for marked in MARKED):
                return
            self._time_in_calls[key] += end - start
        else:
            key = source
        if key not in self._series:
            self._series[key] = StepSeries(source, *((start, paused) if source == "calls" else self._start))
        self._series[key].end_step(end, paused)

    @property
    def best(self) -> StepSeries | None:
        for source in MARKED:
            if source in self._series:
                return self._series[source]
        # Of several outermost functions, the step is the one that the time goes to.
        key = max(self._series, key=self._time_in_calls.__getitem__, default=None)
        repeated = [k for k, series in self._series.items() if series.count > 1]
        runner_up = max(repeated, key=self._time_in_calls.__getitem__, default=None)
        if runner_up is not None and self._time_in_calls[runner_up] * 10 > self._time_in_calls[key]:
            key = runner_up
        return self._series.get(key)

    @property
    def count(self) -> int:
        best = self.best
        return best.count if best else 0

    def shorten_first(self, nanoseconds: int) -> None:
        """Count that much of the time so far as a pause."""
        self._start = self._start[0], self._start[1] - nanoseconds

    def resume(self, time: int, paused: int) -> None:
        self._start = time, paused
        for series in self._series.values():
            series.resume(time, paused)

    def forget_before(self, time: int) -> None:
        for series in self._series.values():
            series.forget_before(time)
