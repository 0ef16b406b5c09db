"""A function's lines, gathered into the statements that reports show."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from syncprof.model.source import optional_lines, statements
from syncprof.model.text import clean
from syncprof.profile import Function, Kernel, Line, Sync

_IMPORT = re.compile(r"\s*(import\s|from\s+[\w.]+\s+import\b)")


_DEFINITION = re.compile(r"\s*(def|async def|class)\s")


def total_of(records: Iterable[object], figure: str) -> float | None:
    """Add up a field. It is None if no record has measured it."""
    values = [getattr(record, figure) for record in records]
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None


@dataclass(eq=False)
class Statement:
    """One or more source lines, shown as one."""

    function: Function
    line: int
    texts: list[str]
    rows: list[Line] = field(default_factory=list)
    syncs: list[Sync] = field(default_factory=list)

    def total(self, figure: str) -> float | None:
        return total_of(self.rows, figure)

    def amount(self, figure: str) -> float:
        return self.total(figure) or 0.0

    @property
    def own_s(self) -> float:
        return sum(row.own_s for row in self.rows)

    @property
    def own_wall_s(self) -> float:
        return sum(
            row.wall_s if row.self_wall_s is None else row.self_wall_s
            for row in self.rows
        )

    @property
    def weight_s(self) -> float:
        """The figure that it is ranked by: its time on the critical path.

        An older profile has its adjusted time in the loop instead.
        """
        if self.total("critical_s") is not None:
            return self.amount("critical_s")
        return self.loop_adjusted_s

    @property
    def loop_adjusted_s(self) -> float:
        if self.total("loop_s") is not None:
            return self.amount("loop_s") - self.amount("beside_s")
        return self.own_s

    @property
    def measured_s(self) -> float:
        """What kernprof would rank it by."""
        return (
            self.own_wall_s
            if self.total("loop_s") is None
            else max(self.amount("loop_wall_s") - self.amount("beside_s"), 0)
        )

    @cached_property
    def hits(self) -> int:
        """How often it ran.

        The first line of a statement that spans lines is hit twice each time it runs.
        """
        rows = [row for row in self.rows if row.hits]
        if len(rows) > 1:
            optional = optional_lines("\n".join(self.texts))
            rows = [row for row in rows if row.line - self.line not in optional] or rows
        return min((row.hits for row in rows), default=0)

    @property
    def main_row(self) -> Line:
        return max(self.rows, key=lambda row: row.adjusted_s)

    @property
    def kernels(self) -> list[Kernel]:
        """Those of all its rows, the longest first."""
        by_name: dict[str, Kernel] = {}
        for row in self.rows:
            for kernel in row.kernels:
                total = by_name.setdefault(kernel.name, Kernel(kernel.name, 0, 0.0))
                total.count += kernel.count
                total.seconds += kernel.seconds
        return sorted(by_name.values(), key=lambda kernel: -kernel.seconds)

    @property
    def text(self) -> str:
        if self.function.kind != "lines" or not self.texts:
            name = clean(self.function.name)
            return f"in {name}" if self.line else name
        text = " ".join(text.strip() for text in self.texts)
        if len(self.texts) > 1:  # close up the brackets
            text = re.sub(r"([(\[{]) ", r"\1", text)
            text = re.sub(r",? ([)\]}])", r"\1", text)
        return clean(text)

    @property
    def indent(self) -> int:
        first = clean(self.texts[0]) if self.texts else ""
        return len(first) - len(first.lstrip())

    @property
    def is_startup_import(self) -> bool:
        """Whether it is left out of the ranking. An import that repeats is not."""
        if self.total("critical_s") is not None and self.hits > 1:
            return False
        return bool(self.texts and _IMPORT.match(self.texts[0]))


def statements_of(function: Function) -> list[Statement]:
    source = function.source.replace("\r\n", "\n").removesuffix("\n")
    texts = source.split("\n") if function.source else []
    last_lines = dict(statements(function.source))
    offset = function.first_line - 1
    by_line: dict[int, Statement] = {}
    first = 1
    while first <= len(texts):
        last = last_lines.get(first, first)
        statement = Statement(function, offset + first, texts[first - 1 : last])
        by_line.update(
            dict.fromkeys(range(offset + first, offset + last + 1), statement)
        )
        first = last + 1
    for row in function.lines:
        statement = by_line.setdefault(row.line, Statement(function, row.line, []))
        statement.rows.append(row)
        if not any(statement.texts):  # the profile has not kept its text
            statement.texts = []
    distinct = sorted(set(by_line.values()), key=lambda statement: statement.line)
    return _without_nested_bodies(distinct)


def _without_nested_bodies(listing: list[Statement]) -> list[Statement]:
    """Leave out the functions and classes that a module defines, which have listings of
    their own.
    """
    kept = []
    definition = None
    for statement in listing:
        text = "".join(statement.texts[:1])
        if definition and not statement.rows:
            if statement.indent > definition.indent or not text.strip():
                continue
        definition = statement if statement.rows and _DEFINITION.match(text) else None
        kept.append(statement)
    return kept
