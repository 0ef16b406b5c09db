"""What can be told of another process, such as whether it is still there."""

from __future__ import annotations

import os

from syncprof.unpatched import read_bytes, system


def read(pid: int | str, what: str) -> bytes:
    """Return a file of /proc, or nothing."""
    try:
        return read_bytes(f"/proc/{pid}/{what}")
    except OSError as error:
        if error.errno is None:  # the program's own, such as a timeout
            raise
        return b""


def _exists(pid: int) -> bool:
    try:
        system.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # it has changed its user
        return True
    return True


def is_running(pid: int) -> bool:
    """Tell whether a process is running.

    A zombie is not: in a container there may be nobody to reap it.
    """
    if pid <= 0:
        return False
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 18:
        return _exists(pid)
    has_other_threads = int(fields[17]) > 1  # its first one may have ended before them
    return fields[0] not in b"ZX" or has_other_threads


def has_replaced_itself(pid: int) -> bool:
    """Tell whether the process has called exec().

    After exec(), the process goes on without the shared memory.
    """
    maps = read(pid, "maps")
    return bool(maps) and b"memfd:syncprof" not in maps


def with_descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for other in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        fields = read(other, "stat").rpartition(b")")[2].split()
        if fields:
            children.setdefault(int(fields[1]), []).append(other)
    found = [pid]
    for parent in found:
        found += children.pop(parent, [])
    return found
