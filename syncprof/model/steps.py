"""What counts as a step: the best evidence there is.

Each candidate has a number, its key.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

TRAINER = 1
EXPLICIT = 2
OPTIMIZER = 3
BACKWARD = 4
FIRST_MODULE_KEY = 5  # outermost calls of one class of module
FIRST_CALL_KEY = 256  # outermost calls of one profiled function, by its code id
MARKED = ("trainer", "explicit", "optimizer")
SOURCES = (*MARKED, "backward", "module", "calls")
_PREFERENCE = (*MARKED, "chosen", "backward", "module", "repeated")


def source_of(key: int) -> str:
    if key >= FIRST_CALL_KEY:
        return "calls"
    if key >= FIRST_MODULE_KEY:
        return "module"
    return SOURCES[key - 1]


class StepChoice:
    """Picks the best of the candidates, in constant time however many there are."""

    def __init__(self, sources: Collection[str], least_passes: int = 2) -> None:
        """`least_passes` is how often backward() or a module must be called to count."""
        self.sources = sources
        self._least_passes = least_passes
        self.counts: Counter[int] = Counter()
        self._times: Counter[int] = Counter()
        # Of each class of candidates, the one that the time goes to.
        self._leaders: dict[str, int] = {}

    def add(
        self, key: int, count: int, nanoseconds: int, is_chosen: bool = False
    ) -> None:
        """Count steps of a candidate.

        `is_chosen` is for a function that the user picked.
        """
        group = source_of(key)
        if group not in self.sources:
            return
        self.counts[key] += count
        self._times[key] += nanoseconds
        if group == "calls" and self.counts[key] > 1:
            group = "chosen" if is_chosen else "repeated"
        elif group in ("backward", "module") and self.counts[key] < self._least_passes:
            return
        if self._times[key] >= self._times[self._leaders.get(group, key)]:
            self._leaders[group] = key

    def _is_helper(self, key: int) -> bool:
        """Tell whether a function is too small a part of the run.

        A function that is called often is no step of a main() that takes far longer.
        """
        main = self._leaders.get("calls")
        return main is not None and self._times[key] * 10 < self._times[main]

    @property
    def best(self) -> int | None:
        for group in _PREFERENCE:
            key = self._leaders.get(group)
            if key and not (group in ("chosen", "repeated") and self._is_helper(key)):
                return key
        return self._leaders.get("calls")

    @property
    def count(self) -> int:
        return self.counts[self.best or 0]

    @property
    def seconds(self) -> float:
        return self._times[self.best or 0] / 1e9
