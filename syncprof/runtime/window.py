"""Which steps are recorded.

It has no clock and does nothing itself: it is told of steps, and says what follows.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from syncprof.model.steps import MARKED, StepChoice, source_of
from syncprof.options import Options

TRIVIAL_S = 0.002  # steps this short, all told, were a set-up helper's calls


class Change(NamedTuple):
    discards: bool  # what was recorded so far counted the wrong thing
    records: bool
    has_ended: bool
    is_provisional: bool  # it has ended, unless better steps turn up


class Window:
    def __init__(self, options: Options, sources: Collection[str]) -> None:
        self.options = options
        self.steps = StepChoice(sources, least_passes=1)
        self.is_open = False
        self.first_step: int | None = None
        self._counted: int | None = None  # the steps on which it opened or closed
        self._late_by = 0

    @property
    def _position(self) -> int:
        return self.steps.count - self._late_by

    @property
    def _counted_the_wrong_thing(self) -> bool:
        return self._counted is not None and self._counted != self.steps.best

    @property
    def counts_calls(self) -> bool:
        """Whether the end of a profiled function's call may open or close it."""
        best = self.steps.best
        return (
            self.options.has_window
            and "calls" in self.steps.sources
            and source_of(best or 2**31) not in MARKED
        )

    @property
    def wants_change(self) -> bool:
        return (
            self.is_open != self.options.records_step(self._position)
            or self._counted_the_wrong_thing
        )

    def count_only_calls_and_marks(self) -> None:
        """Stop counting backward passes and module calls as steps.

        The first few passes inside a function that was meant for the step must not
        close it.
        """
        passes = "backward", "module"
        self.steps.sources = [
            source for source in self.steps.sources if source not in passes
        ]

    def reset(self) -> None:
        self.is_open = False
        self.first_step = None
        self._counted = None

    def advance(self, is_guess: bool, seems_to_train: bool) -> Change:
        """Count a step, and return what changes.

        `is_guess` says that the user chose no function, so that any may have been taken
        for the step.
        """
        discards = self._counted_the_wrong_thing
        if discards:
            self.reset()
            self._late_by = (
                0
                if self.options.schedule
                else max(self.steps.count - self.options.skip, 0)
            )
        was_open = self.is_open
        self.is_open = self.options.records_step(self._position)
        if was_open != self.is_open and self.options.has_window:
            self._counted = self.steps.best
        if self.is_open and self.first_step is None:
            self.first_step = self.steps.count
        has_ended = (
            was_open
            and not self.is_open
            and not self.options.records_after(self._position)
        )
        is_unsure = is_guess and source_of(self.steps.best or 2**31) not in MARKED
        return Change(
            discards,
            self.is_open,
            has_ended,
            is_unsure and (seems_to_train or self.steps.seconds < TRIVIAL_S),
        )
