"""Reads the memory of a job's other processes.

Most are loader workers and the like, whose counters say all, and cost next to nothing. One with GPU work,
a rank or training steps gets a forked collector of its own, so that eight ranks do not share one core.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import signal
import time
import warnings
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from typing import Any

from syncprof.analysis.children import as_child
from syncprof.collector.attending import NAP_S, Presence, attend, stand_back, start_heartbeat, view_of
from syncprof.collector.host import Host
from syncprof.collector.job import Job
from syncprof.collector.result import Result
from syncprof.model.ownership import COMMAND_FILE
from syncprof.profile import LOADER_WORKER, Child
from syncprof.stream import door, layout, processes

MOST_UNREAD_BYTES = 1 << 20  # of a guest's timeline, in case it comes to need analysis
MOST_GUESSED_LEADERS = 4
# How long a guest gets to hear that it is dismissed, and then to finish: it waits up to 5 s for its GPU.
HEARING_S, FINISHING_S = 1.5, 7.0
PEERS_S = 3.0  # for other ranks to get as far as the first process
STOPPING_S = 5.0  # with --stop, for the first process to end by itself once the others have


class Guest:
    def __init__(self, pid: int, descriptor: int, may_lead: bool) -> None:
        self.presence, self.may_lead = Presence(pid), may_lead
        self.memory = mmap.mmap(descriptor, layout.SIZE)
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.shared = view_of(self.memory)
        self.header = self.shared.header
        self.header[layout.COLLECTOR_PID] = os.getpid()
        self.pipe: Connection | None = None  # to its own collector
        self.collector = 0

    @property
    def leads(self) -> bool:
        """It has GPU work, a rank or training steps."""
        return bool(self.header[layout.NEEDS_ANALYSIS])

    @cached_property
    def host(self) -> Host:
        return Host(self.shared)

    def trim(self) -> None:
        rings = self.shared.lines, self.shared.marks, self.shared.steps
        if max(ring.backlog for ring in rings) > MOST_UNREAD_BYTES:
            for ring in rings:
                ring.take()
        if self.shared.messages.backlog > MOST_UNREAD_BYTES:
            self.host.read(with_timeline=False)

    def counted(self, job: Job) -> list[Child]:
        """What its counters say so far."""
        if not (result := self.host.counted_result(self.presence.seen_at)):
            return []
        job.note(result)
        functions, header = result.profile.functions, self.header
        if header[layout.IS_LOADER_WORKER]:
            samples, loading_s = header[layout.SAMPLES], header[layout.LOADING_NS] / 1e9
            return [Child(LOADER_WORKER, 1, functions, samples, loading_s, wall_s=result.profile.wall_s)]
        in_command = [function.file == COMMAND_FILE for function in functions]
        if all(in_command):
            job.add_if_users(self.presence.pid, as_child(result.profile))
            return []
        # multiprocessing imports the script into each of its processes, its own helpers too.
        has_worked = self.may_lead or any(in_command) or any(function.name != "<module>" for function in functions)
        return as_child(result.profile) if has_worked else []

    def fork_collector(self) -> None:
        self.pipe, theirs = Pipe()
        self.memory.madvise(mmap.MADV_DOFORK)
        with warnings.catch_warnings():  # our other thread only sleeps
            warnings.simplefilter("ignore")
            self.collector = os.fork()
        if not self.collector:
            try:
                self._collect(theirs)
            finally:
                os._exit(0)
        self.memory.madvise(mmap.MADV_DONTFORK)
        theirs.close()

    def _collect(self, pipe: Connection) -> None:
        os.setsid()
        stand_back()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, 1 << 16)
        header, host, dismissed_at = self.header, self.host, list[float]()
        header[layout.COLLECTOR_PID] = os.getpid()
        start_heartbeat(header)

        def pass_on(result: Result, is_final: bool) -> None:
            with contextlib.suppress(OSError):
                pipe.send((result, is_final))

        def goes_on() -> bool:
            if not dismissed_at and (header[layout.DISMISSED] or pipe.poll()):  # it is readable once it is closed
                dismissed_at.append(time.monotonic())
                header[layout.DISMISSED] = header[layout.DISMISSED] or layout.ASKED_TO_FINISH
            patience = FINISHING_S if header[layout.DISMISSED] == layout.IS_FINISHING else HEARING_S
            if not dismissed_at or time.monotonic() - dismissed_at[0] < patience:
                return True
            return host.pass_on_what_there_is()

        host.pass_on = pass_on
        attend(host, self.shared, self.presence.pid, goes_on)
        header[layout.COLLECTOR_PID] = -1


class Guests:
    def __init__(self, entrance: door.Door | None, program: int = 0) -> None:
        self._door, self._program, self.job = entrance, program, Job()
        self.counted: list[Guest] = []
        self.analysed: list[Guest] = []  # until they have finished
        self.finished: list[Guest] = []  # the latest, which may go on running
        self._is_prepared = False
        self._idle_since = 0.0

    def _prepare(self) -> None:
        import resource

        self._is_prepared = True
        with contextlib.suppress(OSError, ValueError):  # each guest takes a descriptor
            most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 16)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        gc.freeze()  # collecting after each guest is then quick, and forks share more pages

    def _welcome(self) -> None:
        for pid, words, descriptor in door.visits(self._door) if self._door else ():
            if words.startswith(door.FOREIGN):
                self.job.unseen[pid] = words.removeprefix(door.FOREIGN).decode(errors="replace").strip()
            self.job.greeted.add(pid)
            if descriptor is not None:
                self._is_prepared or self._prepare()  # type: ignore[func-returns-value]
                try:
                    self.counted.append(Guest(pid, descriptor, words == door.GUEST_THAT_MAY_LEAD))
                except (OSError, ValueError) as error:
                    self.job.unseen[pid] = f"process {pid}: {error}"
                os.close(descriptor)

    def _serve_counted(self, guest: Guest, wants_leader: bool) -> bool:
        """Says whether it stays among them."""
        header = guest.header
        is_there = guest.presence.holds() and not header[layout.HAS_LEFT]
        is_guess = wants_leader and guest.may_lead and len(self.analysed) < MOST_GUESSED_LEADERS
        if guest.leads or header[layout.IS_ASKED] or is_guess:
            with contextlib.suppress(OSError):  # out of processes: the next round tries again
                guest.fork_collector()
                self.analysed.append(guest)
                self.job.forget_command(guest.presence.pid)
                return False
        if is_there:
            guest.trim()
        else:
            self.job.add_children(guest.counted(self.job))
        return is_there

    def _serve_analysed(self, guest: Guest) -> bool:
        assert guest.pipe
        try:
            while guest.pipe.poll():
                result, is_final = guest.pipe.recv()
                self.job.add_analysed(guest.collector, result, is_final)
                if is_final:
                    self.finished = [*self.finished[-63:], guest]
                    return False
        except (EOFError, OSError):
            if not guest.header[layout.HAS_LEFT]:
                self.job.unseen[guest.presence.pid] = f"process {guest.presence.pid}, whose collector has ended"
            return False
        return True

    def serve(self, wants_leader: bool = False, stops: bool = False) -> None:
        """`wants_leader` says that the first process runs none of the user's code."""
        self._welcome()
        count = len(self.counted) + len(self.analysed)
        self.counted = [guest for guest in self.counted if self._serve_counted(guest, wants_leader)]
        self.analysed = [guest for guest in self.analysed if self._serve_analysed(guest)]
        if len(self.counted) + len(self.analysed) < count:
            gc.collect()  # which unmaps their memory
        with contextlib.suppress(ChildProcessError):
            while self._is_prepared and os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if stops:
            self._stop_the_program()

    def _stop_the_program(self) -> None:
        """Those that had the steps have ended themselves, and it may be waiting for them."""
        stopped = [guest for guest in self.finished if guest.header[layout.HAS_STOPPED]]
        if self.analysed or not stopped or any(processes.is_running(guest.presence.pid) for guest in stopped):
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since > STOPPING_S:
            self.finished = []
            with contextlib.suppress(OSError):
                os.kill(self._program, signal.SIGTERM)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.analysed and time.monotonic() < deadline:
            time.sleep(NAP_S)
            self.serve()

    def dismiss(self) -> list[int]:
        """Returns their process ids."""
        for guest in (present := [*self.counted, *self.analysed]):
            guest.header[layout.DISMISSED] = guest.header[layout.DISMISSED] or layout.ASKED_TO_FINISH
        return [guest.presence.pid for guest in present]

    def joined(self, own: Result | None, terms: dict[str, Any], is_last: bool, wants_leader: bool) -> Result | None:
        """With `is_last`, nothing more is recorded, so the guests are finished first."""
        self.serve(wants_leader)
        if is_last:
            self._wait(PEERS_S if own and own.profile.rank is not None else 0)
            self.dismiss()
            self._wait(2 * FINISHING_S)
        return self.job.joined(own, [child for guest in self.counted for child in guest.counted(self.job)], terms)
