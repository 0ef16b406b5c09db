"""Samples torch's operators, with their shapes and autograd's sequence numbers.

One step's worth ties backward kernels to forward lines, and gives each line's
arithmetic. A sample runs from the end of one backward pass to the end of the next, or
without any, over one forward pass.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from syncprof.ipc import layout
from syncprof.ipc.messages import OperatorSample
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.unpatched import ThreadLocal, get_ident, monotonic_ns, time_ns

SPACING = 8  # a sample follows the 1st pass, the 8th, the 64th...
MAX_FORWARDS = 64  # in one sample; gradients may be accumulated, but an evaluation must not be logged whole
LONGEST_NS = 20_000_000_000
ROTATION_NS = 500_000_000
ROW_BYTES = 5 * 8
FREE_OPERATORS = 200_000  # with --ops, all are logged until there have been this many


def _clock_offset(threads: list[list[Any]]) -> int:
    """Return what to add to the log's times.

    Its clock is the wall clock in some builds, and ours in others.
    """
    first = next((events[0] for events in threads if events), None)
    if first is None:
        return 0
    logged = first.start_us() * 1000
    if abs(logged - time_ns()) < abs(logged - monotonic_ns()):
        return monotonic_ns() - time_ns()
    return 0


def _rows(threads: list[list[Any]]) -> tuple[bytes, list[tuple[str, Any]]]:
    """Turn torch's log into an OperatorSample's rows and operators."""
    offset = _clock_offset(threads)
    rows = array("q")
    operators: dict[tuple[str, Any], int] = {}
    for events in threads:
        opened: dict[float, tuple[int, int, int]] = {}
        thread = 0  # one of autograd's
        if events and events[0].name() == "__start_profile":
            thread = get_ident() & 0xFFFFFFFF
        for event in events:
            kind = event.kind()
            time = int(event.start_us() * 1000) + offset
            if kind == "push":
                operator = event.name(), tuple(map(tuple, event.shapes()))
                number = operators.setdefault(operator, len(operators))
                opened[event.handle()] = time, number, event.sequence_nr()
            elif kind == "pop" and event.handle() in opened:
                start, number, sequence = opened.pop(event.handle())
                rows.extend((start, time, thread, number, sequence))
    return rows.tobytes(), list(operators)


def _is_power(count: int) -> bool:
    power = SPACING
    while power < count:
        power *= SPACING
    return power == count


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
        self._owner = 0
        self._opened_at = 0
        self._forwards = 0
        self._operators = 0

    @property
    def _is_unbroken(self) -> bool:
        return self.logs_all and self._operators < FREE_OPERATORS

    def _may_switch(self) -> bool:
        """Tell whether the log can be started or stopped here.

        The log belongs to a thread, and to the level of torch's state at which it
        began.
        """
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
            # torch complains of a log whose thread has ended, and a new thread may get
            # its id.
            _thread_storage.closer = _AtThreadExit(
                self._context.guard(lambda: self.close(keeps=False))
            )
            self._counters = self._context.client.shared.counters()
            torch_internals.start_operator_log()
            self._owner = get_ident()
            self._opened_at = monotonic_ns()
            self._forwards = 0

    def close(self, *, keeps: bool = True) -> None:
        if self._owner != get_ident():
            return
        with self._context.pause():
            self._owner = 0
            now = monotonic_ns()
            threads = torch_internals.stop_operator_log()
            if not keeps and not self.logs_all:
                return
            rows, operators = _rows(threads)
            self._operators += len(rows) // ROW_BYTES
            sample = OperatorSample(
                start=self._opened_at,
                end=now,
                rows=rows,
                operators=operators,
                counters_before=self._counters,
                counters_after=self._context.client.shared.counters(),
            )
            self._context.client.send(sample)

    def on_pass(self, is_backward: bool) -> None:
        """End a sample and begin the next, where this pass is the place for that."""
        self._passes[is_backward] += 1
        if not is_backward:
            self._forwards += 1
        is_training = self._passes[True] > 0
        ends_step = is_backward == is_training
        if not ends_step and self._forwards < MAX_FORWARDS:
            return
        if not self._may_switch():
            return
        count = self._passes[is_backward]
        is_first_backward = is_backward and count == 1
        self.close(keeps=ends_step and not is_first_backward)
        # The first forward pass may yet be followed by a backward one.
        is_first_step = count == (1 if is_backward else 2)
        if self._is_unbroken or (ends_step and (is_first_step or _is_power(count))):
            self.open()

    def tick(self, now: int) -> None:
        limit = ROTATION_NS if self.logs_all and not self._passes[True] else LONGEST_NS
        if self._owner and now - self._opened_at > limit and self._may_switch():
            self.close(keeps=False)
        if self._is_unbroken:
            self.open()
