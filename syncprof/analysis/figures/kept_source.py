"""Takes out of a profile the source text that its reports have no use for.

Profiles get shared, and a settings file that took no time may hold tokens. A line that
is taken out stays as an empty one, so that the numbering holds.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from msgspec.structs import replace

from syncprof.model.source import statements
from syncprof.profile import Function, Line, Profile

MIN_SHARE = 0.005  # the least that a report shows as a share


class Keep(Enum):
    ALL = auto()  # of a function that the user selected
    WHAT_RAN = auto()  # of code that has a block in it
    WHAT_MATTERS = auto()


def _named_places(profile: Profile) -> set[tuple[str, int]]:
    """Return the lines that a report names, whatever they cost."""
    places: list = [*profile.syncs, *profile.advice, *profile.slow_steps]
    places += [*profile.compiles, *profile.graph_breaks]
    for activity in profile.activities:
        least_s = MIN_SHARE * activity.seconds
        places += [line for line in activity.lines if line.critical_s > least_s]
        places += [*activity.slow_lines, activity.growth and activity.growth.line]
    if profile.out_of_memory:
        places.append(profile.out_of_memory.place)
        places += [place for place, _ in profile.out_of_memory.holders]
    return {(place.file, place.line) for place in places if place}


class _Importance:
    def __init__(self, profile: Profile) -> None:
        self._named = _named_places(profile)
        self._min_s = MIN_SHARE * profile.wall_s
        loop_s = profile.loop.seconds if profile.loop else profile.wall_s
        self._min_loop_s = MIN_SHARE * loop_s

    def matters(self, function: Function, line: Line) -> bool:
        return bool(
            line.gpu_s
            or line.backward_s
            or line.allocated_bytes
            or max(line.wall_s, line.adjusted_s) > self._min_s
            or max(line.loop_s or 0, line.critical_s or 0) > self._min_loop_s
            or (function.file, line.line) in self._named
        )

    def kept_lines(self, function: Function) -> set[int]:
        """Choose the lines whose text is saved: those that matter, and the rest of the
        loop or repeated call around them.
        """
        kept = {line.line for line in function.lines if self.matters(function, line)}
        if not kept:
            return kept
        if function.kind == "function" and function.name != "<module>":
            # A trace times it as a whole, so all of it is the row.
            first = function.first_line
            return set(range(first, first + function.source.count("\n") + 1))
        # Lines of one statement can be hit several times in a single run of it.
        first_lines = _first_lines(function)
        runs: dict[int, int] = {}
        for line in function.lines:
            first = first_lines.get(line.line, line.line)
            runs[first] = min(line.hits, runs.get(first, line.hits))
        kept.update(first for first, count in runs.items() if count > 1)
        return kept


def _first_lines(function: Function) -> dict[int, int]:
    """Return for each line of a statement that spans lines, the line on which that
    begins.
    """
    offset = function.first_line - 1
    return {
        offset + number: offset + first
        for first, last in statements(function.source)
        for number in range(first, last + 1)
    }


def _only(function: Function, kept: set[int]) -> str:
    """Return the function's text with just the statements that are on these lines."""
    if not kept:
        return ""
    first_lines = _first_lines(function)
    firsts = {first_lines.get(line, line) for line in kept}
    numbers = firsts | {line for line, first in first_lines.items() if first in firsts}
    lines = enumerate(function.source.split("\n"), function.first_line)
    text = "\n".join(line if number in numbers else "" for number, line in lines)
    return text.rstrip("\n") + "\n" if text.strip() else ""


def with_trimmed_source(
    profile: Profile, policy: Callable[[Function], Keep]
) -> Profile:
    importance = _Importance(profile)

    def trimmed(function: Function) -> Function:
        keep = policy(function)
        if keep is Keep.ALL:
            return function
        if keep is Keep.WHAT_RAN:
            kept = {line.line for line in function.lines}
        else:
            kept = importance.kept_lines(function)
        return replace(function, source=_only(function, kept))

    return replace(profile, functions=list(map(trimmed, profile.functions)))
