"""What a program's child processes are told: that their parent does the reporting, and how to join in."""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from typing import Any, NamedTuple

from syncprof.model.ownership import PACKAGE

PARENT_VARIABLE, JOB_VARIABLE = "SYNCPROF_PARENT", "SYNCPROF_JOB"
HOOK_FOLDER = os.path.join(PACKAGE, "joining", "hook")
_FIRST_PID = os.getpid()


class Job(NamedTuple):
    """The terms on which a process records for another's report."""

    door: str = ""  # none while nothing is being recorded
    options: dict[str, Any] = {}
    patterns: tuple[str, ...] = ()
    is_run: bool = False  # under `syncprof run`, all of the user's code is recorded, and `profile` is a builtin
    is_attach: bool = False
    stands_by: bool = False
    folder: str = ""  # of the main script
    # Of the nearest ancestor that has joined:
    pid: int = 0
    rank: tuple[int, int, bool] = 0, 1, False

    def encode(self) -> str:
        return marshal.dumps(tuple(self)).hex()

    @classmethod
    def decode(cls, text: str) -> Job:
        return cls(*marshal.loads(bytes.fromhex(text)))


def _interpreter() -> str:
    """The start-up hook works this out too."""
    return f"{zlib.crc32(repr((sys.version, getattr(sys, 'abiflags', ''))).encode()):x}"


def announce(job: Job, with_hook: bool = False) -> None:
    """To the processes that this one starts. With the hook, they need not import syncprof to hear of it."""
    os.environ[JOB_VARIABLE] = f"{job.door} {_interpreter()} {job._replace(pid=os.getpid()).encode()}"
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if with_hook and HOOK_FOLDER not in folders:
        os.environ["PYTHONPATH"] = os.pathsep.join([HOOK_FOLDER, *folders])


def withdraw() -> None:
    """From an outer job, since this process begins one of its own."""
    os.environ.pop(JOB_VARIABLE, None)


def announced() -> Job | None:
    try:
        _, interpreter, job = os.environ.get(JOB_VARIABLE, "").split(" ")
        return Job.decode(job) if interpreter == _interpreter() else None
    except (ValueError, TypeError, EOFError):
        return None


def announce_rank(rank: tuple[int, int, bool]) -> None:
    """Children inherit a rank's variables, and must not take its rank for their own."""
    if (job := announced()) and job.pid == os.getpid() and job.rank != rank:
        announce(job._replace(rank=rank))


def _identity() -> str:
    """Ranks that a launcher starts from the program itself are peers, not children."""
    return f"{os.environ.get('RANK', '').strip()}.{os.environ.get('LOCAL_RANK', '').strip()}"


def _token(file: str) -> str:
    return f"{zlib.crc32(os.path.realpath(file).encode(errors='replace')):x}"


def claim(file: str | None) -> None:
    """This process reports on `file`, or with None, on everything."""
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE) or " ").split(" ")
    claimed = claimed if pid == str(os.getpid()) else []
    token = "*" if file is None else _token(file)
    if token not in claimed:
        os.environ[PARENT_VARIABLE] = " ".join([str(os.getpid()), _identity(), *claimed, token])


def is_of_multiprocessing() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and hasattr(multiprocessing, "parent_process"):
        if multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False):
            return True
    return "from multiprocessing." in command()


def may_lead() -> bool:
    """It is a program in its own right."""
    return not is_of_multiprocessing() and not command()


def command() -> str:
    """The code that this Python was given with -c."""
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
    return os.getpid() != _FIRST_PID or (pid != str(os.getpid()) and identity == _identity() and is_claimed)
