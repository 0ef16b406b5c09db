"""What every rule is given."""

from __future__ import annotations

import io
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from syncprof.analysis.observations import Observations, Place
from syncprof.model.ownership import USER, owner_of
from syncprof.model.source import statement_at, unversioned_name
from syncprof.model.text import duration, percent
from syncprof.profile import Advice, Function, Profile

NOWHERE = "", 0


class AdviceContext:
    def __init__(self, profile: Profile, observed: Observations) -> None:
        self.profile, self.observed, self.budget = (
            profile,
            observed,
            profile.budget or {},
        )
        self.span_s = profile.loop.seconds if profile.loop else profile.wall_s
        self.steps = profile.loop.steps if profile.loop else 0

    @cached_property
    def _functions(self) -> dict[Place, Function]:
        return {
            (function.file, line.line): function
            for function, line in self.profile.all_lines()
        }

    def function_at(self, place: Place) -> Function | None:
        return self._functions.get(place)

    def text_at(self, place: Place) -> str:
        around = (
            f
            for f in self.profile.functions
            if f.file == place[0] and f.kind == "compiled"
        )
        function = self.function_at(place) or next(
            (f for f in around if 0 <= place[1] - f.first_line < f.source.count("\n")),
            None,
        )
        if not function or not function.source:
            return ""
        return " ".join(
            statement_at(
                io.StringIO(function.source).readlines(),
                place[1] - function.first_line + 1,
            ).split()
        )[:300]

    def is_editable(self, place: Place) -> bool:
        return bool(place[1]) and owner_of(unversioned_name(place[0])) == USER

    def users_place(self, place: Place) -> Place:
        """The user's own line that leads there."""
        function = self.function_at(place)
        return (
            (function.reached_from.file, function.reached_from.line)
            if function and function.reached_from
            else place
        )

    @cached_property
    def under_transformers(self) -> bool:
        return any(
            f.file.replace("\\", "/").endswith("transformers/trainer.py")
            for f in self.profile.functions
        )

    @cached_property
    def under_lightning(self) -> bool:
        return any(
            "lightning" in f.file and not self.is_editable((f.file, 1))
            for f in self.profile.functions
        )

    def for_trainer(
        self, plain: str, transformers: str = "", lightning: str = ""
    ) -> str:
        return (
            self.under_transformers
            and transformers
            or self.under_lightning
            and lightning
            or plain
        )

    def time(self, seconds: float) -> str:
        return (
            f"{duration(seconds / self.steps)} a step"
            if self.steps
            else duration(seconds)
        )

    def share(self, seconds: float) -> str:
        return percent(min(seconds / self.span_s, 1))

    def at_best(self, idle: float, places: Iterable[Place]) -> float:
        """Without that host work the host may run ahead, which hides other idle time too, up to the work's length."""
        places = set(places)
        work = sum(
            line.loop_wall_s or 0
            for f, line in self.profile.all_lines()
            if (f.file, line.line) in places
        )
        busy = sum(
            self.budget.get(key, 0) for key in ("compute", "transfer", "communication")
        )
        return max(idle, min(work, self.span_s - busy))

    def top(self, times: Counter[Place]) -> Place:
        return max(
            (place for place in times if place[0]),
            key=times.__getitem__,
            default=NOWHERE,
        )

    def advice(
        self,
        code: str,
        place: Place,
        evidence: str,
        change: str,
        saving: tuple[float, float],
        **more: Any,
    ) -> Advice:
        return Advice(
            code,
            *place,
            self.text_at(place),
            evidence,
            change,
            max(min(saving), 0),
            max(*saving, 0),
            **more,
        )

    def short(self, place: Place) -> str:
        file, line = place
        cell = self.profile.cells.get(file)
        return f"{cell}, line {line}" if cell else f"{os.path.basename(file)}:{line}"
