"""A profile as reports see it: statements, short names for places, and numbers for people."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PureWindowsPath

from syncprof.analysis.verdict import budget_of
from syncprof.model.source import statements
from syncprof.model.text import clean, duration, percent
from syncprof.profile import Function, Line, Profile, Sync

_IMPORT = re.compile(r"\s*(import\s|from\s+[\w.]+\s+import\b)")
_DEFINITION = re.compile(r"\s*(def|async def|class)\s")


@dataclass
class Statement:
    """One or more source lines, shown as one."""

    function: Function
    line: int
    texts: list[str]
    rows: list[Line] = field(default_factory=list)
    syncs: list[Sync] = field(default_factory=list)

    def total(self, figure: str) -> float | None:
        values = [
            value for row in self.rows if (value := getattr(row, figure)) is not None
        ]
        return sum(values) if values else None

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
        """What it is ranked by: its own adjusted time in the loop, unless it ran beside the loop."""
        return (
            self.own_s
            if self.total("loop_s") is None
            else self.amount("loop_s") - self.amount("beside_s")
        )

    @property
    def measured_s(self) -> float:
        """What kernprof would rank it by."""
        return (
            self.own_wall_s
            if self.total("loop_s") is None
            else max(self.amount("loop_wall_s") - self.amount("beside_s"), 0)
        )

    @property
    def hits(self) -> int:
        """The first line of a statement that spans lines is hit twice each time it runs."""
        return min((row.hits for row in self.rows if row.hits), default=0)

    @property
    def main_row(self) -> Line:
        return max(self.rows, key=lambda row: row.adjusted_s)

    @property
    def kernels(self) -> list[tuple[str, int, float]]:
        seconds: dict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for kernel in (kernel for row in self.rows for kernel in row.kernels):
            seconds[kernel.name] += kernel.seconds
            counts[kernel.name] += kernel.count
        return sorted(
            ((name, counts[name], total) for name, total in seconds.items()),
            key=lambda row: -row[2],
        )

    @property
    def text(self) -> str:
        if self.function.kind != "lines" or not self.texts:
            return (
                f"in {clean(self.function.name)}"
                if self.line
                else clean(self.function.name)
            )
        joined = " ".join(text.strip() for text in self.texts)
        return clean(
            re.sub(r",? ([)\]}])", r"\1", re.sub(r"([(\[{]) ", r"\1", joined))
            if self.texts[1:]
            else joined
        )

    @property
    def is_import(self) -> bool:
        return bool(self.texts and _IMPORT.match(self.texts[0]))


def statements_of(function: Function) -> list[Statement]:
    texts = (
        function.source.replace("\r\n", "\n").removesuffix("\n").split("\n")
        if function.source
        else []
    )
    last_of = dict(statements(function.source))
    found, owner, offset = [], {}, 1
    while offset <= len(texts):
        last = last_of.get(offset, offset)
        own_texts = texts[offset - 1 : last]
        found.append(Statement(function, function.first_line + offset - 1, own_texts))
        owner.update(
            {function.first_line + n - 1: found[-1] for n in range(offset, last + 1)}
        )
        offset = last + 1
    for row in function.lines:
        if row.line not in owner:
            owner[row.line] = Statement(function, row.line, [])
            found.append(owner[row.line])
        owner[row.line].rows.append(row)
    for statement in found:
        if statement.rows and not any(
            statement.texts
        ):  # the profile has not kept its text
            statement.texts = []
    return _without_nested_bodies(sorted(found, key=lambda statement: statement.line))


def _without_nested_bodies(listing: list[Statement]) -> list[Statement]:
    """The functions and classes that a module defines have listings of their own."""
    kept, margin = [], None
    for statement in listing:
        text = "".join(statement.texts[:1])
        indent = len(text) - len(text.lstrip())
        if (
            margin is not None
            and not statement.rows
            and (indent > margin or not text.strip())
        ):
            continue
        margin = indent if statement.rows and _DEFINITION.match(text) else None
        kept.append(statement)
    return kept


class View:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.has_gpu = profile.blocked_s is not None and profile.verdict != "cpu-only"
        self.listings = [
            (function, statements_of(function)) for function in profile.functions
        ]
        self.timed = [
            statement
            for _, listing in self.listings
            for statement in listing
            if statement.rows
        ]
        self.at = {(s.function.file, row.line): s for s in self.timed for row in s.rows}
        for sync in profile.syncs:
            if statement := self.at.get((sync.file, sync.line)):
                statement.syncs.append(sync)
        # Under `syncprof run`, `import torch` would otherwise dwarf a short program.
        self.imports_s = sum(
            statement.own_s for statement in self.timed if statement.is_import
        )
        self.ranked = sorted(
            (s for s in self.timed if not s.is_import),
            key=lambda statement: -statement.weight_s,
        )
        self.left_out_s = (
            0.0 if profile.loop else self.imports_s + self._leave_out_set_up()
        )
        self.budget = profile.budget or (
            budget_of(profile.evidence) if profile.evidence else {}
        )
        self.steps = profile.loop.steps if profile.loop else 0
        self.unit = " a step" if self.steps else ""
        spans = (
            getattr(profile.evidence, "span_s", 0.0),
            getattr(profile.loop, "seconds", 0.0),
            profile.wall_s,
        )
        self.span_s: float = next(filter(None, spans), 1e-9)
        # Without a GPU or steps there is no loop to speak of, and shares are of the profiled time, as in kernprof.
        in_lines = (
            max(
                sum(s.weight_s for s in self.ranked),
                sum(s.measured_s for s in self.ranked),
            )
            or 1e-9
        )
        self.total_s = (
            self.span_s if profile.loop and (self.budget or self.steps) else in_lines
        )
        self._is_ranked = set(map(id, self.ranked))
        self._files = {function.file for function in profile.functions}
        self._own_files = {
            function.file for function in profile.functions if not function.is_followed
        }

    def _leave_out_set_up(self) -> float:
        """For a profile that does not tell the loop: lines that ran once, launched little and fit into the warm-up."""
        profile, left_out, ranked = self.profile, 0.0, []
        warm_up_s = (
            sum(step.wall_s for step in profile.steps if step.warm_up) - self.imports_s
        )
        if not self.has_gpu or profile.step_count < 3 or profile.gpu_mode == "imported":
            return 0.0
        for statement in self.ranked:
            is_idle = statement.amount("self_gpu_s") < 0.05 * (profile.gpu_busy_s or 0)
            if (
                statement.hits == 1
                and is_idle
                and left_out + statement.own_s <= warm_up_s
            ):
                left_out += statement.own_s
            else:
                ranked.append(statement)
        self.ranked = ranked
        return left_out

    def time(self, seconds: float | None) -> str:
        """Of the loop, a step at a time where there are steps."""
        return duration(seconds and seconds / (self.steps or 1))

    def fraction(self, statement: Statement) -> float:
        """A line's one share."""
        return (
            min(statement.weight_s / self.total_s, 1)
            if id(statement) in self._is_ranked
            else 0
        )

    def share(self, statement: Statement) -> str:
        return percent(self.fraction(statement))

    def waited(self, sync: Sync) -> float:
        return sync.blocked_s if sync.loop_blocked_s is None else sync.loop_blocked_s

    def saving(self, sync: Sync) -> float | None:
        return sync.saving_s if sync.loop_count is None else sync.loop_saving_s

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(PureWindowsPath(file).name for file in self._files)

    def file_name(self, file: str) -> str:
        if file.startswith("<") or file in self.profile.cells:
            return clean(self.profile.cells.get(file, file))
        parts = PureWindowsPath(file).parts  # understands both kinds of slash
        if library := re.split(r"(?:site|dist)-packages[/\\]", file)[1:]:
            package, *inside = PureWindowsPath(library[-1]).parts or ("",)
            return clean(
                "/".join(
                    [package, *inside[-2 if inside[-1:] == ["__init__.py"] else -1 :]]
                )
            )
        return clean(
            "/".join(
                parts[-2:] if parts and self._name_counts[parts[-1]] > 1 else parts[-1:]
            )
        )

    def place(self, file: str, line: int) -> str:
        if not line:
            return (
                clean(file[1:-1] if file.startswith("<") else file)
                or "outside profiled code"
            )
        statement = self.at.get((file, line))
        return self.exact_place(file, statement.line if statement else line)

    def exact_place(self, file: str, line: int) -> str:
        return f"{self.file_name(file)}{', line ' if file in self.profile.cells else ':'}{line}"

    def where(self, statement: Statement) -> str:
        return self.place(statement.function.file, statement.line)

    def mention(self, file: str, line: int, seen_from: str | None = None) -> str:
        """In a sentence: just "line 7" where the file goes without saying."""
        statement = self.at.get((file, line))
        if (
            line
            and (
                file == seen_from
                or (self._own_files == {file} and file not in self.profile.cells)
            )
            and statement
            and statement.function.kind == "lines"
        ):
            return f"line {statement.line}"
        return self.place(file, line)

    def causes(self, sync: Sync) -> list[tuple[str, int, float]]:
        """The statements that a sync waited for, with their shares of its wait."""
        seconds: dict[tuple[str, int], float] = defaultdict(float)
        causes, whole = (
            (sync.loop_waited_on, self.waited(sync))
            if sync.loop_count
            else (sync.waited_on, sync.blocked_s)
        )
        for share in causes:
            statement = self.at.get((share.file, share.line))
            seconds[share.file, statement.line if statement else share.line] += (
                share.seconds
            )
        outside = whole - sum(seconds.values())
        if outside > 0 and len(causes) < 20:
            seconds["", 0] = outside
        shares = [
            (*place, value / whole) for place, value in seconds.items() if whole > 0
        ]
        return sorted(
            (share for share in shares if share[2] >= 0.005),
            key=lambda share: -share[2],
        )

    def waited_for(self, sync: Sync, most: int = 2) -> str:
        if (
            self.waited(sync) / sync.loop_count
            if sync.loop_count
            else sync.blocked_s / max(sync.count, 1)
        ) < 5e-5:
            return "had next to nothing to wait for"
        parts = []
        for file, line, share in self.causes(sync)[:most]:
            is_own = self.at.get((file, line)) is self.at.get(
                (sync.file, sync.line), False
            )
            name = (
                "its own line"
                if is_own
                else self.mention(file, line, sync.file)
                if file
                else "unprofiled work"
            )
            parts.append(f"{name} ({percent(share)})")
        return "waited for " + ", ".join(parts)

    def library_site(self, sync: Sync) -> str | None:
        site, own = sync.site, self.at.get((sync.file, sync.line))
        if (
            site is None
            or not site.file
            or (own and self.at.get((site.file, site.line)) is own)
        ):
            return None
        if (site.file, site.line) == (sync.file, sync.line):
            return clean(site.expression) or None
        return (
            f"in {self.place(site.file, site.line)}  {clean(site.expression)}".rstrip()
        )
