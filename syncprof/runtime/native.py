"""The C extensions. Each may be missing, and SYNCPROF_RECORDER=python does without them all."""

from __future__ import annotations

import importlib
import os
from typing import Any


def extension(name: str) -> Any:
    """By its name under this package, or None."""
    if os.environ.get("SYNCPROF_RECORDER") == "python":
        return None
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None
