"""Assembles the recorder's logs and the probes' intervals into one timeline after another."""

from __future__ import annotations

from array import array
from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from syncprof.engine import Engine
    from syncprof.timeline import Timeline

HOST_ONLY_ENTRIES = 100_000  # without a GPU the log serves only for drawing, so a stretch is enough


class Chunks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._logs: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self.start = 0
        self.stopped_at = 0  # when a host-only log became full

    def restart(self, now: int) -> None:
        self._engine.recorder.take_logs()
        self._logs.clear()
        self.start, self.stopped_at = now, 0
        for intervals in self._engine.probes.intervals.values():
            intervals.clear()

    def _take_logs(self) -> None:
        for thread, log in self._engine.recorder.take_logs():
            self._logs[thread].frombytes(log)

    def bound_host_only_log(self, now: int) -> None:
        self._take_logs()
        intervals = sum(map(len, self._engine.probes.intervals.values()))
        if sum(map(len, self._logs.values())) // 2 + intervals > HOST_ONLY_ENTRIES:
            self._engine.recorder.logging, self.stopped_at = False, now

    def cut(self, end: int, now: int) -> Timeline:
        """The timeline up to `end`. What came after that stays for the next one."""
        import numpy as np

        from syncprof.timeline import Ranges, Spans, Timeline

        engine = self._engine
        self._take_logs()
        timeline = Timeline(self.start, max(end, self.start))
        for thread, log in list(self._logs.items()):
            times, nodes = np.array(log, np.int64).reshape(-1, 2).T
            taken = int(np.searchsorted(times, end, side="right"))
            del log[: 2 * max(taken - 1, 0)]
            distinct, inverse = np.unique(nodes[:taken], return_inverse=True)
            if distinct.any():
                stacks = np.array([engine.stack_of(node) for node in distinct.tolist()], np.int64)
                timeline.lines[thread] = Spans(times[:taken].copy(), stacks[inverse])
        tables = []
        for table, intervals in engine.probes.intervals.items():
            rows = [*intervals, *engine.probes.open_intervals(table, now)]
            tables.append(Ranges.from_rows([(*row[:3], timeline.names.add(row[3])) for row in rows if row[0] < end]))
            intervals[:] = [interval for interval in intervals if interval[1] > end]
        timeline.ranges, timeline.phases = tables
        self.start = timeline.end
        return timeline
