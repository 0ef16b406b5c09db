"""What a program's child processes are told: that their parent does the reporting, and
how to join in.
"""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from os.path import realpath
from typing import Any, NamedTuple

from syncprof.ipc.messages import as_plain_data
from syncprof.ipc.settings import Kernprof
from syncprof.model.ownership import PACKAGE
from syncprof.options import Files
from syncprof.unpatched import system

PARENT_VARIABLE = "SYNCPROF_PARENT"
JOB_VARIABLE = "SYNCPROF_JOB"
HOOK_VARIABLE = "SYNCPROF_HOOK"  # syncprof.pth runs the file that this names
HOOK_FILE = os.path.join(PACKAGE, "multiprocess", "hook", "startup.py")
_FIRST_PID = system.getpid()


class JobSpec(NamedTuple):
    """How a process records for another's report, or goes on after an exec."""

    address: str = ""  # of the collector, while children are followed
    collector: str = ""  # the same for the first process, which always reaches it
    options: dict[str, Any] = {}
    files: Files = Files()
    kernprof: Kernprof | None = None
    patterns: tuple[str, ...] = ()
    typed_patterns: tuple[tuple[str, str], ...] = ()
    is_run: bool = False  # all user code is recorded, and `profile` is a builtin
    is_command: bool = False  # the first process has become another program
    is_attach: bool = False
    is_for_children: bool = True
    stands_by: bool = False
    directory: str = ""  # of the main script
    first_pid: int = 0
    # Of the nearest ancestor that has joined:
    pid: int = 0
    rank: tuple[int, int, bool] = 0, 1, False

    @property
    def is_started_by_command(self) -> bool:
        """Whether no process between this one and the command waits for the profile."""
        return self.is_command and self.pid in (self.first_pid, system.getpid())

    def encode(self) -> str:
        return marshal.dumps(as_plain_data(self)).hex()

    @classmethod
    def decode(cls, text: str) -> JobSpec:
        job = cls(*marshal.loads(bytes.fromhex(text)))
        kernprof = job.kernprof and Kernprof(*job.kernprof)
        return job._replace(files=Files(*job.files), kernprof=kernprof)


def _interpreter() -> str:
    """Identify this Python. The start-up hook works this out too."""
    return f"{zlib.crc32(repr((sys.version, getattr(sys, 'abiflags', ''))).encode()):x}"


def announce(job: JobSpec, *, with_hook: bool = False) -> None:
    """Tell the processes that this one starts.

    With the hook, they need not import syncprof to hear of it.
    """
    job = job._replace(pid=system.getpid())
    audience = "*" if job.is_for_children else str(job.first_pid)
    os.environ[JOB_VARIABLE] = " ".join(
        [job.address, _interpreter(), audience, job.encode()]
    )
    if with_hook:
        os.environ[HOOK_VARIABLE] = HOOK_FILE


def announced() -> JobSpec | None:
    try:
        _, interpreter, _, job = os.environ.get(JOB_VARIABLE, "").split(" ")
        return JobSpec.decode(job) if interpreter == _interpreter() else None
    except (ValueError, TypeError, EOFError):
        return None


def withdraw() -> None:
    """Leave an outer job, since this process begins one of its own."""
    os.environ.pop(JOB_VARIABLE, None)


def withdraw_collector() -> None:
    """Tell later children that there is nobody to record for, since the report has been
    made.
    """
    job = announced()
    if job and job.first_pid == system.getpid():
        announce(job._replace(address="", collector=""))


def announce_rank(rank: tuple[int, int, bool]) -> None:
    """Tell children this process's rank.

    Children inherit a rank's variables, and must not take its rank for their own.
    """
    job = announced()
    if job and job.pid == system.getpid() and job.rank != rank:
        announce(job._replace(rank=rank))


def _identity() -> str:
    """Identify this process within its job.

    Ranks that a launcher starts from the program itself are peers, not children.
    """
    return f"{os.environ.get('RANK', '').strip()}.{os.environ.get('LOCAL_RANK', '').strip()}"


def _token(file: str) -> str:
    return f"{zlib.crc32(realpath(file).encode(errors='replace')):x}"


def claim(file: str | None) -> None:
    """Note that this process reports on `file`, or with None, on everything."""
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE) or " ").split(" ")
    claimed = claimed if pid == str(system.getpid()) else []
    token = "*" if file is None else _token(file)
    if token not in claimed:
        os.environ[PARENT_VARIABLE] = " ".join(
            [str(system.getpid()), _identity(), *claimed, token]
        )


def is_of_multiprocessing() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and hasattr(multiprocessing, "parent_process"):
        if multiprocessing.parent_process() or getattr(
            multiprocessing.current_process(), "_inheriting", False
        ):
            return True
    return "from multiprocessing." in command()


def may_lead() -> bool:
    """Tell whether this process is a program in its own right."""
    return not is_of_multiprocessing() and not command()


def command() -> str:
    """Return the code that this Python was given with -c."""
    for flag, value in zip(sys.orig_argv[1:], sys.orig_argv[2:]):
        if flag[:1] + flag[-1:] == "-c":
            return value
        if flag == "-m" or flag.endswith(".py"):
            break
    return ""


def is_child(file: str) -> bool:
    if is_of_multiprocessing():
        return True
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE, "") + " ").split(" ")
    is_claimed = "*" in claimed or (bool(pid) and _token(file) in claimed)
    return system.getpid() != _FIRST_PID or (
        pid != str(system.getpid()) and identity == _identity() and is_claimed
    )
