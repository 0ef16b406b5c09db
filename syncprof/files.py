"""Writing files so that a failure never leaves half of one."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from syncprof.errors import SyncprofError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Said before a long run rather than after it. Missing folders are made when saving."""
    target = Path(path).absolute()
    if target.is_dir():
        raise SyncprofError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SyncprofError(f"cannot write {path}: {folder} is not a writable folder")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".syncprof-{os.getpid()}-{os.urandom(4).hex()}.partial")
    try:
        if target.exists() and not target.is_file() and not target.is_dir():
            target.write_bytes(content)  # a pipe or a device must not be replaced
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        if target.is_file():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        os.replace(partial, target)
    except OSError as error:
        raise SyncprofError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)
