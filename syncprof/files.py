"""Writing files so that a failure never leaves half of one."""

from __future__ import annotations

import contextlib
import os
import stat

from syncprof.errors import SyncprofError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Said before a long run rather than after it. Missing folders are made when saving."""
    try:
        target = os.path.abspath(path)
        folder = os.path.dirname(target)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if os.path.isdir(target):
            raise SyncprofError(f"cannot write {path}: it is a folder")
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise SyncprofError(f"cannot write {path}: {folder} is not a writable folder")
        with contextlib.suppress(FileNotFoundError):
            os.stat(os.path.join(folder, os.path.basename(target)))  # says whether the name is too long
    except (OSError, ValueError) as error:
        if isinstance(error, SyncprofError):
            raise
        raise SyncprofError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    partial = ""
    try:
        target = os.path.realpath(path)
        folder = os.path.dirname(target)
        # A pipe or a device must not be replaced.
        if not os.path.exists(target) or os.path.isfile(target) or os.path.isdir(target):
            partial = os.path.join(folder, f".syncprof-{os.getpid()}-{os.urandom(4).hex()}.partial")
            os.makedirs(folder, exist_ok=True)
        with open(partial or target, "wb") as file:
            file.write(content)
        if os.path.isfile(target):
            os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
        if partial:
            os.replace(partial, target)
    except OSError as error:
        raise SyncprofError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
