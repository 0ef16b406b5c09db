"""The steps of every candidate, until they have been settled."""

from __future__ import annotations

import numpy as np

from syncprof.collector.rows import Rows
from syncprof.ipc import layout
from syncprof.model.timeline import Ints


class StepLog(Rows):
    def __init__(self) -> None:
        super().__init__(layout.STEP_WORDS)

    def between(self, start: int, end: int) -> tuple[Ints, ...]:
        """The key, count, start, end, time and owner of the rows that end after `start`, up to `end`."""
        rows = self.all[(self.all[:, 2] > start) & (self.all[:, 2] <= end)]
        packed, *rest = rows[np.argsort(rows[:, 2], kind="stable")].T
        return packed >> 32, packed & 0xFFFFFFFF, *rest

    def forget_before(self, time: int) -> None:
        self.keep(self.all[:, 2] > time)
