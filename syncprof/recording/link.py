"""The program's end of the shared memory, and the collector at its other end."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable
from threading import RLock
from typing import Any

from syncprof.importing import AsideFromProgram, import_ours
from syncprof.model.ownership import PACKAGE
from syncprof.stream import door, layout, processes
from syncprof.stream.ring import Inbox, Outbox

SILENCE_NS = 10_000_000_000  # of a collector that is stopped; it beats from a thread of its own
WELCOME_NS = 30_000_000_000  # for a job's collector to take a guest's memory
# It forks at once, so that the collector is no child of the program's, and os.wait() never meets it.
_LAUNCHER = """
import os, sys
os.closerange(5, 1 << 16)
if collector := os.fork():
    os.pwrite(3, collector.to_bytes(8, sys.byteorder), 0)
    os._exit(0)
os.setsid()
sys.path[:] = sys.argv[2:]
from syncprof.collector.process import main
main(3, 4, int(sys.argv[1]))
"""
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1


class CollectorLost(Exception):
    """It died, or has stopped answering."""


def _map(address: int | None, flags: int, descriptor: int, size: int = layout.SIZE) -> int:
    """Not through the mmap module, which would hold a descriptor that the program could close or reuse."""
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    mapped = library.mmap(
        ctypes.c_void_p(address), ctypes.c_size_t(size), protection, flags, descriptor, ctypes.c_long(0)
    )
    if mapped == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _nameless_file(name: str = "syncprof") -> int:
    """In memory where the system can, since a write to a mapped file on a full disk kills the process."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if door.EXISTS else None  # conda's os module lacks it
    if create and (descriptor := create(name.encode(), _MFD_CLOEXEC)) >= 0:
        return descriptor
    path = os.path.join(os.environ.get("TMPDIR", "/tmp"), f"memfd:{name}-{os.urandom(8).hex()}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def leave_mark(name: str) -> None:
    """An empty mapping, whose name shows in /proc."""
    descriptor = _nameless_file(name)
    try:
        _map(None, mmap.MAP_PRIVATE, descriptor, 1)
    finally:
        os.close(descriptor)


def _launch(descriptor: int, entrance: int) -> None:
    paths = [os.path.dirname(PACKAGE.rstrip(os.sep)), *(path for path in sys.path[1:] if os.path.isabs(path))]
    paths.sort(
        key=lambda path: not path.startswith(os.path.dirname(os.path.dirname(os.__file__))) or "-packages" in path
    )
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "PYTHONHOME" or not name.startswith(("PYTHON", "SYNCPROF_STANDBY"))
    }
    environment |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONUTF8": str(sys.flags.utf8_mode)}
    spare = max(descriptor, entrance, 4) + 1
    actions: list[Any] = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((entrance, spare), (descriptor, 3), (spare, 4))]
    actions += [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    command = [sys.executable, "-S", "-Wignore", "-c", _LAUNCHER, str(os.getpid()), *paths]
    # A group of its own keeps a Ctrl-C away. conda's Pythons cannot ask for a session here.
    launcher = os.posix_spawn(sys.executable, command, environment, file_actions=actions, setpgroup=0)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored, or a handler has reaped it
        os.waitpid(launcher, 0)


def _launch_with_door(descriptor: int) -> str:
    """Returns the door's name. It is open before the collector has started, so that no child finds it shut."""
    try:
        entrance = door.open_door(name := door.new_name()) if door.EXISTS else None
    except OSError:
        entrance = None
    if entrance is None:
        _launch(descriptor, descriptor)
        return ""
    with contextlib.closing(entrance):
        _launch(descriptor, entrance.fileno())
    return name


class Link:
    def __init__(self, is_brief: bool, jobs_door: str = "", may_lead: bool = False) -> None:
        """A brief recording, and one on a system that starts no collector, hosts it in this process.

        With `jobs_door`, it is a guest of that job's collector, and raises CollectorLost if nobody is there.
        """
        self._address, self._host, self._is_serving = 0, None, False
        self.door, self.problem = jobs_door, ""
        self._lock = RLock()
        self._started = time.monotonic_ns()
        memory = None
        if not is_brief and hasattr(os, "posix_spawn"):
            try:
                memory = self._share(door.GUEST_THAT_MAY_LEAD if may_lead else door.GUEST)
            except (OSError, NotImplementedError) as error:
                if jobs_door:
                    raise CollectorLost("the job's collector has ended") from None
                self.problem = f"no collector process started ({getattr(error, 'strerror', None) or error})"
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        self.is_remote = memory is not None
        self.shared = layout.Shared(memory or memoryview(mmap.mmap(-1, layout.SIZE, **private)))
        self._outbox, self._inbox = Outbox(self.shared.messages), Inbox(self.shared.replies)
        self.send = self._outbox.send
        self._questions = 0

    def _share(self, greeting: bytes) -> memoryview:
        if not sys.executable or getattr(sys, "frozen", False):
            raise NotImplementedError("there is no interpreter to run it")
        descriptor = _nameless_file()
        try:
            os.ftruncate(descriptor, layout.SIZE)
            address = _map(None, mmap.MAP_SHARED, descriptor)
            memory = (ctypes.c_char * layout.SIZE).from_address(address)
            unmap = ctypes.CDLL(None).munmap
            # Only when the last view has gone: a recorder may be called once more.
            weakref.finalize(memory, unmap, ctypes.c_void_p(address), ctypes.c_size_t(layout.SIZE)).atexit = False
            view = memoryview(memory).cast("B")
            view.cast("q")[layout.HEARTBEAT] = self._started
            if self.door:
                door.knock(self.door, greeting, descriptor)
            else:
                self.door = _launch_with_door(descriptor)
        finally:
            os.close(descriptor)
        self._address = address
        return view

    @property
    def is_backed_up(self) -> bool:
        return self._outbox.is_backed_up

    def _check(self) -> None:
        header = self.shared.header
        if header[layout.COLLECTOR_PID] and not processes.is_running(header[layout.COLLECTOR_PID]):
            header[layout.COLLECTOR_PID] = -1
        is_unwelcome = not header[layout.COLLECTOR_PID] and time.monotonic_ns() - self._started > WELCOME_NS
        if header[layout.COLLECTOR_PID] < 0 or is_unwelcome:
            raise CollectorLost("the collector process has ended")

    def _serve_here(self) -> None:
        self._is_serving = True  # a finalizer can run the program's lines, and so tick, in the middle of this
        try:
            self._host = self._host or import_ours("syncprof.collector.host").Host(self.shared)
            with AsideFromProgram():  # it imports more as it goes
                self._host.serve()
        finally:
            self._is_serving = False

    def tend(self) -> None:
        """Now and then. Raises CollectorLost."""
        self._outbox.flush()
        if self.is_remote:
            self._check()
        elif time.monotonic_ns() - self._started > 1_000_000_000 and not self._is_serving:
            with self._lock:
                self._serve_here()

    def post(self, *question: Any) -> None:
        """For what needs no answer."""
        self.send("ask", 0, *question)

    def ask(self, *question: Any, on_interruption: Callable[[BaseException], None]) -> dict[str, Any]:
        """Waits for the answer, also through a Ctrl-C. Raises CollectorLost."""
        with self._lock:
            self._questions += 1
            self.send("ask", self._questions, *question)
            header, asked = self.shared.header, time.monotonic_ns()
            header[layout.IS_ASKED] = 1
            while True:
                try:
                    self._outbox.flush()
                    if not self.is_remote:
                        self._serve_here()
                    for number, answer in self._inbox.receive():
                        if number == self._questions:
                            header[layout.IS_ASKED] = 0
                            return answer
                    if self.is_remote:
                        self._check()
                        if time.monotonic_ns() - max(header[layout.HEARTBEAT], asked) > SILENCE_NS:
                            raise CollectorLost("the collector process does not answer")
                        time.sleep(0.001)
                except CollectorLost:
                    raise
                except BaseException as interruption:
                    on_interruption(interruption)

    def close(self, is_forked: bool = False) -> None:
        """Late writes go to private memory from here on. So do a forked child's."""
        if not is_forked:
            self.send("goodbye")
            self.shared.header[layout.HAS_LEFT] = 1
        if self._address:
            _map(self._address, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1)
        self._address, self._host = 0, None
