"""One recording, from its start, through its window of steps, to its profile."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Protocol

from syncprof.importing import import_ours
from syncprof.model.steps import SOURCES
from syncprof.options import Options, default_output
from syncprof.recording import console
from syncprof.recording.window import Window

if TYPE_CHECKING:
    from syncprof.profile import Profile


class Keeper(Protocol):
    def send(self, *message: Any) -> None: ...
    def finish(self, session: Session) -> None: ...
    def peek(self, session: Session) -> dict[str, Any]: ...


class Session:
    """`profile` is the result, once the block or the window has ended. It is None before that."""

    def __init__(self, options: Options, step_sources: Collection[str] = SOURCES) -> None:
        self.options = options
        self.window = Window(options, step_sources)
        self.number = 0
        self.keeper: Keeper | None = None
        self.is_recording = self.is_suspended = self.is_finished = False
        self.is_gate = self.follows_libraries = False
        self.is_guest = False  # it records for the report of the job's first process
        # How the collector is to treat it. collector/delivery.py explains each key.
        self.terms: dict[str, Any] = {}
        self.stdout: Any = None
        self.on_call: Callable[[], None] | None = None  # after each outermost call
        self.before_finish: list[Callable[[Session], None]] = []
        self.after_finish: list[Callable[[Session], None]] = []
        self.answer: dict[str, Any] = {}
        self._warned: set[str] = set()
        self._profile: Profile | None = None

    @property
    def profile(self) -> Profile | None:
        if self._profile is None and "profile" in self.answer:
            self._profile = _parsed(self.answer)
        return self._profile

    def _repr_html_(self) -> str | None:
        return self.profile._repr_html_() if self.profile else None

    def finish(self) -> None:
        if self.keeper:
            self.keeper.finish(self)

    def snapshot(self) -> Profile | None:
        """The profile so far. Recording goes on."""
        return _parsed(self.keeper.peek(self)) if self.keeper else self.profile

    def warn(self, code: str, message: str, is_printed: bool = True) -> None:
        if code not in self._warned:
            self._warned.add(code)
            if self.keeper:
                self.keeper.send("warning", self.number, code, message)
            if is_printed and not self.is_guest:
                console.say(f"warning [{code}]: {message}")

    def describe(self) -> dict[str, Any]:
        options = self.options
        try:
            folder, fallback = os.getcwd(), default_output("".join(getattr(sys, "argv", [])[:1]))
        except FileNotFoundError:
            folder = fallback = ""
        return {
            "outputs": options.output,
            "rank_output": fallback,
            "folder": folder,
            "script": getattr(sys.modules.get("__main__"), "__file__", None) or "",
            "ranks": options.ranks,
            "quiet": bool(options.quiet),
            "details": bool(options.details),
            "lprof_times": options.lprof_times,
            "measures_gpu": options.gpu != "off",
            "lists_operators": bool(options.ops),
            "tracks_memory": bool(options.memory),
            "has_gaps": options.schedule is not None,
            "step_sources": tuple(self.window.steps.sources),
            "has_window": options.has_window,
            "steps_seen": self.window.steps.count,
            "is_suspended": self.is_suspended,
            "is_gate": self.is_gate,
            "is_guest": self.is_guest,
            "stops": options.stop,
            "terminal": console.terminal_of(sys.stderr),
            **self.terms,
        }


def _parsed(answer: dict[str, Any]) -> Profile | None:
    content = answer.get("profile")
    return import_ours("syncprof.profile").parse(content, "the profile") if content else None
