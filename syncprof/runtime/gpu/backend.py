"""What every GPU backend does, and what it may use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple

from syncprof.errors import Warn
from syncprof.ipc.backends import Backend
from syncprof.ipc.messages import SegmentBegan, SegmentEnded
from syncprof.runtime import torch_internals
from syncprof.runtime.activities import Activities
from syncprof.runtime.collector_client import CollectorClient
from syncprof.runtime.error_guard import ErrorGuard
from syncprof.runtime.torch_internals import Unavailable
from syncprof.runtime.tracing.tracer import Tracer
from syncprof.unpatched import monotonic_ns, sleep

NO_BOUNDARIES = -1


class CuptiHeld(Unavailable):
    """Another tool has CUPTI, so no backend that uses it can work."""


class ProgramProfiles(CuptiHeld):
    """That tool is the program's own torch.profiler."""


class CuptiStopped(CuptiHeld):
    """It worked, and no longer does."""


class Needs(NamedTuple):
    """What the sessions ask of a backend."""

    may_skip_time: bool  # to keep its own cost down
    is_gate: bool  # no sync may be missed


class GpuContext(NamedTuple):
    tracer: Tracer
    client: CollectorClient
    guard: ErrorGuard
    warn: Warn
    activities: Activities
    pause: Callable[[], AbstractContextManager[None]]
    may_log_operators_here: Callable[[], bool]


class GpuBackend:
    """Records the GPU in segments, and tells the collector where each begins and ends.

    Any method may raise Unavailable.
    """

    spec: ClassVar[Backend]
    # on_boundary() is called after each line that took this long, or never.
    boundary_ns = NO_BOUNDARIES

    @classmethod
    def why_unusable(cls) -> str:
        """Return what rules it out in this process before it is tried, if anything."""
        return ""

    def __init__(self, context: GpuContext, needs: Needs) -> None:
        self._context = context
        self._send = context.client.send

    def start(self) -> None:
        raise NotImplementedError

    def tick(self, now: int) -> None:
        """Do periodic work, every 20 ms or so, while the program runs Python and
        captures no graph.
        """

    def catch_up(self, timeout_s: float) -> None:
        """Send the records of all that has been launched, as far as the GPU finishes it
        in that time.
        """
        raise NotImplementedError

    def resume(self) -> None:
        """Go on recording after catching up."""

    def stop(self) -> None:
        """Stop without waiting."""
        raise NotImplementedError

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        """Note that a line has ended."""

    def mark(self, tag: str) -> None:
        """Note that the stream is about to change, or that a phase or range begins or
        ends.
        """

    def on_empty_cache(self, entering: bool) -> None:
        """Prepare for empty_cache(), which may wait for the GPU unannounced."""

    def _begin_segment(self) -> None:
        now = monotonic_ns()
        was_busy = not torch_internals.has_drained()
        self._send(SegmentBegan(now, self.spec.name, was_busy))

    def _end_segment(self, time_ns: int = 0) -> None:
        self._send(SegmentEnded(time_ns or monotonic_ns()))


def wait_until(is_done: Callable[[], bool], timeout_s: float) -> bool:
    """Wait by polling.

    A sync could hang: pending work may be a collective that waits for this very
    program.
    """
    deadline = monotonic_ns() + timeout_s * 1e9
    nap = 0.0002
    while not is_done():
        if monotonic_ns() >= deadline:
            return False
        sleep(nap)
        nap = min(2 * nap, 0.01)
    return True


def check_no_profiler_is_prepared() -> None:
    if torch_internals.program_has_prepared_a_profiler():
        raise ProgramProfiles("the program runs its own torch.profiler")
