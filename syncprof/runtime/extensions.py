"""The C extensions.

Each may be missing, and SYNCPROF_RECORDER=python does without them all.
"""

from __future__ import annotations

import importlib
import os
from typing import Any


def are_turned_off() -> bool:
    return os.environ.get("SYNCPROF_RECORDER") == "python"


def load(name: str) -> Any:
    """Import an extension by its name under this package.

    Return None if it cannot be used.
    """
    if are_turned_off():
        return None
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None
