"""Joins a recorder to the interpreter and to the choice of code."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from opcode import opname
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from syncprof.errors import Warn
from syncprof.importing import import_ours
from syncprof.ipc import layout
from syncprof.ipc.layout import MODULE_CODE, Shared
from syncprof.ipc.messages import Send
from syncprof.runtime import native, torch_internals
from syncprof.runtime.error_guard import ErrorGuard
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
from syncprof.runtime.tracing.selection import Selection, first_offset
from syncprof.runtime.tracing.weak import ByIdentity
from syncprof.unpatched import get_ident

if TYPE_CHECKING:
    from syncprof.runtime.tracing.python_recorder import Recorder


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
    """In a child that multiprocessing has forked, the frames beyond its launch are the parent's, and never go on."""
    while frame and not (
        frame.f_code.co_name == "_launch"
        and frame.f_code.co_filename.endswith("popen_fork.py")
    ):
        yield frame
        frame = frame.f_back


def modules_being_called(frame: FrameType | None) -> list[Any]:
    """Innermost first."""
    code = torch_internals.module_call_code()
    return [at.f_locals["self"] for at in _outwards(frame) if at.f_code is code]


def _is_starting_or_ending(frame: FrameType) -> bool:
    """Only the frame for which the recorder has called us can be at its first instruction, or at a return."""
    code, offset = frame.f_code, frame.f_lasti
    return offset < 0 or opname[code.co_code[offset]] in (
        "RESUME",
        "RETURN_VALUE",
        "RETURN_CONST",
    )


class Tracer:
    def __init__(
        self,
        shared: Shared,
        send: Send,
        guard: ErrorGuard,
        warn: Warn,
        to: Listeners,
    ) -> None:
        self.selection, self.modules = Selection(send), Modules(send)
        self._libraries, self._probe_number = Libraries(self.selection), to.probe_number
        self._may_learn = to.may_learn
        self._shared = shared
        callbacks = (
            guard(self._classify, UNRECORDED),
            guard(to.on_probe),
            guard(to.on_tick),
            guard(to.on_boundary),
            guard(to.on_call),
            guard(self._on_module, 0),
            guard(to.owner_number, 0),
        )
        views = (
            shared.header,
            shared.threads,
            shared.nodes,
            shared.lines.view,
            shared.marks.view,
            shared.steps.view,
        )
        twin = native.extension("tracing._recorder") or import_ours(
            "syncprof.runtime.tracing.python_recorder"
        )
        self.recorder: Recorder = twin.Recorder(
            (*callbacks, self.modules.numbers, to.owner_variable, DISABLE), views
        )
        self.hook = hook_for(self.recorder, warn)
        self.is_attached = False
        self._records_modules = True
        self._around_steps: ByIdentity[bool] = ByIdentity()
        # The twin has none: a Ctrl-C that lands in a Python callback of the collector is lost.
        self._on_gc = getattr(self.recorder, "on_gc", None)

    def attach(self, counting_only: bool) -> None:
        recorder = self.recorder
        if recorder.failed_at or (
            self.is_attached and counting_only == recorder.counting_only
        ):
            return
        recorder.counting_only = counting_only
        recorder.forget_codes()
        self.hook.reconsider() if self.is_attached else self.hook.attach()
        if self._on_gc and not self.is_attached:
            gc.callbacks.append(self._on_gc)
        self.is_attached = recorder.active = True
        recorder.reset()
        self.adopt_running_frames()
        self._reach_running_threads()

    def detach(self, is_forked: bool = False) -> None:
        if self.is_attached:
            self.is_attached = self.recorder.active = False
            if not is_forked:
                self.recorder.reset()
            self.hook.detach()
            if self._on_gc in gc.callbacks:
                gc.callbacks.remove(self._on_gc)

    def reselect(self, codes: list[CodeType] | None = None) -> None:
        """Something else was chosen: these, or anything."""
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
        """In a job that is under way, a call that has begun already cannot be a step, and must not hide those in it."""
        for frame in _outwards(sys._getframe()):
            self._around_steps.set(frame.f_code, True)

    def _class_of(self, code: CodeType, frame: FrameType) -> CodeClass:
        kind, code_id = self.selection.classify(code, frame)
        if (
            kind == IGNORED
            and code.co_name == "_call_impl"
            and self._records_modules
            and code is torch_internals.module_call_code()
        ):
            kind, code_id = MODULE, MODULE_CODE
        probe = self._probe_number(code, frame)
        return (
            (kind, code_id, probe, first_offset(code)) if kind or probe else UNRECORDED
        )

    def _classify(self, code: CodeType, frame: FrameType) -> CodeClass:
        found = self._class_of(code, frame)
        self.hook.watch(code, found)
        return found

    def _thread_rows(self) -> Iterator[memoryview]:
        for index in range(self._shared.header[layout.THREAD_COUNT]):
            start = index * layout.THREAD_WORDS
            yield self._shared.threads[start : start + layout.THREAD_WORDS]

    def owners_in_other_threads(self) -> set[int]:
        """The owners of the lines that they are on."""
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
        """Whether a signal handler has interrupted it. No line is traced there."""
        if not type(self.recorder).__module__.endswith("python_recorder"):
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
        return (
            partial(self.recorder.swap_depths, *depths) if depths[0] else lambda: None
        )

    def adopt_running_frames(self) -> None:
        """Record this thread's frames as they are selected and owned now."""
        if not self.recorder.active:
            return
        self.hook.reach_new_threads()
        adopted = []
        for frame in reversed(list(_outwards(sys._getframe()))):
            kind, code_id, _, _ = found = self._class_of(frame.f_code, frame)
            self.hook.watch_running(frame, found)
            if kind != IGNORED and not _is_starting_or_ending(frame):
                line = (
                    self.modules.numbers.get(id(frame.f_locals["self"]), 0)
                    if kind == MODULE
                    else frame.f_lineno
                )
                kind = (
                    BODY
                    if kind == FUNCTION and self._around_steps.get(frame.f_code)
                    else kind
                )
                adopted.append((frame.f_code, kind, code_id, int(line or 0)))
        self.recorder.adopt(adopted)

    def _reach_running_threads(self) -> None:
        """Their frames join at their next line."""
        for innermost in sys._current_frames().values():
            for frame in _outwards(innermost):
                self.hook.watch_running(frame, self._class_of(frame.f_code, frame))

    def _on_module(self, module: Any, frame: FrameType) -> int:
        callers = modules_being_called(frame.f_back)
        if not self._may_learn() or not hasattr(module, "_modules"):
            return 0
        added = self.modules.add(module, callers)
        if self.selection.follows_libraries:
            self.reselect(self._libraries.forwards_of(added, frame))
        return self.modules.numbers[id(module)]

    def learn_the_way_to(self, frame: FrameType, is_new: bool = False) -> None:
        if (
            self.selection.follows_libraries
            and (is_new or self._libraries.is_time_to_look())
            and self._may_learn()
        ):
            self.reselect(self._libraries.on_the_way_to(frame))

    def follow_dataset(self, dataset: Any, frame: FrameType) -> None:
        if self.selection.follows_libraries and self._libraries.is_time_to_look():
            self.reselect(self._libraries.readers_of(dataset, frame))
