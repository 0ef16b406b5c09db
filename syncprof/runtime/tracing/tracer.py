"""Joins a recorder to the interpreter and to the choice of code."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from opcode import opname
from types import CodeType, FrameType
from typing import Any, NamedTuple

from syncprof.errors import Warn
from syncprof.ipc import layout
from syncprof.ipc.layout import MODULE_CODE, Shared
from syncprof.ipc.messages import Send
from syncprof.runtime import torch_internals
from syncprof.runtime.error_guard import ErrorGuard
from syncprof.runtime.tracing.calibration import calibrate
from syncprof.runtime.tracing.hook import DISABLE, hook_for
from syncprof.runtime.tracing.kinds import (
    BODY,
    FUNCTION,
    IGNORED,
    MODULE,
    UNRECORDED,
    CodeClass,
)
from syncprof.runtime.tracing.libraries import Libraries
from syncprof.runtime.tracing.modules import Modules
from syncprof.runtime.tracing.recorder import (
    Callbacks,
    RunningFrame,
    create_recorder,
)
from syncprof.runtime.tracing.selection import Selection, first_offset
from syncprof.runtime.tracing.weak import ByIdentity
from syncprof.unpatched import get_ident


class Listeners(NamedTuple):
    probe_number: Callable[[CodeType, FrameType], int]
    on_probe: Callable[[int, bool, FrameType], None]
    on_tick: Callable[[], None]
    on_boundary: Callable[[int, int, bool, int], None]
    on_call: Callable[[int, int], None]
    owner_number: Callable[[], int]
    owner_variable: ContextVar[Any]
    may_learn: Callable[[], bool]


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers.

    In a child that multiprocessing has forked, those beyond its launch are the
    parent's, and never go on.
    """
    while frame:
        code = frame.f_code
        if code.co_name == "_launch" and code.co_filename.endswith("popen_fork.py"):
            return
        yield frame
        frame = frame.f_back


def modules_being_called(frame: FrameType | None) -> list[Any]:
    """Return the nn.Modules whose calls are under way, innermost first."""
    code = torch_internals.module_call_code()
    return [at.f_locals["self"] for at in _outwards(frame) if at.f_code is code]


def _is_starting_or_ending(frame: FrameType) -> bool:
    """Tell whether the frame is at its first instruction or at a return, as one that
    has called us may be.
    """
    if frame.f_lasti < 0:
        return True
    instruction = opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction in ("RESUME", "RETURN_VALUE", "RETURN_CONST")


