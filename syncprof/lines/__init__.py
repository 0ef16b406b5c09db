"""Which line each thread is on."""

from __future__ import annotations

import importlib
import os

from syncprof.lines.python_recorder import Recorder


def recorder_type() -> type[Recorder]:
    """The C recorder, unless it was not built or SYNCPROF_RECORDER=python asks for its twin."""
    if os.environ.get("SYNCPROF_RECORDER") == "python":
        return Recorder
    try:
        return importlib.import_module("syncprof.lines._recorder").Recorder
    except ImportError:
        return Recorder


def recorder_name() -> str:
    return "python" if recorder_type() is Recorder else "c"
