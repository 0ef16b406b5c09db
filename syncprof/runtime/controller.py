"""The one owner of a process's recording.

Each session says what it wants. `update` sets the instruments to what the open sessions
want together.

All of that happens under one lock, with signals held. A handler or a finalizer can
still enter, so `update` never runs inside itself: it runs again instead. No wait yields
to another greenlet, and the wait for a block's profile is outside the lock.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from syncprof.errors import describe_error
from syncprof.ipc.messages import Message, SessionNarrowed
from syncprof.ipc.settings import Reply, Role
from syncprof.runtime import console, run_identity, session_messages
from syncprof.runtime.collector_client import CollectorLost
from syncprof.runtime.error_guard import is_programs
from syncprof.runtime.held_signals import held_signals
from syncprof.runtime.instruments import Instruments
from syncprof.runtime.job_spec import JobSpec
from syncprof.runtime.output_names import output_names
from syncprof.runtime.reconcile import WindowEnds, reconcile, set_call_reports
from syncprof.runtime.session import Session, State
from syncprof.unpatched import RLock, get_ident, system

FORK_TIMEOUT_S = 10  # for another thread to let go of the lock


class Controller:
    def __init__(self) -> None:
        self.lock = RLock()
        self.instruments: Instruments | None = None
        self.sessions: list[Session] = []  # open, or waiting for their profiles
        self.decorated: dict[object, tuple[CodeType, str]] = {}
        self.exit_error: BaseException | None = None  # that is ending the program
        # Given what the parent was recording.
        self.in_forked_child: list[Callable[[Instruments, list[Session]], None]] = []
        self._numbers = itertools.count(1)
        self._is_updating = False
        self._needs_update = False
        self._is_changing_instruments = False

    @property
    def open_sessions(self) -> list[Session]:
        return [session for session in self.sessions if session.is_open]

    def send(self, message: Message) -> None:
        instruments = self.instruments
        if instruments:
            instruments.send(message)

    def warn(self, code: str, message: str) -> None:
        """Put a warning into every session's profile, and print it once."""
        is_printed = False
        for session in self.sessions:
            session.warn(code, message, is_printed=not is_printed)
            is_printed |= not session.role.is_child

    # The instruments

    def start(
        self, job: JobSpec | None = None, *, may_lead: bool = False
    ) -> Instruments | None:
        """Return the instruments, which are made if need be. Hold the lock for this."""
        if self._is_changing_instruments:
            console.say(
                "warning [tracer-conflict]: a signal handler interrupted syncprof as it "
                "started or stopped, so the handler's block is not recorded"
            )
            return None
        if self.instruments:
            return self.instruments
        try:
            with self._changing_instruments():
                self._make_instruments(job, may_lead)
        except BaseException as error:
            if not self.sessions:  # a signal handler may have opened one by now
                self._stop()
            if is_programs(error):
                raise
            if not isinstance(error, CollectorLost):  # the job's report has been made
                reason = describe_error(error)
                console.say(
                    f"warning [internal-error]: syncprof did not start: {reason}"
                )
            return None
        # A signal that was held may have had a whole block, and stopped them again.
        return self.instruments or self.start(job, may_lead=may_lead)

    @contextlib.contextmanager
    def _changing_instruments(self) -> Iterator[None]:
        with held_signals():
            self._is_changing_instruments = True
            try:
                yield
            finally:
                self._is_changing_instruments = False

    def _make_instruments(self, job: JobSpec | None, may_lead: bool) -> None:
        self.instruments = Instruments(self, job, may_lead)
        atexit.register(self._finish_at_exit)
        for code, name in self.decorated.values():
            self.instruments.selection.choose(code, name)
        self.instruments.start()

    def _stop(self, *, is_forked: bool = False) -> None:
        with self._changing_instruments():
            instruments = self.instruments
            self.instruments = None
            for session in self.sessions:
                session.mark_finished()
                if session.owner:
                    session.owner.is_open = False
            self.sessions = []
            atexit.unregister(self._finish_at_exit)
            if instruments:
                instruments.stop(is_forked=is_forked)

    def on_failure(self, error: BaseException) -> None:
        instruments = self.instruments
        if not instruments:
            return
        # The sessions end here, or all later time would go to the present line.
        session_messages.pause(instruments, self.sessions)
        instruments.recorder.active = False
        if not isinstance(error, CollectorLost):
            reason = describe_error(error)
            self.warn(
                "internal-error", f"syncprof failed and has stopped recording: {reason}"
            )
            return
        self.warn(
            "collector-failed",
            f"{error}, so recording has stopped; a snapshot may have been saved",
        )
        with self.lock:
            instruments.gpu.give_up()
            self._stop()

    # Opening

    def open(self, session: Session, *, is_owned: bool = False) -> None:
        """Begin a session. If `is_owned`, it covers only the calling thread or task."""
        try:
            with self.lock, held_signals():
                instruments = self.start()
                if instruments:
                    instruments.recorder.call_untimed(
                        self._register, instruments, session, is_owned
                    )
                    instruments.call_untimed(self._begin, instruments, session)
        except BaseException:  # the program's, so its block will never be left
            session.is_private = True
            self.finish(session)
            raise

    def _register(
        self, instruments: Instruments, session: Session, is_owned: bool
    ) -> None:
        if session.files is None:
            program = "".join(getattr(sys, "argv", [])[:1])
            session.files = output_names.plan(session.options, str(program))
        else:
            output_names.reserve(session.files)
        if is_owned:
            still_running = instruments.tracer.owners_in_other_threads()
            is_gate = session.role is Role.GATE
            session.owner = instruments.owners.open(still_running, is_gate=is_gate)
            instruments.recorder.follows_owners = True
        session.number = next(self._numbers)
        session.controller = self
        session_messages.announce(instruments, session)
        session.state = State.OPEN
        self.sessions = [*self.sessions, session]
        if instruments.guard.has_failed:
            session.warn(
                "internal-error", "syncprof failed earlier, and records nothing"
            )
        if instruments.client.problem:
            consequence = "so the program does its work, and a kill leaves less"
            session.warn(
                "collector-failed", f"{instruments.client.problem}, {consequence}"
            )

    def _begin(self, instruments: Instruments, session: Session) -> None:
        if not session.role.is_child:
            instruments.ask_for_analysis()
        if session.role is Role.BLOCK and not session.wanted.everything:
            self._narrow(instruments, session.wanted.functions)
        self.reconfigure(session)
        if session.owner:
            instruments.tracer.adopt_running_frames()
            if instruments.tracer.is_inside_python_recorder():
                session.warn(
                    "tracer-conflict",
                    "a signal handler interrupted the Python recorder, so its block has no lines",
                )

    def _narrow(
        self, instruments: Instruments, functions: tuple[tuple[CodeType, str], ...] = ()
    ) -> None:
        """Make sessions that recorded everything record what has now been chosen."""
        for session in self.open_sessions:
            wanted = session.wanted
            if wanted.everything:
                wanted = wanted._replace(everything=False, libraries=False)
                instruments.send(SessionNarrowed(session.number))
            if session.role.is_for_process:
                known = {id(code) for code, _ in wanted.functions}
                new = tuple(pair for pair in functions if id(pair[0]) not in known)
                wanted = wanted._replace(functions=wanted.functions + new)
            if wanted is not session.wanted:
                session.wanted = wanted
                session_messages.send_settings(instruments, session)

    def choose(self, functions: Iterable[tuple[CodeType, str]]) -> None:
        """Record newly decorated functions. Call this untimed."""
        with self.lock:
            instruments = self.instruments
            if not instruments:
                return
            codes = []
            for code, name in functions:
                instruments.selection.choose(code, name)
                codes.append(code)
            if any(session.wanted.everything for session in self.open_sessions):
                self._narrow(instruments)
                self.update()
            instruments.tracer.reselect(codes)

    def set_section(self, session: Session, code: CodeType, *, is_open: bool) -> None:
        """Begin or end kernprof's `with profile:` in some code. Call this untimed."""
        with self.lock:
            if not self.instruments:
                return
            self._narrow(self.instruments)
            blocks = list(session.wanted.blocks)
            same = [at for at, block in enumerate(blocks) if block is code]
            if is_open:
                blocks.append(code)
            elif same:
                del blocks[same[-1]]
            session.wanted = session.wanted._replace(blocks=tuple(blocks))
            self.update()

    def reconfigure(self, session: Session, *, discards: bool = False) -> None:
        """Act on a change to a session. `discards` drops what it has recorded."""
        with self.lock:
            instruments = self.instruments
            if not instruments or not session.is_open:
                return
            if instruments.child:
                instruments.child.hold_back_window(session)
            window = session.window
            window.options = session.options
            has_picked = instruments.selection.has_picked or any(
                other.wanted.functions for other in self.open_sessions
            )
            if session.options.has_window and has_picked:
                window.count_only_calls_and_marks()
            session_messages.send_settings(instruments, session)
            if discards:
                window.reset()
                session_messages.discard(instruments, session)
            instruments.call_untimed(self.update)

    # Keeping the instruments in step

    def update(self) -> None:
        """Bring the instruments into line with the open sessions and their windows."""
        ends = WindowEnds([], [])
        with self.lock, held_signals():
            self._needs_update = True
            if self._is_updating or self._is_changing_instruments:
                return
            self._is_updating = True
            try:
                while self._needs_update and self.instruments:
                    self._needs_update = False
                    with self.instruments.pause():
                        reconcile(self.instruments, self.open_sessions, ends)
            finally:
                self._is_updating = False
        self._end_windows(ends)

    def _end_windows(self, ends: WindowEnds) -> None:
        instruments = self.instruments
        if not instruments:
            return
        for session in ends.provisional:
            with instruments.pause():
                session_messages.ask(instruments, "save", session)
        stops = any(session.options.stop for session in ends.final)
        if stops and instruments.child:
            instruments.child.note_stop()
        for session in ends.final:
            self.finish(session)
        if stops:
            _stop_program()

    # Profiles

    def snapshot(self, session: Session) -> Reply:
        """Return the profile so far, or the finished one if the session ends meanwhile."""
        instruments = self.instruments
        if instruments and session.is_open:
            guarded = session_messages.guard_for_profile(session)(self._peek)
            reply = instruments.recorder.call_untimed(guarded, instruments, session)
            if reply and reply.profile:
                return reply
        if self._take_turn_to_finish(session):
            session.finishing.release()
        return session.reply

    def _peek(self, instruments: Instruments, session: Session) -> Reply:
        is_interrupting = self.lock._is_owned()
        with instruments.pause():
            with self.lock:
                if not session.is_open:
                    return Reply()
                instruments.recorder.settle()
                if not is_interrupting:
                    instruments.gpu.catch_up()
            return session_messages.ask(instruments, "peek", session)

    def _take_turn_to_finish(self, session: Session) -> bool:
        """Wait for another thread that finishes it, unless that one needs our lock."""
        return session.finishing.acquire(blocking=not self.lock._is_owned())

    def finish(self, session: Session) -> None:
        if session.state is State.FINISHED or not self._take_turn_to_finish(session):
            return
        try:
            instruments = self.instruments
            if instruments and session.is_open:
                instruments.recorder.call_untimed(self._finish, instruments, session)
        finally:
            session.finishing.release()

    def _finish(self, instruments: Instruments, session: Session) -> None:
        # The session ends now, however long other threads keep the lock.
        session.state = State.FINISHING
        guard = session_messages.guard_for_profile(session)
        try:
            session_messages.pause(instruments, [session])
            with instruments.pause():
                guard(self._get_profile)(instruments, session)
        finally:
            with self.lock, held_signals():
                self._remove(instruments, session)

    def _get_profile(self, instruments: Instruments, session: Session) -> None:
        with self.lock:
            if self.instruments is not instruments:
                return
            session_messages.pause(instruments, [session])
            instruments.tracer.hook.check()
            if instruments.recorder.failed_at:
                self.warn(
                    "internal-error", "the line recorder ran out of room, and stopped"
                )
            if not self._is_updating:
                is_gate = session.role is Role.GATE
                instruments.gpu.conclude(
                    is_last=not self.open_sessions, is_gate=is_gate
                )
        for callback in session.before_finish:
            callback(session)
        session_messages.ask(instruments, "finish", session)
        for callback in session.after_finish:
            callback(session)

    def _remove(self, instruments: Instruments, session: Session) -> None:
        session.mark_finished()
        if self.instruments is not instruments:
            return
        self.sessions = [other for other in self.sessions if other is not session]
        if session.owner:
            instruments.owners.close(session.owner)
            instruments.recorder.follows_owners = instruments.owners.has_open
            instruments.recorder.forget_owners()
        if not self.sessions:
            self._stop()
            return
        instruments.call_untimed(self.update)
        instruments.call_untimed(instruments.tracer.adopt_running_frames)

    def _finish_at_exit(self) -> None:
        error = self.exit_error or run_identity.uncaught_error()
        if not error and self.instruments:
            error = self.instruments.recorder.uncaught_exit
        # After an interruption of the wait, the program's own ending stands.
        with contextlib.suppress(KeyboardInterrupt):
            for session in reversed(self.sessions):
                if session.is_open:
                    session.note_ending(error)
                self.finish(session)

    # What the instruments report

    def on_step(self, key: int, nanoseconds: int, *, is_picked: bool) -> None:
        instruments = self.instruments
        windowed = [s for s in self.open_sessions if s.options.has_window]
        if not instruments or not windowed:
            return
        owner = instruments.owners.current()
        counted = [s for s in windowed if s.covers(owner) and not s.is_suspended]
        for session in counted:
            session.window.steps.add(key, 1, nanoseconds, is_picked)
        if instruments.child:
            instruments.child.count_steps()
        if any(session.window.wants_change for session in counted):
            if not instruments.activities.forbids_cuda_calls():
                self.update()

    def on_outermost_call(self) -> None:
        for session in self.open_sessions:
            if session.on_call:
                session.on_call()
        instruments = self.instruments
        if instruments:
            set_call_reports(instruments, self.open_sessions)

    def on_ray_shutdown(self) -> None:
        for session in self.open_sessions:
            for callback in session.before_finish:
                callback(session)

    def may_log_operators_here(self) -> bool:
        """Tell whether this thread may start an operator log.

        A thread's operator log can be closed only by that thread.
        """
        return any(
            not session.owner or session.thread == get_ident()
            for session in self.open_sessions
        )

    # Forks

    def before_fork(self) -> None:
        """Wait for other threads, so that the child gets nothing half changed."""
        self.lock.acquire(timeout=FORK_TIMEOUT_S)

    def after_fork_in_parent(self) -> None:
        if self.lock._is_owned():
            self.lock.release()

    def after_fork_in_child(self) -> None:
        self.lock = RLock()
        self._is_updating = False
        self._is_changing_instruments = False
        parents = self.instruments
        if not parents:
            return
        sessions = [] if parents.guard.has_failed else self.open_sessions
        for session in self.sessions:
            session.finishing = RLock()
        self._stop(is_forked=True)
        for callback in self.in_forked_child:
            callback(parents, sessions)


def _stop_program() -> None:
    """End the program, for --stop.

    An exception would end no more than its own thread.
    """
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    system.kill(system.getpid(), signal.SIGTERM)


controller = Controller()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=controller.before_fork,
        after_in_parent=controller.after_fork_in_parent,
        after_in_child=controller.after_fork_in_child,
    )
