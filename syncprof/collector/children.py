"""Keeps track of a job's other processes.

Most are DataLoader workers and the like, whose counters say all, and cost next to
nothing. One with GPU work, a rank or training steps gets a forked collector of its own,
so that eight ranks do not share one core.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import time

from syncprof.collector.child_process import FINISHING_S, ChildProcess
from syncprof.collector.ingest.result import Result
from syncprof.collector.job_results import JobResults
from syncprof.collector.serve_loop import NAP_S
from syncprof.ipc import handoff, layout, processes
from syncprof.ipc.memory import SharedMemory
from syncprof.ipc.settings import JobReport

MAX_GUESSED_LEADERS = 4
MAX_FINISHED = 64
SPARE_DESCRIPTORS = 16  # for greetings and for saving
PEERS_S = 3.0  # for other ranks to get as far as the first process
STOPPING_S = 5.0  # with --stop, for the first process to end once the others have
NO_STDERR = -1


def _raise_descriptor_limit() -> int:
    """Allow as many forked collectors as can be, since each takes a descriptor.

    Return how many.
    """
    import resource

    with contextlib.suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class ChildRegistry:
    def __init__(self, listener: handoff.Listener | None, program: int = 0) -> None:
        self._listener = listener
        self._program = program
        self._max_analysed = max(_raise_descriptor_limit() - SPARE_DESCRIPTORS, 1)
        self._idle_since: float | None = None
        self.job = JobResults()
        self.counted: list[ChildProcess] = []
        self.analysed: list[ChildProcess] = []  # until they have finished
        self.finished: list[ChildProcess] = []  # the latest, which may go on running
        self.awaiting_save: list[ChildProcess] = []
        # What the first process has handed over.
        self.next_recordings: list[layout.Shared] = []
        self.command_stderr: int | None = None

    @property
    def present(self) -> list[ChildProcess]:
        return [*self.counted, *self.analysed]

    @property
    def has_command_children(self) -> bool:
        """Whether any Python that a command has started is still recording."""
        return any(child.awaits_save or child.leads for child in self.present)

    # Greetings

    def accept(self) -> None:
        """Take the connections that are waiting.

        Whoever comes after the first process's next recording belongs to that one.
        """
        if not self._listener or self.next_recordings:
            return
        for greeting in handoff.accept_pending(self._listener):
            self._greet(greeting)
            if self.next_recordings:
                return

    def _greet(self, greeting: handoff.Greeting) -> None:
        pid, words, descriptor = greeting
        self.job.greeted.add(pid)
        if words == handoff.COMMAND and pid == self._program:
            self._close_stderr()
            self.command_stderr = NO_STDERR if descriptor is None else descriptor
        elif words.startswith(handoff.FOREIGN):
            name = words.removeprefix(handoff.FOREIGN).decode(errors="replace")
            self.job.unseen[pid] = name.strip()
        elif descriptor is not None:
            try:
                self._take_memory(pid, words, SharedMemory(descriptor))
            except OSError as error:
                self.job.unseen[pid] = f"process {pid}: {error}"
            os.close(descriptor)
        elif words != handoff.HELLO:
            self.job.unseen[pid] = f"process {pid}: too many open files"

    def _take_memory(self, pid: int, words: bytes, memory: SharedMemory) -> None:
        if words == handoff.PROGRAM and pid == self._program:
            self.next_recordings.append(memory.for_collector())
        else:
            may_lead = words == handoff.CHILD_THAT_MAY_LEAD
            self.counted.append(ChildProcess(pid, memory, may_lead=may_lead))

    def turn_away(self, timeout_s: float) -> None:
        """Wait for a greeting between jobs.

        A child that comes now has no report to join.
        """
        assert self._listener
        select.select([self._listener], [], [], timeout_s)
        self.accept()
        if not self.next_recordings:
            self.begin_new_job()

    def begin_new_job(self) -> None:
        for child in self.present:
            child.let_go()
        self.release_awaiting()
        self.job = JobResults()
        self.counted = []
        self.analysed = []
        self.finished = []
        self._close_stderr()
        self._reap()

    def _close_stderr(self) -> None:
        """Close stderr, since whoever reads it waits until nobody has it open."""
        if self.command_stderr not in (None, NO_STDERR):
            os.close(self.command_stderr)
        self.command_stderr = None

    def close(self) -> None:
        self.begin_new_job()
        if self._listener:
            self._listener.close()

    # Serving

    def _serve_counted(self, child: ChildProcess, wants_leader: bool) -> bool:
        """Return whether it stays among them."""
        is_there = child.liveness.holds() and not child.header[layout.HAS_LEFT]
        is_guess = (
            wants_leader and child.may_lead and len(self.analysed) < MAX_GUESSED_LEADERS
        )
        if child.leads or child.header[layout.IS_ASKED] or is_guess:
            if len(self.analysed) < self._max_analysed and child.fork_collector():
                self.analysed.append(child)
                self.job.forget_command(child.pid)
                return False
            if self.analysed:  # it gets its turn when one of those has finished
                child.keep_waiting()
                return True
            if child.leads and not is_there:
                self.job.unseen[child.pid] = (
                    f"the GPU work and steps of process {child.pid}"
                )
        if is_there:
            child.keep_waiting()
        else:
            self.job.add_children(child.counted(self.job))
            self._note_end(child)
        return is_there

    def _serve_analysed(self, child: ChildProcess) -> bool:
        """Return whether it stays among them."""
        assert child.pipe
        try:
            is_final = False
            while not is_final and child.pipe.poll():
                result, is_final = child.pipe.recv()
                self.job.add_analysed(child.collector, result, is_final=is_final)
            if not is_final:
                return True
            self.finished = [*self.finished, child][-MAX_FINISHED:]
        except (EOFError, OSError):
            if not child.header[layout.HAS_LEFT]:
                self.job.unseen[child.pid] = (
                    f"process {child.pid}, whose collector has ended"
                )
        child.pipe.close()
        self._note_end(child)
        return False

    def _note_end(self, child: ChildProcess) -> None:
        if child.awaits_save:
            self.awaiting_save.append(child)

    def release_awaiting(self) -> None:
        for child in self.awaiting_save:
            child.header[layout.AWAITS_SAVE] = 0
        self.awaiting_save = []

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def serve(self, *, wants_leader: bool = False, stops: bool = False) -> None:
        """Attend to the children once.

        `wants_leader` says that the first process runs none of the user's code.
        """
        self.accept()
        count = len(self.present)
        self.counted = [c for c in self.counted if self._serve_counted(c, wants_leader)]
        self.analysed = [
            child for child in self.analysed if self._serve_analysed(child)
        ]
        if len(self.present) < count:
            gc.collect()  # which unmaps their memory
        self._reap()
        if stops:
            self._stop_the_program()

    def _stop_the_program(self) -> None:
        """End the program, for --stop.

        Those that had the steps have ended themselves, and it may be waiting for them.
        """
        stopped = [child for child in self.finished if child.header[layout.HAS_STOPPED]]
        is_ending = any(processes.is_running(child.pid) for child in stopped)
        if self.analysed or not stopped or is_ending:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since > STOPPING_S:
            self.finished = []
            with contextlib.suppress(OSError):
                os.kill(self._program, signal.SIGTERM)

    # The job's result

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.analysed and time.monotonic() < deadline:
            time.sleep(NAP_S)
            self.serve()

    def dismiss(self) -> list[int]:
        """Ask all of them to finish. Return their process ids."""
        for child in self.present:
            child.dismiss()
        return [child.pid for child in self.present]

    def joined(
        self,
        own: Result | None,
        report: JobReport,
        *,
        is_last: bool,
        wants_leader: bool,
    ) -> Result | None:
        """Add the children to a result.

        With `is_last`, nothing more is recorded, so the children are finished first.
        """
        self.serve(wants_leader=wants_leader)
        if is_last:
            self._wait(PEERS_S if own and own.profile.rank is not None else 0)
            self.dismiss()
            self._wait(2 * FINISHING_S)
        running = [entry for child in self.counted for entry in child.counted(self.job)]
        return self.job.joined(own, running, report)
