"""Tells which of the processes that a program starts ought to be heard from."""

from __future__ import annotations

import os
import re
from types import FrameType

from syncprof.runtime.tracing.targets import is_users_file


def _words(arguments: object) -> list[str]:
    words = arguments if isinstance(arguments, list | tuple) else [arguments]
    return [
        os.fsdecode(word)
        for word in words
        if isinstance(word, str | bytes | os.PathLike)
    ]


def _is_called_by_user(frame: FrameType) -> bool:
    """Look at the first caller outside the frame's own file."""
    caller: FrameType | None = frame
    while caller and caller.f_code.co_filename == frame.f_code.co_filename:
        caller = caller.f_back
    return caller is not None and is_users_file(caller.f_code.co_filename)


def users_python(frame: FrameType) -> tuple[int, str] | None:
    """Return the id and name of the process that this frame of subprocess or
    multiprocessing has started.

    Return None for another program, and for a library's helper.
    """
    process = frame.f_locals["self"]
    if frame.f_code.co_name == "start":
        pid = getattr(getattr(process, "_popen", None), "pid", None)
        return (pid, "multiprocessing") if pid else None
    words = _words(process.args)
    program = os.path.basename(words[0]) if words else ""
    if not process.pid or not re.fullmatch(r"python[\d.]*t?", program):
        return None
    script = next((word for word in words[1:] if word.endswith(".py")), "")
    is_users = is_users_file(script) if script else _is_called_by_user(frame)
    if not is_users:
        return None
    return process.pid, os.path.basename(script) or program
