"""The side of `syncprof attach` that finds a job's processes and asks them to record."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterable

from syncprof.errors import SyncprofError
from syncprof.ipc import handoff, processes
from syncprof.model.ownership import PACKAGE
from syncprof.multiprocess import remote_exec, standby
from syncprof.runtime.job_spec import JobSpec


def _has_mapping(pid: int, name: str) -> bool:
    return f"memfd:{name}".encode() in processes.read(pid, "maps")


def _is_python(pid: int) -> bool:
    return bool(
        re.search(
            rb"/(lib)?python[\d.]*t?(\.so[\d.]*)?$",
            processes.read(pid, "maps"),
            re.MULTILINE,
        )
    )


def check_process(pid: int) -> None:
    if not handoff.EXISTS:
        raise SyncprofError("attach works only on Linux")
    if not 0 < pid < 2**31 or not processes.is_running(pid):
        raise SyncprofError(f"there is no process {pid}")
    if os.stat(f"/proc/{pid}").st_uid != os.geteuid():
        raise SyncprofError(
            f"process {pid} belongs to another user, and only a job's own user can attach to it"
        )


class AttachClient:
    """Asks the job's processes to record, new ones too, and tells those that answer
    how.
    """

    def __init__(self, pid: int, job: JobSpec, follows_children: bool) -> None:
        self._pid = pid
        self._follows_children = follows_children
        self._answers = {
            handoff.HELLO: job.encode().encode(),
            handoff.WHERE: os.fsencode(PACKAGE),
        }
        self._listeners: dict[int, handoff.Listener] = {}
        self._done: set[int] = {os.getpid()}
        self._refusal = ""
        self.answered: set[int] = set()

    def _ask(self, pid: int) -> bool:
        """Say whether it can be asked at all."""
        if _has_mapping(pid, standby.MARK):
            os.kill(pid, standby.SIGNAL)
        elif not hasattr(sys, "remote_exec") or not _is_python(pid):
            return False
        else:
            try:
                sys.remote_exec(pid, remote_exec.__file__)
            except (RuntimeError, PermissionError) as error:
                self._refusal = f" ({error})"
                return False
        return True

    def call(self, joined: set[int]) -> None:
        pids = (
            processes.with_descendants(self._pid)
            if self._follows_children
            else [self._pid]
        )
        for pid in (pid for pid in pids if pid not in self._done | joined):
            try:
                if pid not in self._listeners:
                    self._listeners[pid] = handoff.listen(
                        handoff.address_for_attach(pid)
                    )
                if not self._ask(pid):
                    self._listeners.pop(pid).close()
            except ProcessLookupError:
                self._done.add(pid)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise SyncprofError(
                        f"another `syncprof attach` is recording process {pid}"
                    ) from None
        for pid in self._listeners.keys() - set(pids):
            self._listeners.pop(pid).close()
        if not self._listeners and not self.answered:
            raise SyncprofError(self._why_not())

    def _why_not(self) -> str:
        if not processes.is_running(self._pid):
            return f"process {self._pid} has ended"
        if _has_mapping(self._pid, "syncprof"):
            return _already_recorded(self._pid)
        other_way = (
            f"attaching unprepared failed{self._refusal}"
            if self._refusal
            else "Python 3.14 needs no preparing"
        )
        return (
            f"process {self._pid} is not prepared: start it with `syncprof run --standby`, "
            f"or with SYNCPROF_STANDBY=1 if it imports syncprof; {other_way}"
        )

    def listen(self) -> None:
        for pid, listener in self._listeners.items():
            for greeting in (
                greeting
                for greeting in handoff.accept_pending(listener, self._answers)
                if greeting.words != handoff.WHERE
            ):
                if greeting.words == handoff.BUSY and not self.answered:
                    raise SyncprofError(_already_recorded(pid))
                self._done.add(pid)
                self.answered.add(pid)

    def silent(self, joined: set[int]) -> list[int]:
        """Return those that stand by and have not answered."""
        return [
            pid
            for pid in self._listeners.keys() - self.answered - joined
            if _has_mapping(pid, standby.MARK)
        ]

    def hang_up(self, dismissed: Iterable[int]) -> None:
        """End the recording of each process.

        One that is blocked in a wait hears that it is dismissed only if it is woken.
        """
        while self._listeners:
            self._listeners.popitem()[1].close()
        for pid in dismissed:
            with contextlib.suppress(OSError):
                self._ask(pid)


def _already_recorded(pid: int) -> str:
    return f"process {pid} is being recorded already; `syncprof report --watch FILE` shows a run in progress"
