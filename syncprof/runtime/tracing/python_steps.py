"""Sends the Python recorder's steps.

Those that do not fit wait, and go several to a row.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from syncprof.ipc.ring import Ring
from syncprof.unpatched import RLock

_ROW = struct.Struct("5q")


class _Steps(NamedTuple):
    number: int
    start: int
    end: int
    busy_ns: int


class StepSender:
    def __init__(self, view: memoryview) -> None:
        self._ring = Ring(view)
        self._lock = RLock()
        self._pending: dict[tuple[int, int], _Steps] = {}  # by key and owner

    def add(self, key: int, start: int, end: int, owner: int) -> None:
        with self._lock:
            earlier = self._pending.get((key, owner), _Steps(0, start, start, 0))
            self._pending[key, owner] = _Steps(
                number=earlier.number + 1,
                start=earlier.start,
                end=end,
                busy_ns=earlier.busy_ns + end - start,
            )
        self.send()

    def send(self) -> None:
        with self._lock:
            for (key, owner), steps in list(self._pending.items()):
                row = _ROW.pack(
                    key << 32 | steps.number,
                    steps.start,
                    steps.end,
                    steps.busy_ns,
                    owner,
                )
                if self._ring.put(row):
                    self._pending.pop((key, owner), None)
