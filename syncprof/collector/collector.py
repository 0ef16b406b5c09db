"""Takes chunks of raw records, and answers with profiles. It has no clock, and touches no file and no process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from syncprof.collector.catalog import Catalog
from syncprof.collector.facts import Facts
from syncprof.collector.host_log import HostLog
from syncprof.collector.result import Result, build_result
from syncprof.collector.session_state import SessionState
from syncprof.collector.step_log import StepLog
from syncprof.collector.stretches import Stretches
from syncprof.ipc import layout
from syncprof.ipc.ring import Message
from syncprof.ipc.settings import SessionSettings
from syncprof.model.timeline import Ints

# Records are settled once there are this many. A timeline should hold several steps, for warm-up to
# show and for savings to carry from one step to the next, so a slow step gets more room.
SETTLED_ROWS, ROWS_FOR_FEW_STEPS, MOST_ROWS = 60_000, 300_000, 2_000_000
ENOUGH_STEPS = 16
LAG_NS = (
    200_000_000  # a message may arrive this long after the moment that it speaks of
)


def _empty(width: int) -> Any:
    return field(default_factory=lambda: np.zeros((0, width), np.int64))


@dataclass
class Chunk:
    """All that has been written since the last one. ipc/layout.py explains the rows."""

    now: int
    messages: list[Message] = field(default_factory=list)
    nodes: Ints = _empty(layout.NODE_WORDS)  # the recorder's whole table, as it stands
    positions: Ints = _empty(layout.THREAD_WORDS)
    lines: bytes = b""
    marks: bytes = b""
    steps: bytes = b""
    device: bytes = b""
    names: bytes = b""
    overflowed: frozenset[str] = frozenset()  # rings that were full at some time since


class Collector:
    """Each `on_` method takes the message of that name."""

    def __init__(self) -> None:
        self.catalog, self.facts, self._steps = Catalog(), Facts(), StepLog()
        self._host = HostLog(self.catalog)
        self.stretches = Stretches(self.catalog, self._host)
        self.sessions: dict[int, SessionState] = {}
        self._latest = Chunk(0)
        self._settled = self._tried_rows = 0
        self._receivers = {
            name[3:]: getattr(part, name)
            for part in (self, self.catalog, self.facts, self.stretches)
            for name in dir(part)
            if name.startswith("on_")
        }

    def take(self, chunk: Chunk) -> None:
        before, self._latest, cupti = self._latest.now, chunk, self.stretches.cupti
        reach = {
            "lines": self._host.add_lines(chunk.lines, chunk.positions),
            "marks": self._host.add_marks(chunk.marks),
            "device": cupti.complete_until,  # a later claim to be complete does not know of the loss
        }
        self._steps.add(chunk.steps)
        cupti.names += [
            name.decode(errors="replace") for name in chunk.names.split(b"\0")[:-1]
        ]
        cupti.add(chunk.device)
        for name, *fields in chunk.messages:
            self._receivers[name](*fields)
        for ring in chunk.overflowed - {"steps"}:  # steps wait for room
            self.on_dropped(
                reach.get(ring, reach["device"]) or before, chunk.now, ring == "lines"
            )
            if ring == "marks":
                self._host.forget_open()
        self.catalog.add_nodes(chunk.nodes)
        self.stretches.read()
        rows = len(self._host) + len(self._steps) + len(self.stretches)
        if rows >= max(SETTLED_ROWS, self._tried_rows * 1.25):
            self._settle(rows)
            self._tried_rows = len(self._host) + len(self._steps) + len(self.stretches)

    @property
    def last_sign_of_life(self) -> int:
        return int(self._latest.positions[:, layout.CHARGED_UNTIL].max(initial=0))

    def on_damaged(self) -> None:
        raise ValueError("a message from the program could not be read")

    def on_session(self, number: int, settings: tuple) -> None:
        self.sessions[number] = SessionState(
            self.catalog, msgspec.convert(settings, SessionSettings)
        )

    def on_settings(self, number: int, settings: tuple) -> None:
        if number in self.sessions:
            self.sessions[number].settings = msgspec.convert(settings, SessionSettings)

    def on_narrowed(self, number: int) -> None:
        if number in self.sessions:
            self.sessions[number].before_narrowing = set(self.catalog.scopes.values())

    def on_record(
        self, number: int, time: int, counters: bytes, first_step: int | None
    ) -> None:
        if number in self.sessions:  # a child's may have been finished from outside
            self.sessions[number].begin(
                max(time, self._settled), _table(counters), first_step
            )

    def on_rest(self, number: int, time: int, counters: bytes) -> None:
        if number in self.sessions:
            self.sessions[number].rest(time, _table(counters))

    def on_discard(self, number: int) -> None:
        if number in self.sessions:
            self.sessions[number].discard()

    def on_warning(self, number: int, code: str, message: str) -> None:
        if number in self.sessions:
            self.sessions[number].warnings[code] = message

    def on_remote(self, number: int, profile: bytes) -> None:
        self.sessions[number].remote_profiles.append(profile)

    def on_pause(self, start: int, end: int, owner: int, others_go_on: bool) -> None:
        self._host.add_pause(start, end, owner, others_go_on)

    def on_python_threads(self, idents: list[int]) -> None:
        self._host.python_threads = {ident & 0xFFFFFFFF for ident in idents}

    def on_operators(self, *sample: Any) -> None:
        self._host.add_operators(*sample)

    def on_dropped(self, start: int, end: int, lacks_lines: bool = False) -> None:
        self.stretches.add_gap(start, end, lacks_lines)
        self.facts.dropped_ns += end - start

    def _feed(
        self,
        recordings: list[SessionState],
        until: int,
        is_last: bool,
        trusts_open: bool = False,
    ) -> None:
        spans = [
            (max(span.start, r.fed_until), min(span.end, until))
            for r in recordings
            for span in r.spans
        ]
        if spans := [(start, end) for start, end in spans if start < end]:
            for recording in recordings:
                recording.ledger.device = self.facts.device
                recording.choose_steps(
                    self._steps, until if is_last else self._latest.now - LAG_NS
                )
            start, end = max(min(spans)[0], self._settled), max(end for _, end in spans)
            for timeline in self.stretches.timelines(
                start, end, self._latest.now, trusts_open
            ):
                for recording in recordings:
                    recording.take(timeline, self._steps, is_last)

    def _settle(self, rows: int) -> None:
        now, recordings = self._latest.now - LAG_NS, list(self.sessions.values())
        until = min(self.stretches.settled_until(now), now) if rows < MOST_ROWS else now
        key, _, _, ends, *_ = self._steps.between(self._settled, until)
        ends = ends[
            key
            == next(
                (
                    r.choose_steps(self._steps, now) or 0
                    for r in recordings
                    if r.is_open
                ),
                0,
            )
        ]
        if (
            len(ends) < ENOUGH_STEPS
            and len(self.stretches)
            and rows < ROWS_FOR_FEW_STEPS
        ):
            return
        until = (
            int(ends[-1])
            if len(ends) and 2 * (until - ends[-1]) < until - self._settled
            else until
        )
        if until > self._settled:
            self._feed(recordings, until, False, trusts_open=True)
            self._settled = until
            self._host.forget_before(self.stretches.forget_before(until))
            self._steps.forget_before(until)

    def result(
        self,
        number: int,
        until: int | None = None,
        cut_short: str = "",
        ending: str | None = None,
    ) -> Result:
        """The session's profile so far. Recording can go on.

        `cut_short` is the reason why it is incomplete. Without `ending`, the program has told it.
        """
        recording, chunk = self.sessions[number].copy(), self._latest
        until, counters = until or chunk.now, chunk.nodes.copy()
        for _, node, _, charged_until, in_callback, *_ in chunk.positions.tolist():
            if node < len(counters) and not in_callback:
                counters[node, layout.WALL] += max(until - charged_until, 0)
        if ending:
            recording.settings = recording.settings._replace(ending=ending)
        recording.rest(until, counters)
        self._feed([recording], until, True)
        return build_result(
            recording, self.catalog, self.facts, self.stretches, chunk.nodes, cut_short
        )


def _table(counters: bytes) -> Ints:
    return np.frombuffer(counters, np.int64).reshape(-1, layout.NODE_WORDS)
