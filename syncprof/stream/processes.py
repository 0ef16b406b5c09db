"""What can be told of another process, such as whether it is still there."""

from __future__ import annotations

import os


def is_running(pid: int) -> bool:
    """A zombie is not: in a container there may be nobody to reap it."""
    if pid <= 0:
        return False
    try:
        os.kill(pid, 0)
        if not os.path.exists("/proc/self/stat"):
            return True
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return fields[0] not in b"ZX" or int(fields[17]) > 1  # its first thread may have ended before the others
    except (ProcessLookupError, FileNotFoundError, IndexError):
        return False
    except OSError:  # it has changed its user, or we are out of descriptors
        return True


def read(pid: int, what: str) -> bytes:
    """A file of /proc, or nothing."""
    try:
        with open(f"/proc/{pid}/{what}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def has_replaced_itself(pid: int) -> bool:
    """After exec(), the process goes on without the shared memory."""
    maps = read(pid, "maps")
    return bool(maps) and b"memfd:syncprof" not in maps


def with_descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for other in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if fields := read(other, "stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(other)
    found = [pid]
    for parent in found:
        found += children.pop(parent, [])
    return found
