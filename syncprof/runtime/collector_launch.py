"""Starts a collector process, or finds the one that this process had before."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple

from syncprof.ipc import handoff, layout
from syncprof.model.ownership import PACKAGE
from syncprof.runtime import job_spec
from syncprof.unpatched import monotonic_ns, system

# It forks at once, so that the collector is no child of the program's, and os.wait()
# never meets it.
_LAUNCHER = """
import os, sys
os.closerange(5, 1 << 16)
collector = os.fork()
if collector:
    os.pwrite(3, collector.to_bytes(8, sys.byteorder), 0)
    os._exit(0)
os.setsid()
sys.path[:] = sys.argv[2:]
from syncprof.collector.main import main
main(3, 4, int(sys.argv[1]))
"""


class _IdleCollector(NamedTuple):
    address: str
    program: int
    since: int


_idle: _IdleCollector | None = None


def note_idle(address: str) -> None:
    """Remember a collector whose recording has ended. It waits for another."""
    global _idle
    _idle = _IdleCollector(address, system.getpid(), monotonic_ns())


def _earlier_address() -> str:
    """Return the address of the last recording's collector, also from before an exec."""
    if _idle and _idle.program == system.getpid():
        idle_s = (monotonic_ns() - _idle.since) / 1e9
        return _idle.address if idle_s < layout.MAX_IDLE_S / 2 else ""
    job = job_spec.announced()
    return job.collector if job and job.first_pid == system.getpid() else ""


def _import_path() -> list[str]:
    """Return the program's import path, with the standard library first and without its
    own directory.
    """
    standard = os.path.dirname(os.path.dirname(os.__file__))
    paths = [os.path.dirname(PACKAGE.rstrip(os.sep))]
    paths += [path for path in sys.path[1:] if os.path.isabs(path)]
    paths.sort(key=lambda path: not path.startswith(standard) or "-packages" in path)
    return paths


def _environment() -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "PYTHONHOME" or not name.startswith(("PYTHON", "SYNCPROF_STANDBY"))
    }
    environment["OPENBLAS_NUM_THREADS"] = "1"
    environment["OMP_NUM_THREADS"] = "1"
    environment["PYTHONUTF8"] = str(sys.flags.utf8_mode)
    return environment


def _launch(memory: int, listener: int) -> None:
    if not sys.executable or getattr(sys, "frozen", False):
        raise NotImplementedError("there is no interpreter to run it")
    # By way of spare numbers: glibc 2.28 leaves close-on-exec set after dup2(3, 3).
    spare = max(memory, listener, 4) + 1
    moves = (memory, spare), (listener, spare + 1), (spare, 3), (spare + 1, 4)
    actions: list[tuple] = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
    for stream in range(3):
        actions.append((os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0))
    command = [sys.executable, "-S", "-Wignore", "-c", _LAUNCHER]
    command += [str(system.getpid()), *_import_path()]
    # A group of its own keeps a Ctrl-C away. conda's Pythons cannot ask for a session.
    launcher = system.posix_spawn(
        sys.executable, command, _environment(), file_actions=actions, setpgroup=0
    )
    with contextlib.suppress(ChildProcessError):  # the program has reaped it
        system.waitpid(launcher, 0)


def hand_to_collector(memory: int) -> str:
    """Give the shared memory to a collector, and return its address, if it has one."""
    address = _earlier_address()
    if address:
        with contextlib.suppress(OSError):  # it has ended
            handoff.send(address, handoff.PROGRAM, memory)
            return address
    # It listens before the collector has started, so that no child is refused.
    address = handoff.new_address()
    try:
        listener = handoff.listen(address) if handoff.EXISTS else None
    except OSError:
        listener = None
    if listener is None:
        _launch(memory, memory)
        return ""
    with contextlib.closing(listener):
        _launch(memory, listener.fileno())
    return address
