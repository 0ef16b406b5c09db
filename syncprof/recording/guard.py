"""Keeps our errors from becoming the program's, and the program's from being taken for ours."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from syncprof.model.ownership import PACKAGE
from syncprof.recording.torch_internals import dynamo_switch


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A signal handler is given the frame that it interrupted. One that has dropped it is known by its code."""
    if frame.f_code.co_filename.startswith(PACKAGE):
        return False
    values = [item for value in frame.f_locals.values() for item in (value if type(value) is tuple else (value,))]
    if any(value is interrupted for value in values):
        return True
    for number in signal.valid_signals():
        handler = getattr(handler := signal.getsignal(number), "func", handler)
        function = handler if hasattr(handler, "__code__") or not callable(handler) else type(handler).__call__
        if frame.f_code is getattr(function, "__code__", None):
            return True
    return False


def programs_part(error: BaseException) -> tuple[bool, TracebackType | None]:
    """Whether the error is the program's, and its traceback without our frames.

    A signal handler runs wherever the main thread happens to be, and another thread can throw anywhere.
    """
    frames = error.__traceback__
    while frames and frames.tb_next:
        if _is_handler(frames.tb_next.tb_frame, frames.tb_frame):
            return True, frames.tb_next
        frames = frames.tb_next
    home = type(error).__module__.partition(".")[0]
    is_ours = isinstance(error, Exception) and home in ("builtins", "syncprof", "torch", "struct")
    return not is_ours or isinstance(error, TimeoutError), None


class Guard:
    """Wraps whatever the program calls without knowing it. After one failure, all of it does nothing."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self.has_failed = False

    def __call__(self, callback: Callable[..., Any], fallback: Any = None) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if self.has_failed:
                return fallback
            compiler = dynamo_switch[0](None) if dynamo_switch else None
            try:
                return callback(*arguments)
            except RecursionError:
                return fallback  # the program is about to meet its own
            except BaseException as error:
                is_programs, frames = programs_part(error)
                if is_programs:
                    error.__traceback__ = frames
                    raise
                self.has_failed = True
                self._on_failure(error)
                return fallback
            finally:
                if compiler is not None:
                    dynamo_switch[0](compiler)

        return guarded
