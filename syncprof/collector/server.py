"""Feeds a collector from the shared memory, answers the program, and saves snapshots."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

from syncprof.collector.decoding import CodeMatcher, decode
from syncprof.collector.ingest.chunk import RINGS, Chunk, as_table
from syncprof.collector.ingest.collector import Collector, ResultRequest
from syncprof.collector.ingest.result import Result
from syncprof.collector.ingest.session_state import SessionState
from syncprof.collector.job_results import JobResults
from syncprof.collector.origin import origin_of
from syncprof.collector.outputs import files_of, publish, save_snapshot
from syncprof.collector.tape import TapeWriter
from syncprof.errors import describe_error
from syncprof.ipc import layout, messages
from syncprof.ipc.backends import Records
from syncprof.ipc.ring import Inbox, Outbox
from syncprof.ipc.settings import JobReport, Reply, Role
from syncprof.options import TRACE_ENDING
from syncprof.profile import SNAPSHOT, Notice, Profile

FIRST_SNAPSHOT_S = 3.0
MIN_SNAPSHOT_INTERVAL_S = 5.0
MAX_SNAPSHOT_INTERVAL_S = 10.0
SNAPSHOT_SHARE = 0.05  # of a core, where snapshots are slow to make


class OtherProcesses(Protocol):
    job: JobResults

    def joined(
        self,
        own: Result | None,
        report: JobReport,
        *,
        is_last: bool,
        wants_leader: bool,
    ) -> Result | None: ...


class CollectorServer:
    def __init__(
        self,
        shared: layout.Shared,
        others: OtherProcesses | None = None,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self._shared = shared
        self._others = others
        self._clock = clock
        # Takes a child's result to its job, and whether that is final.
        self.pass_on: Callable[[Result, bool], None] | None = None
        self.is_dismissed = False
        self._collector = Collector()
        self._inbox = Inbox(shared.messages)
        self._outbox = Outbox(shared.replies)
        self._questions: list[messages.Question] = []
        self._matcher = CodeMatcher()
        self._tape: TapeWriter | None = None
        self._dropped = dict.fromkeys(RINGS, 0)
        self._next_snapshots: dict[int, float] = {}
        self._failure = ""
        self._ended_at: int | None = None  # when exec replaced the program

    @property
    def _sessions(self) -> dict[int, SessionState]:
        return self._collector.sessions

    @property
    def has_code(self) -> bool:
        return bool(self._collector.catalog.scopes)

    @property
    def stops_program(self) -> bool:
        return any(state.settings.stops_program for state in self._sessions.values())

    @property
    def reads_cupti(self) -> bool:
        segment = self._collector.segments.open
        return segment is not None and segment.backend.records is Records.RING

    # Reading

    def read(self, *, with_timeline: bool = True) -> None:
        """Take in all that has been written.

        The order matters: a position is good for rows that are read after it, and a
        message explains rows that were written before it.
        """
        shared = self._shared
        chunk = Chunk(self._clock())
        used = shared.header[layout.THREAD_COUNT] * layout.THREAD_WORDS
        chunk.positions = as_table(shared.threads[:used], layout.THREAD_WORDS).copy()
        if with_timeline:
            for ring in RINGS:
                setattr(chunk, ring, getattr(shared, ring).take())
        dropped = {ring: getattr(shared, ring).dropped for ring in RINGS}
        chunk.overflowed = frozenset(
            ring for ring in RINGS if dropped[ring] > self._dropped[ring]
        )
        self._dropped = dropped
        used = shared.header[layout.NODE_COUNT] * layout.NODE_WORDS
        chunk.nodes = as_table(shared.nodes[:used], layout.NODE_WORDS)
        chunk.messages = self._receive()
        if self._tape:
            # The program goes on counting in the table.
            chunk.nodes = chunk.nodes.copy()
            self._tape.add_chunk(chunk)
        self._attempt(self._collector.take, chunk)

    def _receive(self) -> list[messages.Message]:
        """Handle the server's own messages, and return the collector's."""
        others: list[messages.Message] = []
        for packet in self._inbox.receive():
            try:
                message = self._matcher.resolve(decode(packet))
            except Exception as error:
                self._fail(error)
                continue
            if isinstance(message, messages.Goodbye):
                self.is_dismissed = True
            elif isinstance(message, messages.Question):
                self._questions.append(message)
            elif isinstance(message, messages.SaveRecording):
                self._tape = TapeWriter(message.path)
            else:
                others.append(message)
        return others

    def _fail(self, error: Exception) -> None:
        message = f"the analysis failed: {describe_error(error)}"
        self._failure = (
            self._failure or f"syncprof: warning [internal-error]: {message}\n"
        )

    def _attempt(
        self, job: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        """Run a part of the analysis, unless one has failed.

        After a failure the rings are still emptied, and the program is told when it
        asks.
        """
        if self._failure:
            return None
        try:
            return job(*arguments, **keywords)
        except Exception as error:
            self._fail(error)
            return None

    def _result(
        self,
        session: int,
        until: int | None = None,
        *,
        cut_short: str = "",
        ending: str | None = None,
        is_final: bool = False,
    ) -> Result:
        origin = origin_of(self._sessions[session].settings)
        request = ResultRequest(session, until, cut_short, ending, origin)
        if self._tape and is_final:
            self._tape.add_request(request)
        result = self._collector.result(request)
        if self._tape and self._tape.problem:
            result.profile.warnings.append(Notice("not-saved", self._tape.problem))
        return result

    # Answering

    def serve(self) -> None:
        self.read()
        while self._questions:
            question = self._questions.pop(0)
            self.read()  # what was written just before the question
            reply = self._attempt(self._answer, question.request, question.session)
            if reply is None:
                reply = Reply(
                    stderr=self._failure if question.request == "finish" else ""
                )
            if question.number:
                self._outbox.send((question.number, tuple(reply)))
        self._outbox.flush()
        self._attempt(self._save_snapshots)

    def _answer(self, request: messages.Request, session: int) -> Reply:
        if session not in self._sessions:
            return Reply()
        if request == "finish":
            return self._publish(session, self._result(session, is_final=True))
        result = self._result(session, ending="running" if request == "peek" else None)
        if request == "save":
            self._save_snapshot(result, self._sessions[session])
        return Reply(profile=result.profile.to_json())

    def _publish(self, number: int, result: Result) -> Reply:
        state = self._sessions.pop(number)
        self._next_snapshots.pop(number, None)
        if state.settings.role.is_child:
            # A rank's files must be there when the first process has its result.
            reply = publish(result, state)
            self._with_others(result, state, is_final=True)
            return reply
        job = self._with_others(result, state, is_final=True)
        if self._tape and not job.profile.is_of_child and not job.profile.ranks:
            self._tape.add_children(job.profile.children)
        return publish(job, state, result)

    def _with_others(
        self, result: Result, state: SessionState, *, is_final: bool
    ) -> Result:
        """Return the result of the whole job, where this is its first process."""
        settings = state.settings
        if settings.role.is_child and self.pass_on and not settings.is_private:
            paths = settings.files.paths
            has_trace = any(path.lower().endswith(TRACE_ENDING) for path in paths)
            timelines = result.timelines if is_final and has_trace else []
            self.pass_on(result._replace(timelines=timelines), is_final)
        if settings.role.is_child or settings.role is Role.GATE:
            return result
        if not self._others:
            return JobResults().joined(result, [], settings.job) or result
        joined = self._others.joined(
            result,
            settings.job,
            is_last=is_final and not self._sessions,
            wants_leader=not self.has_code,
        )
        return joined or result

    # Snapshots

    def _snapshot(self, session: int, until: int | None) -> Result:
        return self._result(session, until, cut_short=SNAPSHOT, ending="running")

    def _save_snapshot(self, result: Result, state: SessionState) -> None:
        save_snapshot(self._with_others(result, state, is_final=False), state, result)

    def _save_snapshots(self) -> None:
        facts = self._collector.facts
        rank = facts.rank.rank if facts.rank.world_size > 1 else None
        has_others = self._others and self._others.job.has_results
        for number, state in self._sessions.items():
            settings = state.settings
            interval = settings.kernprof.snapshot_s if settings.kernprof else 0
            start = self._clock() / 1e9
            first = start + (interval / 2 or FIRST_SNAPSHOT_S)
            is_due = start >= self._next_snapshots.setdefault(number, first)
            has_news = state.is_open or settings.has_schedule or has_others
            if not (is_due and has_news and files_of(settings, rank).paths):
                continue
            result = self._snapshot(number, self._ended_at)
            self._save_snapshot(result, state)
            cost = self._clock() / 1e9 - start
            if not interval:
                interval = max(MIN_SNAPSHOT_INTERVAL_S, cost / SNAPSHOT_SHARE)
                interval = min(interval, MAX_SNAPSHOT_INTERVAL_S)
            self._next_snapshots[number] = start + max(interval, 2 * cost)

    # A child's sessions

    def _child_sessions(self) -> list[int]:
        return [
            n for n, state in self._sessions.items() if state.settings.role.is_child
        ]

    def counted_result(self, until: int) -> Result | None:
        """Return a child's result from its counters alone."""
        self.read(with_timeline=False)
        until = max(until, self._collector.last_sign_of_life)
        for number in self._child_sessions():
            return self._attempt(self._result, number, until)
        return None

    def pass_on_what_there_is(self) -> bool:
        """Pass on the profile so far of a child that has not finished when it was asked
        to.

        Returns whether it has sessions of its own that must still be served.
        """
        if len(self._child_sessions()) == len(self._sessions):
            return False
        for number in self._child_sessions():
            self._attempt(self._answer, "finish", number)
        return True

    # When the program does not finish its sessions

    def conclude(self, until: int, fatal_signal: int = 0, reason: str = "") -> str:
        """Finish the sessions of a program that has ended or is about to, and return
        their reports.
        """
        self.read()
        if not fatal_signal:
            until = max(until, self._collector.last_sign_of_life)
        reports = [
            self._cut_short(number, until, fatal_signal, reason)
            for number in reversed(list(self._sessions))
        ]
        return "".join(dict.fromkeys(reports))

    def _cut_short(
        self, number: int, until: int, fatal_signal: int, reason: str
    ) -> str:
        was_asked = any(
            q.request == "finish" and q.session == number for q in self._questions
        )
        ending = None
        if not was_asked:
            ending = "signal" if fatal_signal else "killed"
        result = self._attempt(
            self._result, number, until, ending=ending, is_final=True
        )
        if not result:
            return self._failure
        is_whole = fatal_signal == signal.SIGTERM and self._has_all_work(
            result.profile, until
        )
        if not was_asked and not is_whole:
            if fatal_signal:
                reason = f"the run was cut short by {signal.Signals(fatal_signal).name}"
            reason = (
                reason
                or "the run was cut short: it was killed, crashed or called os._exit"
            )
            result.profile.warnings.append(Notice("incomplete", reason))
        reply = self._attempt(self._publish, number, result)
        return reply.stderr if reply else self._failure

    def _has_all_work(self, profile: Profile, until: int) -> bool:
        """Tell whether no GPU work, and none of its records, were still outstanding."""
        segment = self._collector.segments.open
        if segment is not None and segment.log.complete_until < until:
            return False
        return all(notice.code != "kernels-lost" for notice in profile.warnings)

    # After an exec, which the session of `syncprof run` outlives

    def note_exec(self) -> Result | None:
        """End all the other sessions. Return what the program recorded before it."""
        self.read()
        self._ended_at = self._collector.last_sign_of_life or self._clock()
        before = None
        for number, state in list(self._sessions.items()):
            role = state.settings.role
            if role.is_for_process:
                before = self._attempt(self._result, number, self._ended_at)
            if role is not Role.RUN:
                self._cut_short(number, self._ended_at, 0, "the program called exec")
        return before

    def save_job(self, *, is_complete: bool) -> None:
        """Save what the command's subprocesses have recorded so far."""
        for number, state in self._sessions.items():
            make_result = self._result if is_complete else self._snapshot
            result = self._attempt(make_result, number, self._ended_at)
            if result:
                self._attempt(self._save_snapshot, result, state)

    def finish_job(self) -> Reply:
        """Save the profile of a command that has ended, and return the report."""
        for number in list(self._sessions):
            result = self._attempt(self._result, number, self._ended_at)
            reply = result and self._attempt(self._publish, number, result)
            return reply or Reply(stderr=self._failure)
        return Reply()
