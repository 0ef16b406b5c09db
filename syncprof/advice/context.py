"""What every rule is given: a profile, what else was observed, and questions about
both.
"""

from __future__ import annotations

import io
import os
import re
from collections import defaultdict
from functools import cached_property

from syncprof.advice.library_switches import LIGHTNING
from syncprof.analysis.observations import (
    NOWHERE,
    Observations,
    SecondsByLine,
    SourceLine,
)
from syncprof.analysis.time_base import time_base
from syncprof.model.ownership import USER, owner_of
from syncprof.model.source import statement_at, unversioned_name
from syncprof.model.text import duration, percent
from syncprof.profile import Function, Line, Profile

MAX_SOURCE_LENGTH = 300


def longest(times: SecondsByLine) -> SourceLine:
    """Return the profiled line with the most time."""
    lines = (place for place in times if place != NOWHERE)
    return max(lines, key=times.__getitem__, default=NOWHERE)


def is_editable(place: SourceLine) -> bool:
    file, line = place
    return bool(line) and owner_of(unversioned_name(file)) == USER


class AdviceContext:
    def __init__(self, profile: Profile, observed: Observations | None = None) -> None:
        self.profile = profile
        self.observed = observed or Observations()
        self.budget = profile.budget or {}
        self.span_s = profile.loop.unprofiled_s if profile.loop else profile.wall_s
        self.steps, self._step_noun = time_base(profile)

    # Times

    def idle_at(self, key: str) -> SecondsByLine:
        return self.observed.idle_at.get(key, {})

    def touched(self, code: str) -> SecondsByLine:
        return self.observed.touched.get(code, {})

    def touched_s(self, code: str) -> float:
        return sum(self.touched(code).values())

    def best_saving_s(self, idle_s: float, place: SourceLine) -> float:
        """Return the most that removing this time can save.

        Without a line's work the CPU may run ahead, which hides other idle time too.
        """
        work_s = sum(line.loop_cpu_s or 0 for line in self.lines_at(place))
        busy_s = sum(
            self.budget.get(key, 0) for key in ("compute", "transfer", "communication")
        )
        return max(idle_s, min(work_s, self.span_s - busy_s))

    # Source

    @cached_property
    def _rows(self) -> dict[SourceLine, list[tuple[Function, Line]]]:
        rows = defaultdict(list)
        for function, line in self.profile.all_lines():
            rows[function.file, line.line].append((function, line))
        return dict(rows)

    def lines_at(self, place: SourceLine) -> list[Line]:
        return [line for _, line in self._rows.get(place, ())]

    def function_at(self, place: SourceLine) -> Function | None:
        return self._rows[place][-1][0] if place in self._rows else None

    def _compiled_function_at(self, place: SourceLine) -> Function | None:
        """Find the function whose text holds the line.

        A compiled region has the text of lines for which it has no rows.
        """
        file, line = place
        for function in self.profile.functions:
            if function.file == file and function.kind == "compiled":
                if 0 <= line - function.first_line < function.source.count("\n"):
                    return function
        return None

    def statement_at(self, place: SourceLine) -> str:
        function = self.function_at(place) or self._compiled_function_at(place)
        if not function or not function.source:
            return ""
        lines = io.StringIO(function.source).readlines()
        return statement_at(lines, place[1] - function.first_line + 1)

    def text_at(self, place: SourceLine) -> str:
        """Return the statement on one line."""
        return " ".join(self.statement_at(place).split())[:MAX_SOURCE_LENGTH]

    def users_place(self, place: SourceLine) -> SourceLine:
        """Return the user's own line that leads there."""
        function = self.function_at(place)
        if function and function.reached_from:
            return function.reached_from.file, function.reached_from.line
        return place

    # Libraries

    def _ran_file(self, pattern: str) -> bool:
        files = (
            function.file.replace("\\", "/") for function in self.profile.functions
        )
        return any(re.search(pattern, file) for file in files)

    @cached_property
    def under_transformers(self) -> bool:
        return self._ran_file(r"transformers/trainer\.py$")

    @cached_property
    def under_lightning(self) -> bool:
        return self._ran_file(LIGHTNING)

    @cached_property
    def can_fuse_optimizers(self) -> bool:
        optimizers = self.observed.optimizers
        return bool(optimizers) and all(
            each.is_fused is not None for each in optimizers
        )

    # Words

    def for_trainer(
        self, plain: str, *, transformers: str = "", lightning: str = ""
    ) -> str:
        """Pick the wording for the trainer that runs the loop, if any does."""
        if transformers and self.under_transformers:
            return transformers
        if lightning and self.under_lightning:
            return lightning
        return plain

    def per_step(self, text: str) -> str:
        return f"{text} per {self._step_noun}" if self.steps else text

    def time(self, seconds: float) -> str:
        return self.per_step(duration(seconds / (self.steps or 1)))

    def share(self, seconds: float) -> str:
        return percent(min(seconds / self.span_s, 1))

    def short(self, place: SourceLine) -> str:
        file, line = place
        cell = self.profile.cells.get(file)
        return f"{cell}, line {line}" if cell else f"{os.path.basename(file)}:{line}"
