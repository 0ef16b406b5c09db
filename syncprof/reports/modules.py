"""The tree of modules, with repeated layers folded into one row unless one stands out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from syncprof.profile import Module, Profile

STANDS_OUT = 2  # times the median of its kind


class Row(NamedTuple):
    root: str
    name: str
    depth: int
    members: list[Module]

    def total(self, figure: str) -> float | None:
        values = [
            value
            for module in self.members
            if (value := getattr(module, figure)) is not None
        ]
        return sum(values) if values else None

    @property
    def weight_s(self) -> float:
        return sum(map(_weight, self.members))


def _weight(module: Module) -> float:
    return module.adjusted_s if module.loop_s is None else module.loop_s


def folded(profile: Profile, least_s: float) -> list[Row]:
    """Parents before their children. Rows that are cheaper than `least_s` are left out."""
    kinds: dict[tuple[str, str, str], list[Module]] = defaultdict(list)
    for module in profile.modules:
        kinds[
            module.root, re.sub(r"(?<![^.])\d+(?![^.])", "*", module.name), module.type
        ].append(module)
    rows = []
    for (root, pattern, _), members in kinds.items():
        usual = median(map(_weight, members))
        apart = [
            m
            for m in members
            if len(members) > 2 and _weight(m) > max(STANDS_OUT * usual, least_s)
        ]
        rest = [
            module for module in members if not any(module is other for other in apart)
        ]
        rows += [
            Row(root, pattern if len(group) > 1 else group[0].name, 0, group)
            for group in (rest, *([m] for m in apart))
        ]
    rows = [row for row in rows if row.weight_s >= least_s]
    row_of = {
        (row.root, module.name): position
        for position, row in enumerate(rows)
        for module in row.members
    }
    children: dict[int | None, list[int]] = defaultdict(list)
    for position, row in enumerate(rows):
        parts = row.members[0].name.split(".") if row.members[0].name else []
        above = (
            row_of.get((row.root, ".".join(parts[:length])))
            for length in reversed(range(len(parts)))
        )
        children[next((other for other in above if other is not None), None)].append(
            position
        )

    def below(parent: int | None, depth: int) -> Iterator[Row]:
        for position in sorted(
            children[parent], key=lambda position: -rows[position].weight_s
        ):
            yield rows[position]._replace(depth=depth)
            yield from below(position, depth + 1)

    return list(below(None, 0))
