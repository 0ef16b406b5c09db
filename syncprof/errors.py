"""Errors that the user can act on, and the shape of warnings."""

import os
from collections.abc import Callable

# Takes a stable code, which docs/warnings.md explains, and a message.
Warn = Callable[[str, str], None]


class SyncprofError(ValueError):
    """Bad input or usage. The command line prints the message alone and exits with status 2."""


class SyncError(AssertionError):
    """A `no_syncs()` block made the host wait for the GPU."""


def describe_error(error: BaseException) -> str:
    """One line, for a failure of our own."""
    frames, where = error.__traceback__, ""
    while frames:
        where = f" at {os.path.basename(frames.tb_frame.f_code.co_filename)}:{frames.tb_lineno}"
        frames = frames.tb_next
    text = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}{where}"
    if os.environ.get("SYNCPROF_DEBUG"):
        import traceback

        text += "\n" + "".join(traceback.format_exception(error))
    return text
