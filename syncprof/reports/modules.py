"""The tree of modules, with repeated layers folded into one row unless one stands out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from syncprof.profile import Module, Profile
from syncprof.reports.statements import total_of

STANDS_OUT = 2  # times the median of its kind


class ModuleRow(NamedTuple):
    root: str
    name: str
    depth: int
    members: list[Module]

    def total(self, figure: str) -> float | None:
        return total_of(self.members, figure)

    @property
    def weight_s(self) -> float:
        return sum(map(_weight, self.members))


def _weight(module: Module) -> float:
    if module.critical_s is not None:
        return module.critical_s
    return module.adjusted_s if module.loop_s is None else module.loop_s


def _rows(profile: Profile, min_s: float) -> Iterator[ModuleRow]:
    kinds: dict[tuple[str, str, str], list[Module]] = defaultdict(list)
    for module in profile.modules:
        pattern = ".".join(
            "*" if part.isdecimal() else part for part in module.name.split(".")
        )
        kinds[module.root, pattern, module.type].append(module)
    for (root, pattern, _), members in kinds.items():
        limit_s = math.inf
        if len(members) > 2:
            limit_s = max(STANDS_OUT * median(map(_weight, members)), min_s)
        usual = [module for module in members if _weight(module) <= limit_s]
        if usual:
            yield ModuleRow(
                root, pattern if len(usual) > 1 else usual[0].name, 0, usual
            )
        for module in members:
            if _weight(module) > limit_s:
                yield ModuleRow(root, module.name, 0, [module])


def _parent_of(row: ModuleRow, positions: dict[tuple[str, str], int]) -> int | None:
    name = row.members[0].name
    while name:
        name = name.rpartition(".")[0]
        if (row.root, name) in positions:
            return positions[row.root, name]
    return None


def folded(profile: Profile, min_s: float) -> list[ModuleRow]:
    """Return the rows that take `min_s` or more, with parents before their children."""
    rows = [row for row in _rows(profile, min_s) if row.weight_s >= min_s]
    positions = {
        (row.root, module.name): at
        for at, row in enumerate(rows)
        for module in row.members
    }
    children: dict[int | None, list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        children[_parent_of(row, positions)].append(at)

    def below(parent: int | None, depth: int) -> Iterator[ModuleRow]:
        for at in sorted(children[parent], key=lambda at: -rows[at].weight_s):
            yield rows[at]._replace(depth=depth)
            yield from below(at, depth + 1)

    return list(below(None, 0))
