"""A profile as reports see it: ranked statements, short names for places, and numbers
for people.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NamedTuple

from syncprof.analysis.time_base import main_activity, time_base
from syncprof.model.text import clean, duration, percent
from syncprof.profile import Profile, Sync
from syncprof.reports.statements import Statement, statements_of
from syncprof.reports.upgrade import set_up_statements, upgraded

MIN_SHARE = 0.005  # less is shown as nothing
MIN_WAIT_S = 5e-5  # for one sync; less is no wait
MAX_CAUSES = 20  # that a profile keeps for a sync


class Cause(NamedTuple):
    """A statement that a sync waited for.

    Without a file, it is outside profiled code.
    """

    file: str
    line: int
    share: float


def _has_gpu_figures(profile: Profile) -> bool:
    if profile.blocked_s is None or profile.verdict == "cpu-only":
        return False
    lacks_records = any(notice.code == "gpu-unmeasured" for notice in profile.warnings)
    return bool(profile.gpu_busy_s) or not lacks_records


class View:
    def __init__(self, profile: Profile) -> None:
        profile = upgraded(profile)
        self.profile = profile
        self.has_gpu = _has_gpu_figures(profile)
        self.budget = profile.budget or {}
        self.has_path = bool(profile.loop and profile.loop.overhead_s is not None)
        # Times are divided by this, unless it is 0.
        self.steps, self.step_noun = time_base(profile)
        self.unit = f" per {self.step_noun}" if self.steps else ""
        self.main = main_activity(profile)

        self.listings = [
            (function, statements_of(function)) for function in profile.functions
        ]
        self.timed = [
            statement
            for _, listing in self.listings
            for statement in listing
            if statement.rows
        ]
        self.at = {
            (statement.function.file, row.line): statement
            for statement in self.timed
            for row in statement.rows
        }
        for sync in profile.syncs:
            statement = self.at.get((sync.file, sync.line))
            if statement:
                statement.syncs.append(sync)

        # Under `syncprof run`, `import torch` would otherwise dwarf a short program.
        self.imports_s = sum(
            statement.own_s for statement in self.timed if statement.is_startup_import
        )
        self.left_out_s = 0.0
        self.ranked = self._rank()
        self._is_ranked = set(self.ranked)
        self.span_s = self._span_s()
        self.total_s = self._total_s()
        self._own_files = {
            function.file for function in profile.functions if not function.is_followed
        }

    def _rank(self) -> list[Statement]:
        ranked = [
            statement for statement in self.timed if not statement.is_startup_import
        ]
        ranked.sort(key=lambda statement: -statement.weight_s)
        if self.profile.loop:
            return ranked
        set_up = (
            set_up_statements(self.profile, ranked, self.imports_s)
            if self.has_gpu
            else []
        )
        self.left_out_s = self.imports_s + sum(statement.own_s for statement in set_up)
        return [statement for statement in ranked if statement not in set_up]

    def _span_s(self) -> float:
        profile = self.profile
        if profile.evidence and profile.evidence.span_s:
            return profile.evidence.span_s
        if profile.loop and profile.loop.unprofiled_s > 0:
            return profile.loop.unprofiled_s
        return profile.wall_s or 1e-9

    def _total_s(self) -> float:
        """Return what shares are of.

        Without a GPU or steps, that is the profiled time, as in kernprof.
        """
        if self.profile.loop and (self.budget or self.steps or self.main):
            return self.span_s
        weight_s = sum(statement.weight_s for statement in self.ranked)
        if self.has_path:
            return weight_s or 1e-9
        measured_s = sum(statement.measured_s for statement in self.ranked)
        return max(weight_s, measured_s) or 1e-9

    # Figures

    @property
    def outside_s(self) -> float:
        """The loop's work outside profiled code."""
        loop = self.profile.loop
        return loop.outside_s - loop.idle_s if loop else 0

    def time(self, seconds: float | None) -> str:
        """Format a time in the loop, for one step where there are steps."""
        return duration(seconds and seconds / (self.steps or 1))

    def fraction(self, statement: Statement) -> float:
        if statement not in self._is_ranked:
            return 0
        return min(statement.weight_s / self.total_s, 1)

    def ceiling_s(self, statement: Statement) -> float | None:
        """Return what removing it would save.

        That is known for single lines, so one of its lines must have nearly all its
        cost.
        """
        row = max(statement.rows, key=lambda row: row.critical_s or 0)
        if (row.critical_s or 0) < 0.9 * statement.weight_s:
            return None
        return row.ceiling_s

    def share(self, statement: Statement) -> str:
        return percent(self.fraction(statement))

    # Places

    @cached_property
    def _name_counts(self) -> Counter[str]:
        files = {function.file for function in self.profile.functions}
        return Counter(PureWindowsPath(file).name for file in files)

    def _short_path(self, file: str) -> str:
        # PureWindowsPath understands both kinds of slash.
        _, *in_library = re.split(r"(?:site|dist)-packages[/\\]", file)
        if in_library:
            package, *inside = PureWindowsPath(in_library[-1]).parts or ("",)
            shown = 2 if inside[-1:] == ["__init__.py"] else 1
            return "/".join([package, *inside[-shown:]])
        path = PureWindowsPath(file)
        shown = 2 if self._name_counts[path.name] > 1 else 1
        return "/".join(path.parts[-shown:])

    def file_name(self, file: str) -> str:
        if file.startswith("<") or file in self.profile.cells:
            return clean(self.profile.cells.get(file, file))
        return clean(self._short_path(file))

    def exact_place(self, file: str, line: int) -> str:
        separator = ", line " if file in self.profile.cells else ":"
        return f"{self.file_name(file)}{separator}{line}"

    def place(self, file: str, line: int) -> str:
        """Name the statement that a line belongs to."""
        if not line:
            name = file[1:-1] if file.startswith("<") else file
            return clean(name) or "outside profiled code"
        statement = self.at.get((file, line))
        return self.exact_place(file, statement.line if statement else line)

    def where(self, statement: Statement) -> str:
        return self.place(statement.function.file, statement.line)

    def mention(self, file: str, line: int, seen_from: str | None = None) -> str:
        """Name a place in a sentence: just "line 7" where the file goes without saying."""
        statement = self.at.get((file, line))
        is_only_file = self._own_files == {file} and file not in self.profile.cells
        is_file_known = file == seen_from or is_only_file
        if line and is_file_known and statement and statement.function.kind == "lines":
            return f"line {statement.line}"
        return self.place(file, line)

    def is_same_statement(self, sync: Sync, file: str, line: int) -> bool:
        statement = self.at.get((file, line))
        return statement is not None and statement is self.at.get(
            (sync.file, sync.line)
        )

    # Syncs

    def waited(self, sync: Sync) -> float:
        return sync.blocked_s if sync.loop_blocked_s is None else sync.loop_blocked_s

    def saving(self, sync: Sync) -> float | None:
        return sync.saving_s if sync.loop_count is None else sync.loop_saving_s

    def causes(self, sync: Sync) -> list[Cause]:
        """Return what a sync waited for, the largest share first."""
        shares = sync.loop_waited_on if sync.loop_count else sync.waited_on
        waited_s = self.waited(sync) if sync.loop_count else sync.blocked_s
        if waited_s <= 0:
            return []
        seconds: dict[tuple[str, int], float] = defaultdict(float)
        for share in shares:
            statement = self.at.get((share.file, share.line))
            seconds[share.file, statement.line if statement else share.line] += (
                share.seconds
            )
        outside_s = waited_s - sum(seconds.values())
        if outside_s > 0 and len(shares) < MAX_CAUSES:
            seconds["", 0] = outside_s
        causes = [
            Cause(file, line, time / waited_s) for (file, line), time in seconds.items()
        ]
        causes.sort(key=lambda cause: -cause.share)
        return [cause for cause in causes if cause.share >= MIN_SHARE]

    def waited_for(self, sync: Sync) -> str:
        if sync.loop_count:
            each_s = self.waited(sync) / sync.loop_count
        else:
            each_s = sync.blocked_s / max(sync.count, 1)
        if each_s < MIN_WAIT_S:
            return "had next to nothing to wait for"
        parts = []
        for file, line, share in self.causes(sync)[:2]:
            if self.is_same_statement(sync, file, line):
                name = "its own line"
            elif file:
                name = self.mention(file, line, sync.file)
            else:
                name = "unprofiled work"
            parts.append(f"{name} ({percent(share)})")
        return "waited for " + ", ".join(parts)

    def library_site(self, sync: Sync) -> str | None:
        """Say where the sync really is, unless its statement shows that."""
        site = sync.site
        if (
            site is None
            or not site.file
            or self.is_same_statement(sync, site.file, site.line)
        ):
            return None
        expression = clean(site.expression)
        if (site.file, site.line) == (sync.file, sync.line):
            return expression or None
        return f"in {self.place(site.file, site.line)}  {expression}".rstrip()
