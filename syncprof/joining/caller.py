"""The side of `syncprof attach` that finds a job's processes and asks them to record."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterable

from syncprof.errors import SyncprofError
from syncprof.joining import remote, standby
from syncprof.model.ownership import PACKAGE
from syncprof.recording.family import Job
from syncprof.stream import door, processes


def _has_mapping(pid: int, name: str) -> bool:
    return f"memfd:{name}".encode() in processes.read(pid, "maps")


def _is_python(pid: int) -> bool:
    return bool(re.search(rb"/(lib)?python[\d.]*t?(\.so[\d.]*)?$", processes.read(pid, "maps"), re.MULTILINE))


def check_process(pid: int) -> None:
    if not door.EXISTS:
        raise SyncprofError("attach works only on Linux")
    if not 0 < pid < 2**31 or not processes.is_running(pid):
        raise SyncprofError(f"there is no process {pid}")
    if os.stat(f"/proc/{pid}").st_uid != os.geteuid():
        raise SyncprofError(f"process {pid} belongs to another user, and only a job's own user can attach to it")


class Caller:
    """Asks the job's processes to record, new ones too, and tells those that answer how."""

    def __init__(self, pid: int, job: Job, follows_children: bool) -> None:
        self._pid, self._follows_children = pid, follows_children
        self._answers = {door.HELLO: job.encode().encode(), door.WHERE: os.fsencode(PACKAGE)}
        self._doors: dict[int, door.Door] = {}
        self._done: set[int] = {os.getpid()}
        self._refusal = ""
        self.answered: set[int] = set()

    def _ask(self, pid: int) -> bool:
        """Says whether it can be asked at all."""
        if _has_mapping(pid, standby.MARK):
            os.kill(pid, standby.SIGNAL)
        elif not hasattr(sys, "remote_exec") or not _is_python(pid):
            return False
        else:
            try:
                sys.remote_exec(pid, remote.__file__)
            except (RuntimeError, PermissionError) as error:
                self._refusal = f" ({error})"
                return False
        return True

    def call(self, joined: set[int]) -> None:
        pids = processes.with_descendants(self._pid) if self._follows_children else [self._pid]
        for pid in (pid for pid in pids if pid not in self._done | joined):
            try:
                if pid not in self._doors:
                    self._doors[pid] = door.open_door(door.name_for_attach(pid))
                if not self._ask(pid):
                    self._doors.pop(pid).close()
            except ProcessLookupError:
                self._done.add(pid)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise SyncprofError(f"another `syncprof attach` is recording process {pid}") from None
        for pid in self._doors.keys() - set(pids):
            self._doors.pop(pid).close()
        if not self._doors and not self.answered:
            raise SyncprofError(self._why_not())

    def _why_not(self) -> str:
        if not processes.is_running(self._pid):
            return f"process {self._pid} has ended"
        if _has_mapping(self._pid, "syncprof"):
            return _already_recorded(self._pid)
        other_way = f"attaching unprepared failed{self._refusal}" if self._refusal else "Python 3.14 needs no preparing"
        return (
            f"process {self._pid} is not prepared: start it with `syncprof run --standby`, "
            f"or with SYNCPROF_STANDBY=1 if it imports syncprof; {other_way}"
        )

    def listen(self) -> None:
        for pid, entrance in self._doors.items():
            for visit in (visit for visit in door.visits(entrance, self._answers) if visit.words != door.WHERE):
                if visit.words == door.BUSY and not self.answered:
                    raise SyncprofError(_already_recorded(pid))
                self._done.add(pid)
                self.answered.add(pid)

    def silent(self, joined: set[int]) -> list[int]:
        """Those that stand by and have not answered."""
        return [pid for pid in self._doors.keys() - self.answered - joined if _has_mapping(pid, standby.MARK)]

    def hang_up(self, dismissed: Iterable[int]) -> None:
        """One that is blocked in a wait hears that it is dismissed only if it is woken."""
        while self._doors:
            self._doors.popitem()[1].close()
        for pid in dismissed:
            with contextlib.suppress(OSError):
                self._ask(pid)


def _already_recorded(pid: int) -> str:
    return f"process {pid} is being recorded already; `syncprof report --watch FILE` shows a run in progress"
