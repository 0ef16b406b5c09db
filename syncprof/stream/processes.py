"""Whether the process at the other end is still there."""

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


def has_replaced_itself(pid: int) -> bool:
    """After exec(), the process goes on without the shared memory."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return False
    return hasattr(os, "memfd_create") and bool(maps) and b"memfd:syncprof" not in maps
