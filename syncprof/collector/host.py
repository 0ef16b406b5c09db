"""Feeds a collector from the shared memory, answers the program, and saves snapshots."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from syncprof.collector.collector import Chunk, Collector
from syncprof.collector.delivery import outputs_of, publish, save_snapshot
from syncprof.collector.job import Job
from syncprof.collector.recording import Recording
from syncprof.collector.result import Result
from syncprof.errors import describe_error
from syncprof.options import TRACE_ENDING
from syncprof.profile import SNAPSHOT, Notice, Profile
from syncprof.stream import layout
from syncprof.stream.ring import Inbox, Message, Outbox

FIRST_SNAPSHOT_S, SNAPSHOT_S, LONGEST_SNAPSHOT_S = 3.0, 5.0, 10.0
SNAPSHOT_SHARE = 0.05  # of a core, where snapshots are slow to make
_RINGS = ("lines", "marks", "steps", "device", "names")


class Others(Protocol):
    """The job's other processes."""

    job: Job

    def joined(self, own: Result | None, terms: dict[str, Any], is_last: bool, wants_leader: bool) -> Result | None: ...


class Host:
    def __init__(
        self, shared: layout.Shared, others: Others | None = None, clock: Callable[[], int] = time.monotonic_ns
    ) -> None:
        self._shared, self._others, self._clock = shared, others, clock
        self.pass_on: Callable[[Result, bool], None] | None = None  # a guest's result, and whether it is final
        self._collector = Collector()
        self._inbox, self._outbox = Inbox(shared.messages), Outbox(shared.replies)
        self._questions: list[Message] = []
        self._dropped = dict.fromkeys(_RINGS, 0)
        self._next_snapshots: dict[int, float] = {}
        self._failure = ""
        self.is_dismissed = False

    @property
    def has_code(self) -> bool:
        return bool(self._collector.catalog.scopes)

    @property
    def stops_program(self) -> bool:
        return any(recording.terms["stops"] for recording in self._collector.recordings.values())

    @property
    def reads_cupti(self) -> bool:
        stretch = self._collector.stretches.open
        return stretch is not None and stretch.source == "cupti"

    def read(self, with_timeline: bool = True) -> None:
        """In this order: a position is good for rows read after it, and a message explains rows written before it."""
        shared, header = self._shared, self._shared.header
        chunk = Chunk(self._clock())
        chunk.positions = np.array(shared.threads[: header[layout.THREAD_COUNT] * layout.THREAD_WORDS]).reshape(
            -1, layout.THREAD_WORDS
        )
        for name in _RINGS if with_timeline else ():
            setattr(chunk, name, getattr(shared, name).take())
        dropped = {name: getattr(shared, name).dropped for name in _RINGS}
        chunk.overflowed, self._dropped = (
            frozenset(name for name in _RINGS if dropped[name] > self._dropped[name]),
            dropped,
        )
        chunk.nodes = np.frombuffer(shared.nodes, np.int64, header[layout.NODE_COUNT] * layout.NODE_WORDS).reshape(
            -1, layout.NODE_WORDS
        )
        for message in self._inbox.receive():
            self.is_dismissed |= message[0] == "goodbye"
            (self._questions if message[0] == "ask" else [] if message[0] == "goodbye" else chunk.messages).append(
                message
            )
        self._attempt(self._collector.take, chunk)

    def _attempt(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """After a failure the rings are still emptied, and the program is told when it next asks."""
        try:
            return None if self._failure else job(*arguments)
        except Exception as error:
            self._failure = f"syncprof: warning [internal-error]: the analysis failed: {describe_error(error)}\n"
            return None

    def _guest_sessions(self) -> list[int]:
        return [number for number, recording in self._collector.recordings.items() if recording.terms["is_guest"]]

    def counted_result(self, until: int) -> Result | None:
        """A guest's, from its counters alone."""
        self.read(with_timeline=False)
        until = max(until, self._collector.last_sign_of_life)
        return next((self._attempt(self._collector.result, number, until) for number in self._guest_sessions()), None)

    def pass_on_what_there_is(self) -> bool:
        """A guest has not finished when it was asked to. Says whether it has sessions of its own to be served."""
        if len(self._guest_sessions()) == len(self._collector.recordings):
            return False
        for number in self._guest_sessions():
            self._attempt(self._answer, "finish", number)
        return True

    def _with_others(self, result: Result, recording: Recording, is_final: bool) -> Result:
        """The result of the whole job, where this is its first process."""
        terms = recording.terms
        if terms["is_guest"] and self.pass_on and terms["publishes"] != "never":
            has_trace = is_final and any(path.lower().endswith(TRACE_ENDING) for path in terms["outputs"])
            self.pass_on(result if has_trace else result._replace(timelines=[]), is_final)
        if terms["is_guest"] or terms["is_gate"]:
            return result
        if not self._others:
            return Job().joined(result, [], terms) or result
        is_last = is_final and all(other.terms.get("only_holds") for other in self._collector.recordings.values())
        return self._others.joined(result, terms, is_last, not self.has_code) or result

    def _publish(self, number: int, result: Result) -> dict[str, Any]:
        recording = self._collector.recordings.pop(number)
        if recording.terms["is_guest"]:  # a rank's files must be there when the first process has its result
            answer = publish(result, recording)
            self._with_others(result, recording, True)
            return answer
        return publish(self._with_others(result, recording, True), recording, result)

    def _save_snapshot(self, result: Result, recording: Recording) -> None:
        save_snapshot(self._with_others(result, recording, False), recording, result)

    def serve(self) -> None:
        self.read()
        while self._questions:
            _, number, what, session = self._questions.pop(0)
            self.read()  # what was written just before the question
            self._outbox.send(
                number, self._attempt(self._answer, what, session) or {"stderr": self._failure * (what == "finish")}
            )
        self._outbox.flush()
        self._attempt(self._save_snapshots)

    def _answer(self, what: str, session: int) -> dict[str, Any]:
        if session not in self._collector.recordings:
            return {}
        result = self._collector.result(session)
        if what == "finish":
            return self._publish(session, result)
        if what == "save":
            self._save_snapshot(result, self._collector.recordings[session])
        return {"profile": result.profile.to_json()}

    def _save_snapshots(self) -> None:
        collector, has_others = self._collector, self._others and self._others.job.has_results
        for number, recording in collector.recordings.items():
            interval, start = recording.terms.get("snapshot_s"), self._clock() / 1e9
            is_due = start >= self._next_snapshots.setdefault(
                number, start + (interval and interval / 2 or FIRST_SNAPSHOT_S)
            )
            rank = collector.facts.rank if collector.facts.world_size > 1 else None
            has_news = recording.is_open or recording.terms["has_gaps"] or has_others
            if is_due and has_news and outputs_of(recording.terms, rank):
                self._save_snapshot(collector.result(number, cut_short=SNAPSHOT), recording)
                cost = self._clock() / 1e9 - start
                self._next_snapshots[number] = start + max(
                    interval or min(max(SNAPSHOT_S, cost / SNAPSHOT_SHARE), LONGEST_SNAPSHOT_S), 2 * cost
                )

    def conclude(self, until: int, fatal_signal: int, reason: str = "") -> str:
        """The program has ended without finishing its sessions, or is about to. Returns their reports."""
        self.read()
        until = until if fatal_signal else max(until, self._collector.last_sign_of_life)
        name = signal.Signals(fatal_signal).name if fatal_signal else ""
        reason = reason or (
            f"the run was cut short by {name}"
            if name
            else "the run was cut short: it was killed, crashed or called os._exit"
        )
        collector, reports = self._collector, []
        for number in reversed(list(collector.recordings)):
            was_asked = any(question[2:] == ("finish", number) for question in self._questions)
            result = self._attempt(collector.result, number, until)
            if result and not was_asked and (name != "SIGTERM" or self._lacks_the_end(result.profile, until)):
                result.profile.warnings.append(Notice("incomplete", reason))
            answer = result and self._attempt(self._publish, number, result)
            reports.append(answer["stderr"] if answer else self._failure)
        return "".join(dict.fromkeys(reports))

    def _lacks_the_end(self, profile: Profile, until: int) -> bool:
        """Whether GPU work or its records were still outstanding."""
        stretch = self._collector.stretches.open
        is_behind = stretch is not None and stretch.log.complete_until < until
        return is_behind or any(notice.code == "kernels-lost" for notice in profile.warnings)
