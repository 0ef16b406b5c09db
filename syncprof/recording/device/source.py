"""What every source of GPU records does, and what it may use."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from syncprof.errors import Warn
from syncprof.recording import torch_internals
from syncprof.recording.activities import Activities
from syncprof.recording.guard import Guard
from syncprof.recording.lines.tracer import Tracer
from syncprof.recording.link import Link


class Surroundings(NamedTuple):
    tracer: Tracer
    link: Link
    guard: Guard
    warn: Warn
    activities: Activities
    pause: Callable[[], AbstractContextManager[None]]


class Source:
    """It tells the collector when each stretch of its recording begins and ends. Any method may raise Unavailable."""

    name = ""
    holds_cupti = False
    boundary_ns = -1  # on_boundary is called after lines that took this long; -1 for never

    def __init__(self, around: Surroundings) -> None:
        self._around, self._send = around, around.link.send

    def start(self) -> None:
        raise NotImplementedError

    def tick(self, now: int) -> None:
        """Every 20 ms or so, while the program runs Python and captures no graph."""

    def catch_up(self, patience_s: float) -> None:
        """Send the records of all that has been launched, as far as the GPU finishes it in that time."""
        raise NotImplementedError

    def resume(self) -> None:
        """Recording goes on after catching up."""

    def stop(self) -> None:
        """Without waiting."""
        raise NotImplementedError

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        """A line has ended."""

    def mark(self, tag: str) -> None:
        """The stream is about to change, or a phase or range begins or ends."""

    def on_empty_cache(self, entering: bool) -> None:
        """It may wait for the GPU unannounced."""

    def _begin_stretch(self, **details: object) -> None:
        """Work that is pending now will have no record."""
        self._send(
            "stretch", time.monotonic_ns(), self.name, {"was_busy": not torch_internals.has_drained(), **details}
        )

    def _end_stretch(self, time_ns: int = 0) -> None:
        self._send("stretch", time_ns or time.monotonic_ns(), "", {})


def wait_until(is_done: Callable[[], bool], patience_s: float) -> bool:
    """Polling, not a sync: pending work may be a collective that waits for this very program."""
    deadline, nap = time.monotonic() + patience_s, 0.0002
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(nap)
        nap = min(2 * nap, 0.01)
    return True
