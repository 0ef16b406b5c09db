"""Samples torch's operators, with their shapes and autograd's sequence numbers.

One step's worth ties backward kernels to forward lines, and gives each line's arithmetic. A sample
runs from the end of one backward pass to the end of the next, or without any, over one forward pass.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from syncprof.ipc import layout
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.unpatched import ThreadLocal, get_ident, monotonic_ns, time_ns

SPACING = 8  # a sample follows the 1st pass, the 8th, the 64th...
MOST_FORWARDS = 64  # in one sample; gradients may be accumulated, but an evaluation must not be logged whole
LONGEST_NS, ROTATION_NS = 20_000_000_000, 500_000_000
FREE_OPERATORS = 200_000  # with --ops, all are logged until there have been this many


def _rows(threads: list[list[Any]], offset: int) -> tuple[bytes, list[tuple[str, Any]]]:
    """Rows of start, end, thread, what, sequence number. A thread of 0 is one of autograd's."""
    rows, known = array("q"), dict[tuple[str, Any], int]()
    for events in threads:
        opened: dict[float, tuple[int, int, int]] = {}
        thread = (
            get_ident() & 0xFFFFFFFF
            if any(event.name() == "__start_profile" for event in events[:1])
            else 0
        )
        for event in events:
            kind, at = event.kind(), int(event.start_us() * 1000) + offset
            if kind == "push":
                what = event.name(), tuple(map(tuple, event.shapes()))
                opened[event.handle()] = (
                    at,
                    known.setdefault(what, len(known)),
                    event.sequence_nr(),
                )
            elif kind == "pop" and (begun := opened.pop(event.handle(), None)):
                rows.extend((begun[0], at, thread, *begun[1:]))
    return rows.tobytes(), list(known)


class _AtThreadExit:
    """Kept in a thread's local storage, which the thread itself clears as it ends."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


_thread_storage = ThreadLocal()


class OperatorSampler:
    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self.logs_all = False
        self._counters = b""
        self._passes = {False: 0, True: 0}
        self._owner = self._opened_at = self._forwards = self._operators = 0

    @property
    def _is_unbroken(self) -> bool:
        return self.logs_all and self._operators < FREE_OPERATORS

    def _may_switch(self) -> bool:
        """The log belongs to a thread, and to the level of torch's state at which it began."""
        activities = self._context.activities
        is_nested = (
            activities.is_in(layout.FORWARD, layout.BACKWARD, layout.COMPILE)
            or activities.backward_caller()
        )
        return (
            self._owner in (0, get_ident())
            and not is_nested
            and not activities.is_capturing
        )

    def open(self) -> None:
        if (
            self._owner
            or not self._may_switch()
            or not self._context.may_log_operators_here()
        ):
            return
        if not torch_internals.torch().autograd._profiler_enabled():
            # torch complains of a log whose thread has ended, and a new thread may get its id.
            _thread_storage.closer = _AtThreadExit(
                self._context.guard(lambda: self.close(keeps=False))
            )
            self._counters = self._context.client.shared.counters()
            torch_internals.start_operator_log()
            self._owner, self._opened_at, self._forwards = (
                get_ident(),
                monotonic_ns(),
                0,
            )

    def close(self, keeps: bool = True) -> None:
        if self._owner != get_ident():
            return
        with self._context.pause():
            self._owner, now = 0, monotonic_ns()
            threads = torch_internals.stop_operator_log()
            if keeps or self.logs_all:
                marked = [
                    event.start_us() * 1000
                    for events in threads
                    for event in events[:1]
                ]
                # Its clock is the wall clock in some builds, and ours in others.
                is_wall = bool(marked) and abs(marked[0] - time_ns()) < abs(
                    marked[0] - now
                )
                rows, known = _rows(
                    threads, monotonic_ns() - time_ns() if is_wall else 0
                )
                self._operators += len(rows) // 40
                self._context.client.send(
                    "operators",
                    self._opened_at,
                    now,
                    rows,
                    known,
                    self._counters,
                    self._context.client.shared.counters(),
                )

    def on_pass(self, is_backward: bool) -> None:
        self._passes[is_backward] += 1
        self._forwards += not is_backward
        is_training, count = self._passes[True] > 0, self._passes[is_backward]
        if (
            is_backward != is_training and self._forwards < MOST_FORWARDS
        ) or not self._may_switch():
            return
        self.close(keeps=is_backward == is_training and (count > 1 or not is_backward))
        while count % SPACING == 0:
            count //= SPACING
        is_first = self._passes[is_backward] == (1 if is_backward else 2)
        if self._is_unbroken or (
            is_backward == is_training
            and (is_first or count == 1 < self._passes[is_backward])
        ):
            self.open()

    def tick(self, now: int) -> None:
        limit = ROTATION_NS if self.logs_all and not self._passes[True] else LONGEST_NS
        if self._owner and now - self._opened_at > limit and self._may_switch():
            self.close(keeps=False)
        if self._is_unbroken:
            self.open()
