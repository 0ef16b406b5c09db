"""Connects a recorder to the interpreter: sys.monitoring from Python 3.12, a trace
function before.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

from syncprof.errors import Warn
from syncprof.runtime.tracing.kinds import IGNORED, WITH_LINES, CodeClass
from syncprof.runtime.tracing.recorder import Recorder
from syncprof.runtime.tracing.weak import ByIdentity

monitoring: Any = getattr(sys, "monitoring", None)
DISABLE = monitoring.DISABLE if monitoring else None
# In order of preference. 0 to 2 are meant for debuggers, coverage and cProfile, which
# may start after us.
TOOL_IDS = 4, 3, 5, 2


class MonitoringHook:
    """Each code object reports its first start.

    Only chosen ones report anything after that.
    """

    covers_all_threads = True

    def __init__(self, recorder: Recorder, warn: Warn) -> None:
        self._recorder = recorder
        self._warn = warn
        self._tool: int | None = None
        self._watched: ByIdentity[bool] = ByIdentity()

    def attach(self) -> None:
        free = (tool for tool in TOOL_IDS if monitoring.get_tool(tool) is None)
        self._tool = next(free, None)
        if self._tool is None:
            self._warn(
                "tracer-conflict",
                "other tools hold every sys.monitoring id, so no line is recorded",
            )
            return
        monitoring.use_tool_id(self._tool, "syncprof")
        events = monitoring.events
        for event, callback in self._callbacks().items():
            monitoring.register_callback(self._tool, event, callback)
        monitoring.set_events(
            self._tool,
            events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND,
        )
        self.reconsider()

    def _callbacks(self) -> dict[int, object]:
        events = monitoring.events
        recorder = self._recorder
        return {
            events.PY_START: recorder.on_start,
            events.PY_RESUME: recorder.on_resume,
            events.PY_THROW: recorder.on_throw,
            events.LINE: recorder.on_line,
            events.PY_RETURN: recorder.on_return,
            events.PY_YIELD: recorder.on_return,
            events.PY_UNWIND: recorder.on_unwind,
        }

    def watch(self, code: CodeType, found: CodeClass) -> None:
        """Ask for the events that this code needs.

        It never takes events away, since `found` may be stale by now. The recorder
        disables the lines that it does not want.
        """
        tool = self._tool
        if tool is None or not found.is_watched:
            return
        events = monitoring.events
        wanted = events.PY_RETURN | events.PY_YIELD
        if found.kind in WITH_LINES and not self._recorder.counting_only:
            wanted |= events.LINE
        self._watched.set(code, True)
        try:
            monitoring.set_local_events(
                tool, code, wanted | monitoring.get_local_events(tool, code)
            )
        except ValueError:
            if self._tool == tool:  # otherwise another thread has detached
                raise

    def watch_running(self, frame: FrameType, found: CodeClass) -> None:
        self.watch(frame.f_code, found)

    def reconsider(self) -> None:
        """Let code that was ignored so far be classified again."""
        monitoring.restart_events()

    def reach_new_threads(self) -> None:
        """Do nothing, since monitoring covers every thread by itself."""

    def check(self) -> None:
        """Do nothing, since no other tool can displace this one."""

    def suspended(self) -> AbstractContextManager[None]:
        return nullcontext()

    def detach(self) -> None:
        if self._tool is None:
            return
        tool = self._tool
        self._tool = None
        monitoring.set_events(tool, 0)
        for code in self._watched.objects():
            monitoring.set_local_events(tool, code, 0)
        for event in self._callbacks():
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
        self._watched = ByIdentity()


class TraceHook:
    """A thread has one trace function, so another tool's is chained to, or one of us
    goes without.
    """

    covers_all_threads = False

    def __init__(self, recorder: Recorder, warn: Warn) -> None:
        self._recorder = recorder
        self._warn = warn
        self._thread: threading.Thread | None = None
        self._is_suspended = False

    def attach(self) -> None:
        # A debugger sets and clears the trace function as it goes, which no chain
        # survives.
        other_tool = getattr(sys.gettrace(), "__self__", None)
        is_debugger = hasattr(other_tool, "set_continue")
        self._recorder.install(not is_debugger)
        if sys.gettrace() is self._recorder:
            self._thread = threading.current_thread()
        else:
            self._warn(
                "tracer-conflict",
                "another tool holds the trace function, so this thread is not recorded",
            )
        if threading.gettrace() is None:
            threading.settrace(self._recorder)
        else:
            self._warn(
                "tracer-conflict",
                "another tool traces new threads, so their lines are not recorded",
            )

    def watch(self, code: CodeType, found: CodeClass) -> None:
        """Do nothing, since the recorder switches line events on and off as each frame
        starts.
        """

    def watch_running(self, frame: FrameType, found: CodeClass) -> None:
        if found.kind == IGNORED:
            return
        if found.kind in WITH_LINES:
            frame.f_trace_lines = True
        if not self._recorder.is_native and frame.f_trace is None:
            frame.f_trace = self._recorder

    def reconsider(self) -> None:
        """Do nothing, since every call reaches the recorder anyway."""

    def reach_new_threads(self) -> None:
        """Trace the threads that are not traced yet.

        Threads that C++ starts, such as autograd's, do not go through
        threading.settrace.

        The Python recorder can reach only the thread that calls this.
        """
        if not self._is_suspended:
            self._recorder.install(False)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        is_alone = len(sys._current_frames()) == 1  # uninstalling reaches all threads
        is_ours = sys.gettrace() is self._recorder
        if not is_alone or not is_ours:
            yield
            return
        self._is_suspended = True
        self._recorder.uninstall()
        try:
            yield
        finally:
            self._is_suspended = False
            if self._recorder.active:
                self._recorder.install(True)

    def check(self) -> None:
        is_replaced = sys.gettrace() is not self._recorder and not self._is_suspended
        if self._thread is threading.current_thread() and is_replaced:
            self._warn(
                "tracer-conflict",
                "a debugger or another tool replaced the trace function; lines after that were not recorded",
            )

    def detach(self) -> None:
        self._thread = None
        if threading.gettrace() is self._recorder:
            threading.settrace(None)
        self._recorder.uninstall()
        frame: FrameType | None = sys._getframe()
        while frame:  # or a debugger that starts later would see no line of these
            frame.f_trace_lines = True
            if frame.f_trace is self._recorder:
                frame.f_trace = None
            frame = frame.f_back


def hook_for(recorder: Recorder, warn: Warn) -> MonitoringHook | TraceHook:
    return MonitoringHook(recorder, warn) if monitoring else TraceHook(recorder, warn)
