"""Compares two profiles per step, following lines that have moved or been edited."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import PureWindowsPath

from syncprof.profile import Advice
from syncprof.reports.view import Statement, View

SIMILAR = 0.6
NOTABLE = 0.02  # of a step
MAX_COMPARED = 300  # leftover statements, which are compared each with each


@dataclass
class Pair:
    before: Statement | None
    after: Statement | None
    own_s: tuple[float, float]
    waited_s: tuple[float, float]

    @property
    def change_s(self) -> float:
        return self.own_s[1] - self.own_s[0]

    @property
    def wait_change_s(self) -> float:
        return self.waited_s[1] - self.waited_s[0]


@dataclass
class Comparison:
    per_step: bool
    time_s: tuple[float, float]
    pairs: list[Pair]
    moved_wait: tuple[Pair, Pair] | None

    @property
    def slowdown(self) -> float:
        return self.time_s[1] / max(self.time_s[0], 1e-9) - 1


def _home(statement: Statement) -> tuple[str, str]:
    return PureWindowsPath(statement.function.file).name, statement.function.name


def _match(
    before: list[Statement], after: list[Statement]
) -> list[tuple[Statement | None, Statement | None]]:
    """The same text in the same function first, then anywhere, then the most similar text."""
    pairs: list[tuple[Statement | None, Statement | None]] = []
    for key in (
        lambda s: (_home(s), s.text),
        lambda s: (s.function.name, s.text),
        lambda s: s.text,
    ):
        waiting: dict[object, list[Statement]] = {}
        for statement in after:
            waiting.setdefault(key(statement), []).append(statement)
        unmatched = []
        for statement in before:
            if waiting.get(key(statement)):
                pairs.append((statement, waiting[key(statement)].pop(0)))
            else:
                unmatched.append(statement)
        before, after = (
            unmatched,
            [statement for rest in waiting.values() for statement in rest],
        )
    before, after = (
        sorted(side, key=lambda s: -max(s.own_s, s.own_wall_s))
        for side in (before, after)
    )
    scores = [
        (
            SequenceMatcher(None, old.text[:200], new.text[:200]).ratio()
            + 0.1 * (_home(old) == _home(new)),
            i,
            j,
        )
        for i, old in enumerate(before[:MAX_COMPARED])
        for j, new in enumerate(after[:MAX_COMPARED])
        if old.function.name == new.function.name or _home(old)[0] == _home(new)[0]
    ]
    left, right = dict(enumerate(before)), dict(enumerate(after))
    for score, i, j in sorted(scores, reverse=True):
        if score >= SIMILAR + 0.1 and i in left and j in right:
            pairs.append((left.pop(i), right.pop(j)))
    return (
        pairs
        + [(old, None) for old in left.values()]
        + [(None, new) for new in right.values()]
    )


def compare(before: View, after: View) -> Comparison:
    views = before, after
    per_step = all(view.profile.step_count and view.profile.step_s for view in views)
    per_step &= (before.profile.step_count > 1) == (after.profile.step_count > 1)
    has_loops = per_step and all(view.steps for view in views)
    steps = [view.profile.step_count if per_step else 1 for view in views]
    old, new = (
        (v.profile.step_s or 0) if per_step else v.profile.wall_s - v.imports_s
        for v in views
    )

    def figures(side: int, statement: Statement | None) -> tuple[float, float]:
        if statement is None:
            return 0.0, 0.0
        view = views[side]
        if has_loops:
            return statement.weight_s / view.steps, sum(
                map(view.waited, statement.syncs)
            ) / view.steps
        return statement.own_s / steps[side], sum(
            sync.blocked_s for sync in statement.syncs
        ) / steps[side]

    pairs = []
    # What runs once is set-up, and no part of a step.
    chosen = [
        [
            s
            for s in view.timed
            if not s.is_import
            and (
                has_loops
                or count < 4
                or s.hits > 1
                or s.own_s > view.total_s / 2
                or s.syncs
            )
        ]
        for view, count in zip(views, steps)
    ]
    for first, second in _match(*chosen):
        (own_before, wait_before), (own_after, wait_after) = (
            figures(0, first),
            figures(1, second),
        )
        pairs.append(
            Pair(first, second, (own_before, own_after), (wait_before, wait_after))
        )
    moved = None
    if pairs:
        source, next_waiter = (
            min(pairs, key=lambda pair: pair.wait_change_s),
            max(pairs, key=lambda pair: pair.wait_change_s),
        )
        if (
            -source.wait_change_s >= 2.5 * NOTABLE * old
            and next_waiter.wait_change_s >= -source.wait_change_s / 2
        ):
            moved = source, next_waiter
    pairs = [
        pair
        for pair in pairs
        if max(abs(pair.change_s), abs(pair.wait_change_s))
        >= NOTABLE * max(old, new)
        > 0
    ]
    return Comparison(
        per_step, (old, new), sorted(pairs, key=lambda pair: -abs(pair.change_s)), moved
    )


def resolved_advice(before: View, after: View) -> list[Advice]:
    """What is no longer advised. The text of its line is compared, since that may have moved."""
    if not after.profile.budget:
        return []
    left = {
        (item.code, item.source if item.code in ("sync", "host-line") else "")
        for item in after.profile.advice
    }
    return [
        item
        for item in before.profile.advice
        if not {(item.code, item.source), (item.code, "")} & left
    ]
