"""Keeps earlier runs beside a default output, so that no run destroys another.

Before train.syncprof.json is replaced by another run, it is renamed to something like
train.syncprof.2026-01-31T09-30-00_5f3a.json.
"""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import time
import zlib
from collections.abc import Iterator

from syncprof.files import write_atomically
from syncprof.options import split_ending
from syncprof.profile import Run, run_in

MAX_KEPT = 5
_STAMP = "????-??-??T??-??-??_????"  # as a glob pattern
_written: dict[str, Run] = {}  # what this process last saved at each path


def _name_for(path: str, started: str, identity: str) -> str:
    stem, ending = split_ending(path)
    stamp = "".join(c if c.isalnum() else "-" for c in started[:19])
    checksum = zlib.crc32(f"{identity} {started}".encode(errors="replace")) & 0xFFFF
    return f"{stem}.{stamp}_{checksum:04x}{ending}"


def _earlier_name(path: str) -> str:
    """Return what the file that is there now is called once it is an earlier run."""
    run = run_in(path)
    if run:
        return _name_for(path, run.started, run.id)
    saved_at = os.stat(path).st_mtime  # from a version whose profiles named no run
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(saved_at))
    return _name_for(path, started, str(saved_at))


def is_earlier_run(path: str) -> bool:
    return fnmatch.fnmatch(path, f"*.{_STAMP}.json")


def earlier_runs(path: str) -> list[str]:
    """Return the files that have been moved aside from this path, the latest first."""
    stem, ending = split_ending(path)
    pattern = f"{glob.escape(stem)}.{_STAMP}{ending}"
    return sorted(glob.glob(pattern), key=os.path.getmtime, reverse=True)


def _remove_oldest(path: str) -> None:
    """Delete the runs that are too many.

    The latest run that ended well stays, however many have failed since.
    """
    paths = earlier_runs(path)
    if len(paths) <= MAX_KEPT:
        return
    runs = ((other, run_in(other)) for other in paths)
    good = next((other for other, run in runs if not run or run.ending == "ok"), None)
    for other in paths[MAX_KEPT:]:
        if other != good:
            os.unlink(other)


@contextlib.contextmanager
def _alone_in(directory: str) -> Iterator[None]:
    """Lock a directory.

    The runs of a sweep may save at the same moment. Not every file system locks.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            os.makedirs(directory, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_keeping_earlier(path: str, content: bytes, run: Run) -> None:
    own_runs = run, _written.get(path, run)
    own_names = {_name_for(path, each.started, each.id) for each in own_runs}
    with _alone_in(os.path.dirname(path)):
        earlier = _earlier_name(path) if os.path.isfile(path) else None
        write_atomically(path, content, None if earlier in own_names else earlier)
        _written[path] = run
        for name in own_names:  # a snapshot that a simultaneous run has moved aside
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
        with contextlib.suppress(OSError):
            _remove_oldest(path)
