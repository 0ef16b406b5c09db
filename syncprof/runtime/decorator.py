"""The decorator, the `with` block and `no_syncs()`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

from syncprof.errors import SyncError, SyncprofError
from syncprof.ipc.settings import Role
from syncprof.model import steps
from syncprof.options import Options, is_enabled
from syncprof.runtime import job_spec, plugins
from syncprof.runtime.controller import controller
from syncprof.runtime.owners import VARIABLE
from syncprof.runtime.process_session import is_recorded, process_session
from syncprof.runtime.session import Session
from syncprof.runtime.tracing.selection import Wanted
from syncprof.runtime.tracing.targets import functions_of

T = TypeVar("T")
# Flags of a code object.
_GENERATOR = 0x20
_COROUTINE = 0x80
_ASYNC_GENERATOR = 0x200


def named_code(targets: Iterable[object]) -> tuple[tuple[CodeType, str], ...]:
    """Return the code and name of each function that the targets stand for."""
    functions = (function for target in targets for function in functions_of(target))
    return tuple((function.__code__, function.__qualname__) for function in functions)


def decorate(target: T, options: Options) -> T:
    """Record a target's functions where they run, and return it unwrapped."""
    if not is_enabled():
        return target
    functions = functions_of(target)
    named = [(function.__code__, function.__qualname__) for function in functions]
    process_session.choose(named, options)
    instruments = controller.instruments
    if instruments:
        plugins.tell_of_decoration(
            instruments, functions, process_session.merged_options(options)
        )
    return target


def step(key: int = steps.EXPLICIT) -> None:
    instruments = controller.instruments
    if instruments:
        instruments.call_untimed(instruments.on_step, key)


def open_session(session: Session, *, is_owned: bool = False) -> None:
    """Begin a session that has an end of its own, which `session.finish()` marks."""
    if not is_recorded(session.options):
        return
    codes = (*session.wanted.blocks, *session.wanted.gates)
    session.is_in_child = job_spec.is_child(codes[0].co_filename if codes else "")
    with controller.lock:
        instruments = controller.start()
        if not instruments:
            return
        if session.wanted.everything:
            instruments.tracer.leave_out_callers()
        plugins.tell_of_session(instruments, session)
        controller.open(session, is_owned=is_owned)


def raise_if_gate_failed(gate: Session) -> None:
    failure = gate.reply.gate_failure
    if failure is None:
        failure = "no_syncs() got no records, so it cannot vouch for this block"
    if failure and is_enabled():
        raise SyncError(failure)


class _Entry(NamedTuple):
    session: Session
    frame: FrameType
    resume_callbacks: Callable[[], object]  # that a signal handler has interrupted


class Profiler:
    """What `syncprof(...)` returns: a decorator with options, and a context manager.

    Any number of threads and tasks may be inside the same one.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._entries: list[_Entry] = []

    def __call__(self, target: T) -> T:
        return decorate(target, self.options)

    def __enter__(self) -> Session:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "enter_context":  # ExitStack
            frame = frame.f_back
        session = self._session_for(frame.f_code)
        open_session(session, is_owned=True)
        instruments = controller.instruments
        resume = instruments.tracer.leave_callbacks() if instruments else lambda: None
        self._entries.append(_Entry(session, frame, resume))
        return session

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        entry = self._entry_of(sys._getframe(1))
        self._entries.remove(entry)
        entry.resume_callbacks()
        entry.session.note_ending(error)
        entry.session.finish()
        if entry.session.role is Role.GATE and error is None:
            raise_if_gate_failed(entry.session)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options,)

    def _session_for(self, code: CodeType) -> Session:
        return Session(self.options, Role.BLOCK, Wanted(blocks=(code,)))

    def _entry_of(self, frame: FrameType) -> _Entry:
        """Return the block that is being left: the latest of this frame, or of this
        task.
        """
        entries = self._entries[::-1]
        for entry in entries:
            if entry.frame is frame:
                return entry
        current = VARIABLE.get(None)
        owners = current.with_outer_ones() if current else []
        return next((e for e in entries if e.session.owner in owners), entries[0])


class NoSyncs(Profiler):
    """What `no_syncs()` returns. As a decorator, it guards each call."""

    def _session_for(self, code: CodeType) -> Session:
        return Session(self.options, Role.GATE, Wanted(gates=(code,)))

    def __call__(self, target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(self(target.__func__))
        if not isinstance(target, FunctionType | MethodType):
            name = "a class" if isinstance(target, type) else type(target).__name__
            raise SyncprofError(f"no_syncs() decorates a function, not {name}")
        flags = target.__code__.co_flags
        if flags & (_GENERATOR | _ASYNC_GENERATOR):
            raise SyncprofError(
                "no_syncs() cannot decorate a generator; use it as a block inside it"
            )
        gate = _FunctionGate(self.options, target)

        def guarded_call(*arguments: Any, **keywords: Any) -> Any:
            with gate:
                return target(*arguments, **keywords)

        async def guarded_await(*arguments: Any, **keywords: Any) -> Any:
            with gate:
                return await target(*arguments, **keywords)

        wrapper = guarded_await if flags & _COROUTINE else guarded_call
        return functools.wraps(target)(wrapper)


class _FunctionGate(NoSyncs):
    """Records the decorated function's lines, in place of those of its wrapper."""

    def __init__(self, options: Options, function: Any) -> None:
        super().__init__(options)
        self._function = function
        inner = (code for code, _ in named_code([function]))
        self._wanted = Wanted(gates=(*inner, function.__code__))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options, self._function)

    def _session_for(self, code: CodeType) -> Session:
        return Session(self.options, Role.GATE, self._wanted)
