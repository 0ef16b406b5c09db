"""A growing table of integers, from which old rows are dropped."""

from __future__ import annotations

from typing import Any

import numpy as np

from syncprof.model.timeline import Ints, Mask


class Rows:
    def __init__(self, width: int) -> None:
        self._width = width
        self._count = 0
        self._parts = [np.zeros((0, width), np.int64)]

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Any) -> Ints:
        """Add bytes, tuples or an array, and return them as an array."""
        if isinstance(rows, bytes):
            rows = np.frombuffer(rows, np.int64)
        array = np.asarray(rows, np.int64).reshape(-1, self._width)
        if len(array):
            self._parts.append(array)
            self._count += len(array)
        return array

    @property
    def all(self) -> Ints:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    def keep(self, chosen: Mask) -> None:
        self._parts = [self.all[chosen]]
        self._count = len(self._parts[0])
