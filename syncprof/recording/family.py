"""Tells a program's child processes that their parent does the reporting."""

from __future__ import annotations

import os
import sys
import zlib

PARENT_VARIABLE = "SYNCPROF_PARENT"
_FIRST_PID = os.getpid()


def _identity() -> str:
    """Ranks that a launcher starts from the program itself are peers, not children."""
    return f"{os.environ.get('RANK', '').strip()}.{os.environ.get('LOCAL_RANK', '').strip()}"


def _token(file: str) -> str:
    return f"{zlib.crc32(os.path.realpath(file).encode(errors='replace')):x}"


def claim(file: str | None) -> None:
    """This process reports on `file`, or with None, on everything."""
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE) or " ").split(" ")
    claimed = claimed if pid == str(os.getpid()) else []
    token = "*" if file is None else _token(file)
    if token not in claimed:
        os.environ[PARENT_VARIABLE] = " ".join([str(os.getpid()), _identity(), *claimed, token])


def is_child(file: str) -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and hasattr(multiprocessing, "parent_process"):
        if multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False):
            return True
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE, "") + " ").split(" ")
    is_claimed = "*" in claimed or (bool(pid) and _token(file) in claimed)
    return os.getpid() != _FIRST_PID or (pid != str(os.getpid()) and identity == _identity() and is_claimed)
