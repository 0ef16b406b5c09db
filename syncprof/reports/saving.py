"""Saves a profile's files: the JSON first, and each of the others on its own."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from syncprof.errors import SyncprofError, describe_error
from syncprof.files import write_atomically
from syncprof.options import TRACE_ENDING, Files, is_profile_path
from syncprof.profile import Profile
from syncprof.reports.earlier_runs import write_keeping_earlier
from syncprof.reports.formats import render

WRITE_TIMEOUT_S = 8  # for the JSON, and then again for the rest

Render = Callable[[str], bytes]  # from a path to its content


class Saved(NamedTuple):
    paths: list[str]
    problems: list[str]


class _Write(threading.Thread):
    """A write to a stalled disk or to a pipe cannot be interrupted, only left behind."""

    unfinished: dict[str, _Write] = {}  # by path

    def __init__(self, path: str, write: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.path = path
        self.problem = (
            f"cannot write {path}: it has not taken the data in {WRITE_TIMEOUT_S} s"
        )
        self._write = write
        self._earlier = self.unfinished.get(path)
        self.unfinished[path] = self

    def run(self) -> None:
        if self._earlier:
            self._earlier.join()  # or an old snapshot could replace the final profile
            self._earlier = None
        try:
            self._write()
            self.problem = ""
        except Exception as error:
            self.problem = _problem(self.path, error)
        if self.unfinished.get(self.path) is self:
            del self.unfinished[self.path]

    def begin(self) -> None:
        try:
            self.start()
        except RuntimeError:  # there are no more threads, or Python is shutting down
            self.run()

    def wait(self, deadline: float) -> None:
        if self.is_alive():
            self.join(max(deadline - time.monotonic(), 0))


def _problem(path: str, error: Exception) -> str:
    if isinstance(error, SyncprofError):
        return str(error)
    return f"cannot write {path}: {describe_error(error)}"


def renderer(
    profile: Profile, files: Files, trace: Callable[[], bytes] | None
) -> Render:
    """Return a function that makes a file's content from its path.

    `trace` exports the timeline, which a profile does not hold.
    """

    def content_of(path: str) -> bytes:
        if trace and path.lower().endswith(TRACE_ENDING):
            return trace()
        return render(profile, path, files)

    return content_of


def _writer(
    profile: Profile, files: Files, path: str, content: bytes, is_snapshot: bool
) -> Callable[[], None]:
    def write() -> None:
        if is_snapshot and os.path.exists(path) and not os.path.isfile(path):
            return  # a pipe takes only the final profile
        if path == files.default_path and profile.run:
            write_keeping_earlier(path, content, profile.run)
        else:
            write_atomically(path, content)

    return write


def save(
    profile: Profile, files: Files, content_of: Render, *, is_snapshot: bool = False
) -> Saved:
    saved = Saved([], [])
    json_paths = [path for path in files.paths if is_profile_path(path)]
    other_paths = [path for path in files.paths if path not in json_paths]
    for paths in (json_paths, other_paths):
        writes = []
        for path in dict.fromkeys(paths):
            if is_snapshot and path in _Write.unfinished:
                continue
            try:
                content = content_of(path)
            except Exception as error:
                saved.problems.append(_problem(path, error))
                continue
            writes.append(
                _Write(path, _writer(profile, files, path, content, is_snapshot))
            )
            writes[-1].begin()
        deadline = time.monotonic() + WRITE_TIMEOUT_S
        for write in writes:
            write.wait(deadline)
            if write.problem:
                saved.problems.append(write.problem)
            else:
                saved.paths.append(write.path)
    return saved


def wait_for_slow_writes(timeout_s: float) -> None:
    """Give writes that were left behind a last chance, before this process ends."""
    deadline = time.monotonic() + timeout_s
    for write in list(_Write.unfinished.values()):
        write.wait(deadline)


def forget_parents_writes() -> None:
    """Forget the writes under way, in a forked process, which has none of their
    threads.
    """
    _Write.unfinished.clear()
