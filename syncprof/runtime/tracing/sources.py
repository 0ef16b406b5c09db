"""Sends the text of the files that run, as early as it can: they may be edited while a
long job goes on.
"""

from __future__ import annotations

import marshal
import sys
import time
from types import CodeType
from typing import Any

from syncprof.ipc import processes
from syncprof.ipc.messages import NotebookCell, Send, SourceText
from syncprof.runtime.torch_internals import find
from syncprof.runtime.tracing.targets import absolute
from syncprof.unpatched import read_bytes, system, time_ns

MAX_BYTES = 16 << 20
_TRAINING = (b".step(", b".fit(", b".train(")


def _process_start_ns() -> int:
    """Return when this process began, erring early.

    Without /proc, every file may have been edited since.
    """
    fields = processes.read("self", "stat").rpartition(b")")[2].split()
    if not fields or not hasattr(time, "CLOCK_BOOTTIME"):
        return 0
    started = int(fields[19]) / system.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return time_ns() - int(age * 1e9)


def cell_number(file: str) -> int | None:
    """Return the number of a notebook's cell.

    IPython names a cell's file by a hash, and keeps the number that tracebacks show.
    """
    numbers = find(
        "IPython.core.interactiveshell",
        "InteractiveShell",
        "_instance",
        "compile",
        "_filename_map",
    )
    return numbers.get(file) if isinstance(numbers, dict) else None


class Sources:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._sent: dict[str, object] = {}  # file: what tells its versions apart
        self._started = _process_start_ns()
        self.seems_to_train = False

    def give(self, file: str, text: bytes | str, version: object = "given") -> None:
        content = text.encode(errors="replace") if isinstance(text, str) else text
        self.seems_to_train |= any(call in content for call in _TRAINING)
        self._send(SourceText(file, text))
        self._sent[file] = version

    def read_file(
        self, name: str, namespace: dict[str, Any] | None = None
    ) -> tuple[object, bool]:
        """Send a file.

        Return its version or None, and whether it may have been edited since it was
        imported.
        """
        file = absolute(name)
        if self._sent.get(file) == "given":
            return "given", False
        cached = getattr(sys.modules.get("linecache"), "cache", {}).get(name, ())
        if len(cached) == 4 and cached[1] is None:  # a cell, or a command
            text = "".join(cached[2])
            version = hash(text)
            if self._sent.get(file) != version:
                self.give(file, text, version)
            number = cell_number(name)
            if number is not None:
                self._send(NotebookCell(file, f"Cell In[{number}]"))
            return version, False
        try:
            status = system.stat(file)
            stamp = status.st_mtime_ns, status.st_size
            if self._sent.get(file) != stamp:
                self.give(file, read_bytes(file, MAX_BYTES), stamp)
        except (
            FileNotFoundError,
            PermissionError,
            IsADirectoryError,
            NotADirectoryError,
            ValueError,
        ):
            loader = (namespace or {}).get("__loader__")
            if file not in self._sent and type(loader).__name__ == "zipimporter":
                self.give(file, loader.get_data(file))  # type: ignore[union-attr]
            return self._sent.get(file), False
        return stamp, max(status.st_mtime_ns, status.st_ctime_ns) >= self._started

    def read(
        self, code: CodeType, namespace: dict[str, Any] | None = None
    ) -> tuple[object, bytes | None]:
        """Send the code's file.

        Return its version, and the code itself if the text must be checked against it.
        """
        version, is_edited = self.read_file(code.co_filename, namespace)
        if not is_edited:
            return version, None
        return (version, hash(code)), marshal.dumps(code)