class Tracer:
    def __init__(
        self,
        shared: Shared,
        send: Send,
        guard: ErrorGuard,
        warn: Warn,
        listeners: Listeners,
    ) -> None:
        self.selection = Selection(send)
        self.modules = Modules(send)
        self.is_attached = False
        self._shared = shared
        self._listeners = listeners
        self._libraries = Libraries(self.selection)
        self._records_modules = True
        self._around_steps: ByIdentity[bool] = ByIdentity()
        callbacks = Callbacks(
            classify=guard(self._classify, UNRECORDED),
            on_probe=guard(listeners.on_probe),
            on_tick=guard(listeners.on_tick),
            on_boundary=guard(listeners.on_boundary),
            on_call=guard(listeners.on_call),
            on_module=guard(self._on_module, 0),
            owner_number=guard(listeners.owner_number, 0),
            module_numbers=self.modules.numbers,
            owner_variable=listeners.owner_variable,
            disable=DISABLE,
        )
        self.recorder = create_recorder(callbacks, shared)
        calibrate(self.recorder)
        self.hook = hook_for(self.recorder, warn)
        # Only C has this: a Ctrl-C that lands in a Python callback of the garbage
        # collector is lost.
        self._on_gc = getattr(self.recorder, "on_gc", None)

    def attach(self, counting_only: bool) -> None:
        recorder = self.recorder
        is_unchanged = self.is_attached and counting_only == recorder.counting_only
        if recorder.failed_at or is_unchanged:
            return
        recorder.counting_only = counting_only
        recorder.forget_codes()
        if self.is_attached:
            self.hook.reconsider()
        else:
            self.hook.attach()
            if self._on_gc:
                gc.callbacks.append(self._on_gc)
        self.is_attached = True
        recorder.active = True
        recorder.reset()
        self.adopt_running_frames()
        self._reach_running_threads()

    def detach(self, is_forked: bool = False) -> None:
        if self.is_attached:
            self.is_attached = False
            self.recorder.active = False
            if not is_forked:
                self.recorder.reset()
            self.hook.detach()
            if self._on_gc in gc.callbacks:
                gc.callbacks.remove(self._on_gc)

    def reselect(self, codes: list[CodeType] | None = None) -> None:
        """Classify these codes again, or without any, all."""
        if not self.recorder.active or codes == []:
            return
        if codes is None:
            self.recorder.forget_codes()
        for code in codes or ():
            self.recorder.reclassify(code, self._classify(code, sys._getframe()))
        self.hook.reconsider()
        self.adopt_running_frames()

    def record_modules(self, is_on: bool) -> None:
        if is_on != self._records_modules:
            self._records_modules = is_on
            self.reselect()

    def leave_out_callers(self) -> None:
        for frame in _outwards(sys._getframe()):
            self.selection.left_out.set(frame.f_code, True)

    def look_for_steps_inside_callers(self) -> None:
        """Keep the running calls from hiding the steps in them, in a job that is under
        way.
        """
        for frame in _outwards(sys._getframe()):
            self._around_steps.set(frame.f_code, True)

    def _is_module_call(self, code: CodeType) -> bool:
        if code.co_name != "_call_impl" or not self._records_modules:
            return False
        return code is torch_internals.module_call_code()

    def _class_of(self, code: CodeType, frame: FrameType) -> CodeClass:
        kind, code_id = self.selection.classify(code, frame)
        if kind == IGNORED and self._is_module_call(code):
            kind = MODULE
            code_id = MODULE_CODE
        probe = self._listeners.probe_number(code, frame)
        if kind == IGNORED and not probe:
            return UNRECORDED
        return CodeClass(kind, code_id, probe, first_offset(code))

    def _classify(self, code: CodeType, frame: FrameType) -> CodeClass:
        found = self._class_of(code, frame)
        self.hook.watch(code, found)
        return found

    def _thread_rows(self) -> Iterator[memoryview]:
        for index in range(self._shared.header[layout.THREAD_COUNT]):
            start = index * layout.THREAD_WORDS
            yield self._shared.threads[start : start + layout.THREAD_WORDS]

    def owners_in_other_threads(self) -> set[int]:
        """Return the owners of the lines that they are on."""
        ident = get_ident() & 0xFFFFFFFF
        nodes = [
            row[layout.NODE]
            for row in self._thread_rows()
            if row[layout.IDENT] != ident
        ]
        return {
            self._shared.nodes[node * layout.NODE_WORDS + layout.OWNER]
            for node in nodes
        }

    def is_inside_python_recorder(self) -> bool:
        """Tell whether a signal handler has interrupted it. No line is traced there."""
        if self.recorder.is_native:
            return False
        for frame in _outwards(sys._getframe()):
            code = frame.f_code
            is_event = code.co_name == "__call__" or code.co_name.startswith("on_")
            if is_event and code.co_filename.endswith("python_recorder.py"):
                return True
        return False

    def leave_callbacks(self) -> Callable[[], object]:
        """Let a signal handler's block be recorded, if it has interrupted our own work.

        Returns what undoes that.
        """
        depths = self.recorder.swap_depths(0, 0)
        callback_depth, _ = depths
        if not callback_depth:
            return lambda: None
        return partial(self.recorder.swap_depths, *depths)

    def _as_running(self, frame: FrameType, found: CodeClass) -> RunningFrame:
        kind = found.kind
        if kind == FUNCTION and self._around_steps.get(frame.f_code):
            kind = BODY
        line = frame.f_lineno or 0
        if kind == MODULE:
            line = self.modules.numbers.get(id(frame.f_locals["self"]), 0)
        return RunningFrame(frame.f_code, kind, found.code_id, line)

    def adopt_running_frames(self) -> None:
        """Record this thread's frames as they are selected and owned now."""
        if not self.recorder.active:
            return
        self.hook.reach_new_threads()
        adopted = []
        for frame in reversed(list(_outwards(sys._getframe()))):
            found = self._class_of(frame.f_code, frame)
            self.hook.watch_running(frame, found)
            if found.kind != IGNORED and not _is_starting_or_ending(frame):
                adopted.append(self._as_running(frame, found))
        self.recorder.adopt(adopted)

    def _reach_running_threads(self) -> None:
        """Watch the frames of other threads, which join at their next line."""
        for innermost in sys._current_frames().values():
            for frame in _outwards(innermost):
                self.hook.watch_running(frame, self._class_of(frame.f_code, frame))

    def _on_module(self, module: Any, frame: FrameType) -> int:
        callers = modules_being_called(frame.f_back)
        if not self._listeners.may_learn() or not hasattr(module, "_modules"):
            return 0
        added = self.modules.add(module, callers)
        if self.selection.follows_libraries:
            self.reselect(self._libraries.forwards_of(added, frame))
        return self.modules.numbers[id(module)]

    def learn_the_way_to(self, frame: FrameType, is_new: bool = False) -> None:
        """Record the library code between the user's line and this frame."""
        if not self.selection.follows_libraries:
            return
        is_due = is_new or self._libraries.is_time_to_look()
        if is_due and self._listeners.may_learn():
            self.reselect(self._libraries.on_the_way_to(frame))

    def follow_dataset(self, dataset: Any, frame: FrameType) -> None:
        if self.selection.follows_libraries and self._libraries.is_time_to_look():
            self.reselect(self._libraries.readers_of(dataset, frame))
