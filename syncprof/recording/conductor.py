"""The one tracer, GPU source and collector of a process, kept in step with what its open sessions want."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from syncprof.errors import describe_error
from syncprof.model import steps
from syncprof.model.ownership import KNOWN_LIBRARIES
from syncprof.recording import console, environment, family, native, torch_internals
from syncprof.recording.activities import Activities
from syncprof.recording.device.control import Control
from syncprof.recording.device.source import Surroundings
from syncprof.recording.guard import Guard, programs_part
from syncprof.recording.guest import Guest
from syncprof.recording.imports import after_import
from syncprof.recording.lines.tracer import Listeners, Tracer
from syncprof.recording.link import CollectorLost, Link
from syncprof.recording.probes import Probes
from syncprof.recording.session import Session
from syncprof.stream import layout

TICK_NS = 20_000_000
TEND_NS = 500_000_000
MOST_INTERRUPTIONS = 3  # of a wait for the collector, which saves all the same
_signals = native.extension("_signals")
_current: Conductor | None = None
in_forked_child: list[Callable[[Conductor, list[Session]], None]] = []  # given what the parent was recording


def current() -> Conductor | None:
    return _current


def get(is_brief: bool = False, job: family.Job | None = None, may_lead: bool = False) -> Conductor:
    global _current
    if _current is None:
        _current = Conductor(is_brief, job, may_lead)
        _current.begin()
    return _current


def finish_sessions() -> None:
    # After an interruption of the wait, the program's own ending stands.
    with contextlib.suppress(KeyboardInterrupt):
        while _current and _current.sessions:
            _current.finish(_current.sessions[-1])


def _after_fork() -> None:
    if parents := _current:
        sessions = [] if parents.guard.has_failed else parents.sessions
        parents.end(is_forked=True)
        for callback in in_forked_child:
            callback(parents, sessions)


def _stop_program() -> None:
    """For --stop. An exception would end no more than its own thread."""
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    os.kill(os.getpid(), signal.SIGTERM)


@functools.cache
def _watch_forks() -> None:
    """For good, since it cannot be undone."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


