"""Maps shared memory without holding a file descriptor.

Python's mmap module keeps one for each mapping. The program could close or reuse it,
and a collector with many children would run out of them.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

from syncprof.ipc import handoff, layout
from syncprof.unpatched import system

_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1


@cache
def _libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    address_and_size: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [*address_and_size, *[ctypes.c_int] * 3, ctypes.c_long]
    library.munmap.argtypes = address_and_size
    library.madvise.argtypes = [*address_and_size, ctypes.c_int]
    return library


def _map(address: int | None, size: int, flags: int, descriptor: int) -> int:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    mapped = _libc().mmap(address, size, protection, flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def nameless_file(name: str = "syncprof") -> int:
    """Open a file that has no path, in memory where the system can.

    A write to a mapped file on a full disk would kill the process.
    """
    if handoff.EXISTS and hasattr(_libc(), "memfd_create"):  # conda's os lacks it
        descriptor = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    directory = os.environ.get("TMPDIR", "/tmp")
    path = f"{directory}/memfd:{name}-{system.urandom(8).hex()}"
    descriptor = system.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    system.unlink(path)
    return descriptor


def leave_mark(name: str) -> None:
    """Make an empty mapping, whose name shows in /proc."""
    descriptor = nameless_file(name)
    try:
        _map(None, 1, mmap.MAP_PRIVATE, descriptor)
    finally:
        system.close(descriptor)


class SharedMemory:
    """It stays mapped until its last view has gone."""

    def __init__(self, descriptor: int) -> None:
        self._address = _map(None, layout.SIZE, mmap.MAP_SHARED, descriptor)
        array = (ctypes.c_char * layout.SIZE).from_address(self._address)
        unmap = weakref.finalize(array, _libc().munmap, self._address, layout.SIZE)
        unmap.atexit = False  # a recorder may be called once more
        self.view = memoryview(array).cast("B")

    def advise(self, advice: int, start: int = 0, size: int = layout.SIZE) -> None:
        """Call madvise. Not every file system follows it."""
        _libc().madvise(self._address + start, size, advice)

    def _release(self, start: int, size: int) -> None:
        self.advise(mmap.MADV_REMOVE, start, size)

    def for_collector(self) -> layout.Shared:
        """Return views that give pages back to the system once they have been read."""
        can_release = hasattr(mmap, "MADV_REMOVE")
        return layout.Shared(self.view, self._release if can_release else None)

    def make_private(self) -> None:
        """Send all later writes to memory that nobody else sees."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _map(self._address, layout.SIZE, flags, -1)
