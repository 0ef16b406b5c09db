"""A process that records for the report of its job. What it says in the header's words outlasts a kill."""

from __future__ import annotations

from dataclasses import replace
from time import monotonic_ns
from typing import Any, Protocol

from syncprof.recording.session import Session
from syncprof.stream import layout

_NO_WINDOW: dict[str, Any] = {"skip": 0, "steps": None, "schedule": None, "stop": False}


class Keeper(Protocol):
    sessions: list[Session]

    def configure(self, session: Session, discards: bool = False) -> None: ...
    def finish(self, session: Session) -> None: ...
    def on_signal_handler(self) -> None: ...


class Guest:
    def __init__(self, shared: layout.Shared, keeper: Keeper, may_lead: bool) -> None:
        self._shared, self._header, self._keeper, self._may_lead = shared, shared.header, keeper, may_lead
        self._window: dict[str, Any] = {}
        self._batch: tuple[int, int] | None = None  # since when it is being loaded, and its size

    @property
    def _sessions(self) -> list[Session]:
        return [session for session in self._keeper.sessions if session.is_guest]

    @property
    def is_analysed(self) -> bool:
        return bool(self._header[layout.NEEDS_ANALYSIS])

    def hold_back_window(self, session: Session) -> None:
        """A worker has no steps, so a window would never open for it."""
        if session.is_guest and session.options.has_window and not (self.is_analysed or self._may_lead):
            self._window = {name: getattr(session.options, name) for name in _NO_WINDOW}
            session.options = replace(session.options, **_NO_WINDOW)

    def ask_for_analysis(self) -> None:
        """It has GPU work, a rank or training steps. Until then, only its counters are read."""
        if not self.is_analysed:
            self._header[layout.NEEDS_ANALYSIS] = 1
            self._keeper.on_signal_handler()
            for session in self._sessions if self._window else ():
                session.options = replace(session.options, **self._window)
                self._keeper.configure(session, discards=not session.options.records_step(0))

    def count_steps(self) -> None:
        self._header[layout.STEPS_SEEN] = max((session.window.steps.count for session in self._sessions), default=0)

    def note_stop(self) -> None:
        self._header[layout.HAS_STOPPED] = 1

    def tick(self, now: int) -> None:
        self._header[layout.TICKED_AT] = now
        if self._header[layout.DISMISSED]:
            self._header[layout.DISMISSED] = layout.IS_FINISHING
            self.leave()

    @property
    def is_outside_callbacks(self) -> bool:
        """For a signal handler, which may have interrupted one of our callbacks."""
        used = self._shared.threads[: self._header[layout.THREAD_COUNT] * layout.THREAD_WORDS]
        return not any(used[layout.IN_CALLBACK :: layout.THREAD_WORDS])

    def leave(self) -> None:
        for session in self._sessions:
            self._keeper.finish(session)

    def begin_batch(self, size: int) -> None:
        if not self._header[layout.IS_LOADER_WORKER]:
            self._header[layout.IS_LOADER_WORKER] = 1
            for session in self._sessions:  # its own start is no part of a sample's cost
                session.options = replace(session.options, ops=False, gpu="off")
                self._keeper.configure(session, discards=True)
        self._batch = monotonic_ns(), size

    def end_batch(self) -> None:
        if self._batch:
            self._header[layout.LOADING_NS] += monotonic_ns() - self._batch[0]
            self._header[layout.SAMPLES] += self._batch[1]
        self._batch = None
