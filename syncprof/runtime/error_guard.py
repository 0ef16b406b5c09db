"""Keeps our errors from becoming the program's, and its errors from being taken for
ours.

An exception in our code is the program's if a signal handler raised it, or if it was
thrown into the thread from outside. Its type says nothing of that.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from opcode import opname
from types import FrameType, TracebackType
from typing import Any

from syncprof.model.ownership import PACKAGE
from syncprof.runtime.torch_internals import dynamo_switch


def _handler_code(number: int) -> object:
    handler: Any = signal.getsignal(number)
    handler = getattr(handler, "func", handler)  # of a partial
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(PACKAGE):
        return False
    # A signal handler is given the frame that it interrupted.
    for value in frame.f_locals.values():
        arguments = value if type(value) is tuple else (value,)
        if any(argument is interrupted for argument in arguments):
            return True
    return any(_handler_code(n) is frame.f_code for n in signal.valid_signals())


def _handlers_traceback(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_next:
        if _is_handler(entry.tb_next.tb_frame, entry.tb_frame):
            return entry.tb_next
        entry = entry.tb_next
    return None


def _was_thrown_in(error: BaseException) -> bool:
    """Tell whether it came from PyThreadState_SetAsyncExc, as thread timeouts do.

    Such an exception appears where there is no `raise`, and is made from its class
    alone. One from a failed operation has a message, except for those named here.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or isinstance(error, MemoryError | StopIteration):
        return False
    bytecode = entry.tb_frame.f_code.co_code
    if 0 <= entry.tb_lasti < len(bytecode):
        if opname[bytecode[entry.tb_lasti]] == "RAISE_VARARGS":
            return False
    try:
        return type(error)().args == error.args
    except Exception:  # its class needs arguments
        return False


def is_programs(error: BaseException) -> bool:
    """Tell whether an exception that passes through our code is meant for the program."""
    if not isinstance(error, Exception):
        return True  # a request to stop is never a failure
    return _handlers_traceback(error) is not None or _was_thrown_in(error)


def hide_our_frames(error: BaseException) -> None:
    error.__traceback__ = _handlers_traceback(error)


class ErrorGuard:
    """Wraps whatever the program calls without knowing it.

    After one failure, all that it has wrapped does nothing.
    """

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self.has_failed = False

    def __call__(
        self, callback: Callable[..., Any], fallback: Any = None
    ) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if self.has_failed:
                return fallback
            compiler = dynamo_switch[0](None) if dynamo_switch else None
            try:
                return callback(*arguments)
            except RecursionError:
                return fallback  # the program is about to meet its own
            except BaseException as error:
                if is_programs(error):
                    hide_our_frames(error)
                    raise
                if not self.has_failed:
                    self.has_failed = True
                    self._on_failure(error)
                return fallback
            finally:
                if compiler is not None:
                    dynamo_switch[0](compiler)

        return guarded
