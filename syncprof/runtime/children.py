"""Tells which of the processes that a program starts ought to be heard from."""

from __future__ import annotations

import os
import re
from types import FrameType

from syncprof.runtime.tracing.targets import is_users_file


def users_python(frame: FrameType) -> tuple[int, str] | None:
    """The id and name of the process that this frame of subprocess or multiprocessing has started.

    None for another program, and for a library's helper.
    """
    process = frame.f_locals["self"]
    if frame.f_code.co_name == "start":
        pid = getattr(getattr(process, "_popen", None), "pid", None)
        return (pid, "multiprocessing") if pid else None
    words = process.args if isinstance(process.args, list | tuple) else [process.args]
    words = [
        os.fsdecode(word)
        for word in words
        if isinstance(word, str | bytes | os.PathLike)
    ]
    if (
        not process.pid
        or not words
        or not re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0]))
    ):
        return None
    caller: FrameType | None = frame
    while caller and caller.f_code.co_filename == frame.f_code.co_filename:
        caller = caller.f_back
    script = next((word for word in words[1:] if word.endswith(".py")), "")
    if (
        is_users_file(script)
        if script
        else caller and is_users_file(caller.f_code.co_filename)
    ):
        return process.pid, os.path.basename(script or words[0])
    return None