class Conductor:
    def __init__(self, is_brief: bool, job: family.Job | None, may_lead: bool) -> None:
        """With a job, this process is a guest of that job's collector."""
        self.sessions: list[Session] = []
        self.link, self.guard = Link(is_brief, job.door if job else "", may_lead), Guard(self._fail)
        self.send = self.link.send
        self.guest = Guest(self.link.shared, self, may_lead) if job else None
        self._activities, self.rank = Activities(), environment.Rank((job or family.Job()).rank)
        self._probes = Probes(self._activities, self.send, self)
        listeners = Listeners(
            self._probes.number_of, self._probes.on_probe, self.on_tick, self._on_boundary, self._on_call
        )
        self.tracer = self._probes.tracer = Tracer(self.link.shared, self.send, self.guard, self.warn, listeners)
        self.tracer.may_learn = lambda: not self._activities.is_in(layout.IMPORT, layout.COMPILE)
        self.selection, self._recorder = self.tracer.selection, self.tracer.recorder
        self._gpu = Control(
            Surroundings(self.tracer, self.link, self.guard, self.warn, self._activities, self.pause), self.update
        )
        self._lock = threading.RLock()
        self._undo: list[Callable[[], None]] = []
        self._session_count = self._tended_at = self._pauses = 0
        self._facts: object = None

    # Beginning and end

    def begin(self) -> None:
        _watch_forks()
        atexit.register(finish_sessions)
        self.on_signal_handler()
        self._undo.append(after_import("torch", self.guard(self._meet_torch), self._untraced))
        if not self.tracer.hook.covers_all_threads:
            self._undo += [after_import(name, None, self._untraced) for name in (*KNOWN_LIBRARIES, "torch._dynamo")]
        self._tell_facts()

    def at_end(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def end(self, is_forked: bool = False) -> None:
        """Leave the process as it was found. A forked child must not touch its parent's CUDA state either."""
        global _current
        _current, self.guard.has_failed = None, True
        for session in self.sessions:
            session.keeper, session.is_finished = None, True
        self.sessions = []
        self.tracer.detach(is_forked)
        for undo in (*self._undo, self._gpu.abandon):
            undo()
        atexit.unregister(finish_sessions)
        if _signals:
            _signals.disarm()
        self.link.close(is_forked)

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        """A trace function makes a large import twice as slow. The time stays on the importing line."""
        if self.selection.patterns or self._activities.is_in(layout.IMPORT) or self.tracer.hook.covers_all_threads:
            yield
            return
        self._probes.note(layout.IMPORT, True)
        try:
            with self.tracer.hook.suspended():
                yield
        finally:
            self._probes.note(layout.IMPORT, False)

    def _meet_torch(self) -> None:
        # Every guard shares one code object, and the Python recorder's methods are entered without one.
        for function in (self.guard(print), *vars(type(self._recorder)).values()):
            if hasattr(function, "__code__"):
                torch_internals.hide_from_dynamo(function.__code__)
        if not torch_internals.cuda_is_started():
            self._undo.append(torch_internals.when_cuda_starts(self.guard(self._on_cuda_start)))
        self._gpu.has_torch = True
        if self.sessions:
            self.update()

    def _tell_facts(self, is_final: bool = False) -> None:
        self.rank.refresh()
        state = self._gpu.has_torch, torch_internals.cuda_is_started(), self.rank.apparent
        if state != self._facts or is_final:
            self._facts = state
            family.announce_rank(self.rank.apparent)
            if torch_internals.cuda_is_started() or self.rank.world_size > 1:
                self._ask_for_analysis()
            if torch_internals.cuda_is_started():
                self.send("device", *environment.device_properties())
            self.send("facts", environment.describe(is_final), self.rank.number, self.rank.world_size)

    def _ask_for_analysis(self) -> None:
        if self.guest:
            self.guest.ask_for_analysis()

    def _on_cuda_start(self) -> None:
        self._ask_for_analysis()
        self._gpu.on_cuda_start()

    def _fail(self, error: BaseException) -> None:
        self._recorder.active = False
        if isinstance(error, CollectorLost):
            self.warn("collector-failed", f"{error}, so recording has stopped; a snapshot may have been saved")
            self._gpu.give_up()
            self.end()
        else:
            self.warn("internal-error", f"syncprof failed and has stopped recording: {describe_error(error)}")

    def warn(self, code: str, message: str) -> None:
        printer = next((session for session in self.sessions if not session.is_guest), None)
        for session in self.sessions:
            session.warn(code, message, is_printed=session is printer)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Time of ours that is long enough to leave out of the recorded span. Use it inside a callback."""
        self._pauses += 1
        start = monotonic_ns()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.send("pause", start, monotonic_ns())

    def aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For what the program calls on purpose: guarded, and on no line's time."""
        return self._recorder.aside(self.guard(function), *arguments)

    # Sessions

    def join(self, session: Session) -> None:
        self._session_count += 1
        session.number, session.keeper = self._session_count, self
        self.sessions.append(session)
        if not session.is_guest:
            self._ask_for_analysis()
        self.configure(session)
        if self.link.problem:
            session.warn(
                "collector-failed", f"{self.link.problem}, so the program does its work, and a kill leaves less"
            )

    def configure(self, session: Session, discards: bool = False) -> None:
        """After a change to it or to the selection. `discards` drops what it has recorded so far."""
        window = session.window
        if self.guest:
            self.guest.hold_back_window(session)
        if session.options.has_window and self.selection.has_picked:
            # A window must not close on the first few passes inside a function that the user meant for the step.
            window.steps.sources = [source for source in window.steps.sources if source not in ("backward", "module")]
        window.options = session.options
        self.send("session", session.number, session.describe())
        if discards:
            window.reset()
            self._discard(session)
        self.aside(self.update)

    def _discard(self, session: Session) -> None:
        session.is_recording = False
        self.send("discard", session.number)

    def _rest(self, sessions: list[Session]) -> None:
        if sessions := [session for session in sessions if session.is_recording]:
            now, counters = self._recorder.settle(), self.link.shared.counters()
            for session in sessions:
                session.is_recording = False
                self.send("rest", session.number, now, counters)

    def update(self) -> None:
        """Bring everything into line with the sessions' windows."""
        with self._lock, self.pause():
            wanted, ended, provisional = list[Any](), list[Any](), list[Any]()
            for session in self.sessions:
                change = session.window.advance(not self.selection.has_picked, self.selection.sources.seems_to_train)
                if change.discards:
                    self._discard(session)
                wanted += [session] * (change.records and not session.is_suspended)
                (provisional if change.is_provisional else ended).extend([session] * change.has_ended)
            self._rest([session for session in self.sessions if session not in wanted])
            stops = any(session.options.stop for session in ended)
            if stops and self.guest:
                self.guest.note_stop()
            for session in ended:
                self.finish(session)
            if _current is self:
                self._record(wanted)
            for session in provisional:
                self._ask("save", session)
        if stops:
            _stop_program()

    def _record(self, wanted: list[Session]) -> None:
        self._gpu.provide([session.options for session in wanted], any(session.is_gate for session in wanted))
        if self._recorder.counting_only != (not wanted):
            self._activities.reset()
        self._recorder.reports_calls = any(session.window.counts_calls or session.on_call for session in self.sessions)
        self._recorder.deadline = monotonic_ns() + TICK_NS
        if wanted or any(session.options.has_window for session in self.sessions):
            self.tracer.attach(counting_only=not wanted)
        else:
            self.tracer.detach()
        if starting := [session for session in wanted if not session.is_recording]:
            now, counters = self._recorder.settle(), self.link.shared.counters()
            for session in starting:
                session.is_recording = True
                self.send("record", session.number, now, counters, session.window.first_step)

    def _ask(self, what: str, session: Session) -> dict[str, Any]:
        interruptions: list[BaseException] = []

        def keep(interruption: BaseException) -> None:
            is_programs, interruption.__traceback__ = programs_part(interruption)
            interruptions.append(interruption)
            if not is_programs or len(interruptions) >= MOST_INTERRUPTIONS:
                raise interruption

        self._tell_facts(is_final=what == "finish")
        self.send("session", session.number, session.describe())
        if session.is_guest and what != "peek" and not session.after_finish:
            self.link.post(what, session.number)  # the job's first process does the waiting
            return {}
        answer = self.link.ask(what, session.number, on_interruption=keep)
        if what == "finish":
            session.answer = answer
            console.write(session.stdout, answer.get("stdout", ""))
        console.write(sys.stderr, answer.get("stderr", ""))
        if interruptions:
            raise interruptions[0]
        return answer

    def peek(self, session: Session) -> dict[str, Any]:
        def look() -> dict[str, Any]:
            with self._lock, self.pause():
                self._recorder.settle()
                self._gpu.catch_up()
                return self._ask("peek", session)

        return self.aside(look) or {}

    def _conclude(self, session: Session) -> None:
        self.tracer.hook.check()
        if self.tracer.is_attached and not self._recorder.active and not self.guard.has_failed:
            self.warn("internal-error", "the line recorder ran out of room, and lines after that were not recorded")
        self._rest([session])
        for callback in session.before_finish:
            callback(session)
        self._gpu.conclude(is_last=self.sessions == [session], is_gate=session.is_gate)
        self._ask("finish", session)
        for callback in session.after_finish:
            callback(session)

    def finish(self, session: Session) -> None:
        def fail(error: BaseException) -> None:
            code = "collector-failed" if isinstance(error, CollectorLost) else "internal-error"
            session.warn(code, f"the report is lost: {error if code == 'collector-failed' else describe_error(error)}")

        with self._lock:
            if session.is_finished or _current is not self:
                return
            session.is_finished = True
            try:
                with self.pause():
                    self._recorder.aside(Guard(fail)(self._conclude), session)  # also after a failure
            finally:
                session.keeper = None
                self.sessions = [other for other in self.sessions if other is not session]
                if not self.sessions and _current is self:
                    self.end()
            self.aside(self.update)

    # What the tracer and the probes report

    def on_tick(self) -> None:
        now = monotonic_ns()
        self._recorder.deadline = now + TICK_NS
        if self._lock.acquire(blocking=False):
            try:
                self._gpu.tick(now)
                if self.guest and not self._activities.forbids_cuda_calls():
                    self.guest.tick(now)
                if _current is self and now - self._tended_at > TEND_NS and not self._activities.is_capturing:
                    self._tended_at = now
                    self._tell_facts()
                    self.link.tend()
            finally:
                self._lock.release()

    def _on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        for listener in self._gpu.boundary_listeners:
            listener(previous, node, is_line, start)

    def _count(self, key: int, nanoseconds: int, is_picked: bool = False) -> None:
        windowed = [s for s in self.sessions if s.options.has_window and not s.is_suspended]
        for session in windowed:
            session.window.steps.add(key, 1, nanoseconds, is_picked)
        if windowed and self.guest:
            self.guest.count_steps()
        if windowed and any(s.window.wants_change for s in windowed) and not self._activities.forbids_cuda_calls():
            self.update()

    def _on_call(self, code_id: int, nanoseconds: int) -> None:
        if nanoseconds >= 0:
            self._count(steps.FIRST_CALL_KEY + code_id, nanoseconds, code_id in self.selection.picked)
        if self._recorder.counting_only and monotonic_ns() >= self._recorder.deadline:  # no line gives a tick
            self.on_tick()
        for session in self.sessions:
            if session.on_call:
                session.on_call()
        self._recorder.reports_calls = any(session.window.counts_calls or session.on_call for session in self.sessions)

    def on_step(self, key: int, start: int = 0) -> None:
        if key <= steps.BACKWARD:
            self._ask_for_analysis()
        if key < steps.OPTIMIZER:
            self.on_mark("step")
        if not self._recorder.counting_only:
            self._recorder.step(key, start)
        self._count(key, monotonic_ns() - start if start else 0)
        if not start and monotonic_ns() >= self._recorder.deadline:  # the loop may have no profiled line
            self.on_tick()

    def on_mark(self, tag: str) -> None:
        if self._gpu.source:
            self._gpu.source.mark(tag)

    def on_pass(self, is_backward: bool) -> None:
        self._gpu.on_pass(is_backward)

    def on_empty_cache(self, entering: bool) -> None:
        if self._gpu.source and torch_internals.cuda_is_started():
            self._gpu.source.on_empty_cache(entering)

    def on_collective(self) -> bool:
        """Says whether there are other ranks."""
        self._tell_facts()
        return self.rank.world_size > 1

    def on_signal_handler(self) -> None:
        """The program may have put a default action back. As process 1, it would not die of the signal at all."""
        if _signals and self.link.is_remote and os.getpid() != 1 and (not self.guest or self.guest.is_analysed):
            _signals.arm(self.link.shared.header, self.link.shared.last_words)

    def on_farewell(self) -> None:
        for session in self.sessions:
            for callback in session.before_finish:
                callback(session)
