"""Marks what threads and tasks wait for: each other, or work to arrive."""

from __future__ import annotations

from collections.abc import Callable
from opcode import opname
from types import FrameType

from syncprof.ipc import layout
from syncprof.runtime.activities import Activities
from syncprof.runtime.probe_table import Probe
from syncprof.runtime.tracing.selection import first_offset

# The loops of asyncio and socketserver. Others use a selector to wait for a process.
_SERVER_LOOPS = "_run_once", "serve_forever", "handle_request"
_SUSPENDING = "YIELD_VALUE", "YIELD_FROM", "RESUME"


def _is_suspended(frame: FrameType) -> bool:
    """Tell whether a coroutine is left at an await.

    Python 3.10 has stepped back by one instruction there, and 3.13 has gone on by one.
    """
    instructions = frame.f_code.co_code
    this = opname[instructions[frame.f_lasti]]
    following = instructions[frame.f_lasti + 2 : frame.f_lasti + 3]
    return this in _SUSPENDING or any(opname[op] == "YIELD_FROM" for op in following)


class WaitingProbes:
    def __init__(
        self, activities: Activities, mark: Callable[[int, int], None]
    ) -> None:
        self._activities = activities
        self._mark = mark
        self.handlers: dict[int, Callable[[bool, FrameType], None]] = {
            Probe.CONDITION_WAIT: self._on_condition_wait,
            Probe.NOTIFY: self._on_notify,
            Probe.JOIN: self._on_join,
            Probe.SELECT: self._on_select,
            Probe.ACCEPT: self._on_accept,
            Probe.QUEUE_GET: self._on_queue_get,
            Probe.TASK: self._on_task,
        }

    def _mark_numbered(self, activity: int, number: int, entering: bool) -> None:
        self._mark(activity, number if entering else -number)

    def _on_condition_wait(self, entering: bool, frame: FrameType) -> None:
        number = id(frame.f_locals["self"])
        self._mark_numbered(layout.CONDITION_WAIT, number, entering)

    def _on_notify(self, entering: bool, frame: FrameType) -> None:
        if entering:
            condition = frame.f_locals["self"]
            if getattr(condition, "_waiters", None):
                self._mark(layout.NOTIFY, id(condition))

    def _on_join(self, entering: bool, frame: FrameType) -> None:
        ident = (getattr(frame.f_locals["self"], "_ident", None) or 0) & 0xFFFFFFFF
        if ident:
            self._mark_numbered(layout.JOIN, ident, entering)

    def _wait_for_work(self, source: int, entering: bool) -> None:
        if not self._activities.is_in(layout.DATA, layout.FORWARD):
            self._mark_numbered(layout.WAIT_FOR_WORK, source, entering)

    def _on_select(self, entering: bool, frame: FrameType) -> None:
        if frame.f_back and frame.f_back.f_code.co_name in _SERVER_LOOPS:
            self._wait_for_work(layout.ON_NETWORK, entering)

    def _on_accept(self, entering: bool, frame: FrameType) -> None:
        self._wait_for_work(layout.ON_NETWORK, entering)

    def _on_queue_get(self, entering: bool, frame: FrameType) -> None:
        self._wait_for_work(layout.ON_QUEUE, entering)

    def _on_task(self, entering: bool, frame: FrameType) -> None:
        if entering and frame.f_lasti <= first_offset(frame.f_code):
            self._mark(layout.TASK, id(frame))
        elif not entering and not _is_suspended(frame):
            self._mark(layout.TASK, -id(frame))
