"""Merges the profiles of several ranks, one at a time.

They are joined by source line and step, never by clock.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from syncprof.advice import advise_merged
from syncprof.analysis.gates import gated_rate
from syncprof.analysis.runs import merged_run
from syncprof.analysis.verdict import budget_of, verdict_of
from syncprof.errors import SyncprofError
from syncprof.merge.children import added_up
from syncprof.merge.collectives import Collectives, peer_wait_s
from syncprof.merge.functions import MergedFunctions
from syncprof.merge.policies import MergedTable
from syncprof.profile import (
    Child,
    Evidence,
    Loader,
    Loop,
    Notice,
    OutOfMemory,
    Outside,
    Period,
    Profile,
    RankSummary,
    Run,
    Share,
    Sync,
)

MAX_CAUSES = 20
MAX_STRAGGLERS = 20
MAX_NAMED_RANKS = 8
# The profile's lists whose records are joined by their keys.
_TABLES = """
    steps slow_steps ranges phases kernels modules advice compiles graph_breaks
    activities
""".split()
FileNames = dict[str, str]


def _renamed(record: Any, file_names: FileNames) -> Any:
    if not hasattr(record, "file"):
        return record
    return replace(record, file=file_names.get(record.file, record.file))


def _first_free(taken: Collection[int], start: int = 0) -> int:
    return next(number for number in itertools.count(start) if number not in taken)


class _Syncs:
    def __init__(self) -> None:
        self._table: MergedTable[Sync] = MergedTable()
        # By the sync's key and field, and then by the line that was waited for.
        self._causes: dict[tuple[object, str], dict[tuple[str, int], float]] = (
            defaultdict(lambda: defaultdict(float))
        )

    def add(self, syncs: list[Sync], file_names: FileNames) -> None:
        for sync in syncs:
            sync = _renamed(sync, file_names)
            key = sync.file, sync.line, sync.kind, sync.site and sync.site.line
            self._table.add(sync, key)
            for name in ("waited_on", "loop_waited_on"):
                for share in getattr(sync, name):
                    place = file_names.get(share.file, share.file), share.line
                    self._causes[key, name][place] += share.seconds

    def _shares(self, key: object, name: str, rank_count: int) -> list[Share]:
        longest = Counter(self._causes[key, name]).most_common(MAX_CAUSES)
        return [
            Share(file, line, total / rank_count) for (file, line), total in longest
        ]

    def result(self, rank_count: int) -> list[Sync]:
        syncs = [
            replace(
                row.result(rank_count),
                waited_on=self._shares(key, "waited_on", rank_count),
                loop_waited_on=self._shares(key, "loop_waited_on", rank_count),
            )
            for key, row in self._table.rows.items()
        ]
        return sorted(syncs, key=lambda sync: -sync.blocked_s)


class _Notices:
    """Each code's first message, and the ranks that it is about."""

    def __init__(self) -> None:
        self._messages: dict[str, str] = {}
        self._ranks: dict[str, set[int]] = defaultdict(set)

    def add(self, code: str, message: str, *ranks: int) -> None:
        self._messages.setdefault(code, message)
        self._ranks[code].update(ranks)

    def _prefix(self, code: str) -> str:
        ranks = sorted(self._ranks[code])
        if not ranks:
            return ""
        numbers = ", ".join(map(str, ranks[:MAX_NAMED_RANKS]))
        if len(ranks) > MAX_NAMED_RANKS:
            numbers += f" and {len(ranks) - MAX_NAMED_RANKS} more"
        return f"ranks {numbers}: " if len(ranks) > 1 else f"rank {numbers}: "

    def result(self) -> list[Notice]:
        return [
            Notice(code, self._prefix(code) + message)
            for code, message in self._messages.items()
        ]


