"""Writing to the program's streams, whatever it has done to them."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

from syncprof.errors import is_debugging
from syncprof.model.text import clean_lines
from syncprof.unpatched import system


def terminal_of(stream: Any) -> tuple[int, bool, str]:
    """Return its width, whether it shows colour, and its encoding."""
    try:
        width = os.get_terminal_size(stream.fileno()).columns
        is_terminal = True
    except (AttributeError, OSError, ValueError):
        width = 0
        is_terminal = False
    columns = os.environ.get("COLUMNS", "")
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    has_colour = (is_terminal or bool(os.environ.get("FORCE_COLOR"))) and not is_plain
    encoding = getattr(stream, "encoding", None)
    if not isinstance(encoding, str):
        encoding = "utf-8"
    width = int(columns) if columns.isdecimal() else width or 80
    return width, has_colour, encoding


def _write_unbuffered(descriptor: int, content: bytes) -> None:
    """Write past the stream's buffer.

    What a buffer keeps of a failed write fails again at exit, and changes the exit
    status.
    """
    if not system.get_inheritable(descriptor):
        return  # it was closed, and the program has since opened a file under that number
    can_mask = hasattr(signal, "sigtimedwait")
    mask = (
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE]) if can_mask else ()
    )
    try:
        while content:
            content = content[system.write(descriptor, content) :]
    except BrokenPipeError:
        if can_mask:
            signal.sigtimedwait([signal.SIGPIPE], 0)
    finally:
        if can_mask:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def write(stream: Any, text: str) -> None:
    if stream is None or not text:
        return
    try:
        is_standard = stream is sys.__stderr__ or stream is sys.__stdout__
        if is_standard and os.name == "posix":
            stream.flush()
            content = text.encode(stream.encoding, "backslashreplace")
            _write_unbuffered(stream.fileno(), content)
        else:
            stream.write(text)
            stream.flush()
    except (OSError, ValueError, AttributeError, TypeError):
        return  # it is closed or broken, and there is nowhere else to say so


def say(message: str) -> None:
    write(sys.stderr, f"syncprof: {clean_lines(message)}\n")


def debug(message: str) -> None:
    """Say what syncprof has decided, under SYNCPROF_DEBUG=1."""
    if is_debugging():
        say(f"debug: {message}")
