"""What every source of GPU records does, and what it may use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from syncprof.errors import Warn
from syncprof.runtime import torch_internals
from syncprof.runtime.activities import Activities
from syncprof.runtime.collector_client import CollectorClient
from syncprof.runtime.error_guard import ErrorGuard
from syncprof.runtime.tracing.tracer import Tracer
from syncprof.unpatched import monotonic_ns, sleep


class GpuContext(NamedTuple):
    tracer: Tracer
    client: CollectorClient
    guard: ErrorGuard
    warn: Warn
    activities: Activities
    pause: Callable[[], AbstractContextManager[None]]
    may_log_operators_here: Callable[[], bool]


class GpuBackend:
    """It tells the collector when each stretch of its recording begins and ends. Any method may raise Unavailable."""

    name = ""
    holds_cupti = False
    boundary_ns = (
        -1
    )  # on_boundary is called after lines that took this long; -1 for never

    def __init__(self, context: GpuContext) -> None:
        self._context, self._send = context, context.client.send

    def start(self) -> None:
        raise NotImplementedError

    def tick(self, now: int) -> None:
        """Every 20 ms or so, while the program runs Python and captures no graph."""

    def catch_up(self, timeout_s: float) -> None:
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
            "stretch",
            monotonic_ns(),
            self.name,
            {"was_busy": not torch_internals.has_drained(), **details},
        )

    def _end_stretch(self, time_ns: int = 0) -> None:
        self._send("stretch", time_ns or monotonic_ns(), "", {})


def wait_until(is_done: Callable[[], bool], timeout_s: float) -> bool:
    """Polling, not a sync: pending work may be a collective that waits for this very program."""
    deadline = monotonic_ns() + timeout_s * 1e9
    nap = 0.0002
    while not is_done():
        if monotonic_ns() >= deadline:
            return False
        sleep(nap)
        nap = min(2 * nap, 0.01)
    return True