class Merger:
    def __init__(self) -> None:
        self._summaries: dict[int, RankSummary] = {}
        self._profile: MergedTable[Profile] = MergedTable()
        self._outside: MergedTable[Outside] = MergedTable()
        self._evidence: MergedTable[Evidence] = MergedTable()
        self._loop: MergedTable[Loop] = MergedTable()
        self._periods: MergedTable[Period] = MergedTable()
        self._tables: dict[str, MergedTable[Any]] = {
            name: MergedTable() for name in _TABLES
        }
        self._functions = MergedFunctions()
        self._syncs = _Syncs()
        self._outside_syncs = _Syncs()
        self._collectives = Collectives()
        self._notices = _Notices()
        self._budgets: list[Mapping[str, float]] = []
        self._loop_count = 0
        self._measured_modes: Counter[str] = Counter()
        self._world_size = 0
        self._children: list[Child] = []
        self._runs: list[Run] = []
        self._loaders: list[Loader] = []
        self._out_of_memory: OutOfMemory | None = None

    def add(self, profile: Profile) -> None:
        if profile.ranks:
            raise SyncprofError(
                "one of these profiles is a merge already; give the ranks' own files"
            )
        rank = profile.rank
        if rank is None:
            rank = _first_free(self._summaries, len(self._summaries))
        if rank in self._summaries:
            self._notices.add(
                "ranks-repeated", "given more than once; the first is used", rank
            )
            return
        self._summaries[rank] = RankSummary(
            rank=rank,
            host=profile.host,
            wall_s=profile.wall_s,
            blocked_s=profile.blocked_s,
            gpu_busy_s=profile.gpu_busy_s,
            peer_wait_s=peer_wait_s(profile),
            gated_syncs=gated_rate(profile),
        )
        file_names, differing = self._functions.add(profile, rank)
        for name in differing:
            self._notices.add(
                "ranks-differ", f"different code in {name}, which is listed apart", rank
            )
        self._add_figures(profile, file_names)
        self._add_observations(profile, rank, file_names)

    def _add_figures(self, profile: Profile, file_names: FileNames) -> None:
        self._profile.add(profile)
        self._outside.add(profile.outside)
        self._syncs.add(profile.syncs, file_names)
        self._outside_syncs.add(profile.outside_syncs, file_names)
        self._collectives.add(profile)
        for name, table in self._tables.items():
            for record in getattr(profile, name):
                table.add(_renamed(record, file_names))
        if profile.evidence:
            self._evidence.add(profile.evidence)
            self._budgets.append(profile.budget or budget_of(profile.evidence))
        if profile.loop:
            self._loop_count += 1
            self._loop.add(profile.loop)
            self._periods.add(profile.loop.set_up, key="set-up")
            self._periods.add(profile.loop.tail, key="tail")
        if profile.blocked_s is not None:
            self._measured_modes[profile.gpu_mode] += 1

    def _add_observations(
        self, profile: Profile, rank: int, file_names: FileNames
    ) -> None:
        """Add what holds for the job if any one rank has seen it."""
        self._world_size = max(self._world_size, profile.world_size or 0, rank + 1)
        self._children = added_up([*self._children, *profile.children])
        self._loaders += [
            loader for loader in profile.loaders if loader not in self._loaders
        ]
        if profile.run:
            self._runs.append(profile.run)
        for notice in profile.warnings:
            self._notices.add(notice.code, notice.message, rank)
        failure = profile.out_of_memory
        if failure and not self._out_of_memory:
            holders = [
                (_renamed(place, file_names), size) for place, size in failure.holders
            ]
            self._out_of_memory = replace(
                failure,
                place=_renamed(failure.place, file_names),
                holders=holders,
                rank=rank,
            )

    def _merged_loop(self) -> Loop | None:
        if self._loop_count < len(self._summaries):
            return None
        (loop,) = self._loop.results()
        set_up, tail = self._periods.results()
        return replace(loop, set_up=set_up, tail=tail)

    def _with_bottleneck(self, merged: Profile) -> Profile:
        if not self._budgets:
            return merged
        totals: Counter[str] = Counter()
        for each in self._budgets:
            totals.update(each)
        budget = {key: seconds / len(self._budgets) for key, seconds in totals.items()}
        (evidence,) = self._evidence.results()
        return replace(
            merged, budget=budget, evidence=evidence, verdict=verdict_of(budget)
        )

    def _with_tables(self, merged: Profile) -> Profile:
        rank_count = len(self._summaries)
        measuring = self._measured_modes.total() or rank_count
        tables = {name: table.results() for name, table in self._tables.items()}
        tables["steps"].sort(key=lambda step: step.index)
        # Advice for a few ranks saves the job less.
        advice = self._tables["advice"].results(rank_count)
        tables["advice"] = sorted(advice, key=lambda item: -item.least_s - item.most_s)
        return replace(
            merged,
            syncs=self._syncs.result(measuring),
            outside_syncs=self._outside_syncs.result(measuring),
            **tables,
        )

    def _warnings(self) -> list[Notice]:
        if self._collectives.why_unmatched:
            self._notices.add("collectives-differ", self._collectives.why_unmatched)
        missing = [
            rank for rank in range(self._world_size) if rank not in self._summaries
        ]
        if missing:
            self._notices.add(
                "ranks-missing", "no profile, so the merge goes without", *missing
            )
        return self._notices.result()

    def result(self) -> Profile:
        if not self._summaries:
            raise SyncprofError("there are no profiles to merge")
        # All have the same format and version, so there is one.
        merged = self._with_tables(self._with_bottleneck(self._profile.results()[0]))
        if self._measured_modes:
            merged.gpu_mode, _ = self._measured_modes.most_common(1)[0]
        functions, stragglers = self._functions.result(merged)
        merged = replace(
            merged,
            functions=functions,
            stragglers=stragglers[:MAX_STRAGGLERS],
            outside=self._outside.results()[0],
            loop=self._merged_loop(),
            ranks=[
                self._collectives.split(self._summaries[rank])
                for rank in sorted(self._summaries)
            ],
            rank=None,
            host=None,
            world_size=self._world_size,
            collectives_s=[],
            children=self._children,
            run=merged_run(self._runs),
            loaders=self._loaders,
            out_of_memory=self._out_of_memory,
            warnings=self._warnings(),
        )
        return advise_merged(merged)


def merge(profiles: Iterable[Profile]) -> Profile:
    merger = Merger()
    for profile in profiles:
        merger.add(profile)
    return merger.result()


def merge_with_workers(
    driver: Profile, workers: list[Profile]
) -> tuple[list[Profile], Profile]:
    """Return each of a Ray job's profiles under a rank of its own, and their merge."""
    profiles = [profile for profile in (*workers, driver) if profile.functions] or [
        driver
    ]
    taken: set[int] = set()
    for profile in sorted(profiles, key=lambda profile: profile.rank is None):
        profile.run = driver.run
        if profile.rank is None or profile.rank in taken:  # tasks and actors have none
            profile.rank = _first_free(taken)
        taken.add(profile.rank)
    merged = merge(profiles) if len(profiles) > 1 else profiles[0]
    missing = [notice for notice in driver.warnings if notice.code == "ranks-missing"]
    return profiles, replace(merged, warnings=merged.warnings + missing)
