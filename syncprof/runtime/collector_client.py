"""The program's end of the shared memory, which has a collector at its other end."""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable
from typing import Any

from syncprof.importing import AsideFromProgram, import_ours
from syncprof.ipc import handoff, layout, processes
from syncprof.ipc.memory import SharedMemory, nameless_file
from syncprof.ipc.messages import (
    Goodbye,
    Message,
    Question,
    Request,
    SaveRecording,
    encode,
)
from syncprof.ipc.ring import Inbox, Outbox
from syncprof.ipc.settings import Reply
from syncprof.options import RECORDING_ENDING
from syncprof.runtime import collector_launch
from syncprof.runtime.held_signals import held_signals
from syncprof.unpatched import RLock, monotonic_ns, sleep, system

MAX_SILENCE_NS = 10_000_000_000  # its heart beats from a thread of its own
MAX_WELCOME_NS = 30_000_000_000  # for a running collector to take the memory
MAX_JOB_SAVE_NS = 25_000_000_000
POLL_S = 0.001


class CollectorLost(Exception):
    """It died, or has stopped answering."""


class CollectorClient:
    def __init__(self, job_address: str = "", *, may_lead: bool = False) -> None:
        """With `job_address`, use that job's collector, or raise CollectorLost."""
        self.address = job_address
        self.problem = ""  # why no collector process started
        self._is_child = bool(job_address)
        self._started = monotonic_ns()
        self._memory: SharedMemory | None = None
        self._server: Any = None  # where the collector runs in this process
        if hasattr(os, "posix_spawn"):
            self._connect(may_lead)
        self.is_remote = self._memory is not None
        view = self._memory.view if self._memory else _private_memory()
        self.shared: layout.Shared = layout.Shared(view)
        if not self.is_remote:
            server = import_ours("syncprof.collector.server")
            self._server = server.CollectorServer(self.shared)
        self._outbox = Outbox(self.shared.messages)
        self._inbox = Inbox(self.shared.replies)
        self._numbers = itertools.count(1)
        self._replies: dict[int, Reply] = {}
        self._reading = RLock()
        self._is_closed = False
        path = _recording_path()
        if path:
            self.send(SaveRecording(path))

    def send(self, message: Message) -> None:
        self._outbox.send(encode(message))

    def _connect(self, may_lead: bool) -> None:
        try:
            descriptor = nameless_file()
            try:
                self._memory = self._share(descriptor, may_lead)
            finally:
                system.close(descriptor)
        except (OSError, NotImplementedError) as error:
            if self._is_child:
                raise CollectorLost("the job's collector has ended") from None
            reason = getattr(error, "strerror", None) or error
            self.problem = f"no collector process started ({reason})"

    def _share(self, descriptor: int, may_lead: bool) -> SharedMemory:
        system.ftruncate(descriptor, layout.SIZE)
        memory = SharedMemory(descriptor)
        memory.view.cast("q")[layout.HEARTBEAT] = self._started
        if self._is_child:
            greeting = handoff.CHILD_THAT_MAY_LEAD if may_lead else handoff.CHILD
            handoff.send(self.address, greeting, descriptor)
        else:
            self.address = collector_launch.hand_to_collector(descriptor)
        return memory

    @property
    def is_backed_up(self) -> bool:
        return self._outbox.is_backed_up

    def _check_collector(self) -> None:
        pid = self.shared.header[layout.COLLECTOR_PID]
        if pid:
            is_lost = not processes.is_running(pid)
        else:
            is_lost = monotonic_ns() - self._started > MAX_WELCOME_NS
        if is_lost and not self._is_closed:
            self.shared.header[layout.COLLECTOR_PID] = -1
            raise CollectorLost("the collector process has ended")

    def _read_replies(self) -> None:
        with held_signals(), self._reading:
            if self._server:
                with AsideFromProgram():  # it imports each format when it is needed
                    self._server.serve()
            for number, fields in self._inbox.receive():
                self._replies[number] = Reply(*fields)

    def poll(self) -> None:
        """Call this now and then. Raises CollectorLost."""
        self._outbox.flush()
        if self.is_remote:
            self._check_collector()
        elif not self._reading._is_owned():
            self._read_replies()

    def post(self, request: Request, session: int) -> None:
        """Ask for something that needs no reply."""
        self.send(Question(0, request, session))

    def ask(
        self,
        request: Request,
        session: int,
        on_interruption: Callable[[BaseException], None],
    ) -> Reply:
        """Wait for a reply, also through a Ctrl-C. Raises CollectorLost.

        Any number of threads may wait at once. The reply is empty if the recording ends
        first, or if a signal handler asks while its thread is reading replies.
        """
        number = next(self._numbers)
        self.send(Question(number, request, session))
        asked_at = monotonic_ns()
        header = self.shared.header
        while not self._is_closed and not self._reading._is_owned():
            try:
                header[layout.IS_ASKED] = 1  # which makes the collector look more often
                self._outbox.flush()
                self._read_replies()
                if number in self._replies:
                    break
                if self.is_remote:
                    self._check_collector()
                    last_heard = max(header[layout.HEARTBEAT], asked_at)
                    if monotonic_ns() - last_heard > MAX_SILENCE_NS:
                        raise CollectorLost("the collector process does not answer")
                    sleep(POLL_S)
            except CollectorLost:
                raise
            except BaseException as interruption:
                on_interruption(interruption)
        header[layout.IS_ASKED] = 0
        return self._replies.pop(number, Reply())

    def _wait_for_job_save(self) -> None:
        header = self.shared.header
        deadline = monotonic_ns() + MAX_JOB_SAVE_NS
        while header[layout.AWAITS_SAVE] and monotonic_ns() < deadline:
            collector = header[layout.JOB_COLLECTOR_PID]
            if collector and not processes.is_running(collector):
                return
            self._outbox.flush()
            sleep(POLL_S)

    def close(self, *, is_forked: bool = False) -> None:
        """Leave the collector.

        Late writes go to private memory from here on. So do a forked child's.
        """
        self._is_closed = True
        try:
            if not is_forked:
                self.send(Goodbye())
                self.shared.header[layout.HAS_LEFT] = 1
                if not self._is_child:
                    collector_launch.note_idle(self.address)
                self._wait_for_job_save()
        finally:
            if self._memory:
                self._memory.make_private()
            self._server = None


def _private_memory() -> memoryview:
    flags = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    return memoryview(mmap.mmap(-1, layout.SIZE, **flags))


def _recording_path() -> str:
    """Return where the raw records are saved for a bug report, if the user asked for
    that.
    """
    directory = os.environ.get("SYNCPROF_RECORDING", "").strip()
    if not directory:
        return ""
    name = f"{system.getpid()}-{system.urandom(4).hex()}{RECORDING_ENDING}"
    return os.path.join(os.path.abspath(os.path.expanduser(directory)), name)
