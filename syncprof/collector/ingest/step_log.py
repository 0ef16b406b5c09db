"""The steps of every candidate, until they have been settled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from syncprof.collector.ingest.rows import Rows
from syncprof.ipc import layout
from syncprof.model.timeline import Ints, Table


@dataclass
class StepRows(Table):
    """Each row is a step, or several very short ones."""

    key: Ints  # what counts as a step; see model/steps.py
    count: Ints
    busy_ns: Ints
    owner: Ints


class StepLog(Rows):
    def __init__(self) -> None:
        super().__init__(layout.STEP_WORDS)

    def between(self, start: int, end: int) -> StepRows:
        """Return those that end after `start` and up to `end`, in that order."""
        packed, starts, ends, busy_ns, owner = self.all.T
        steps = StepRows(
            starts, ends, packed >> 32, packed & 0xFFFFFFFF, busy_ns, owner
        )
        steps = steps.take((ends > start) & (ends <= end))
        return steps.take(np.argsort(steps.end, kind="stable"))

    def forget_before(self, time: int) -> None:
        _, _, ends, _, _ = self.all.T
        self.keep(ends > time)
