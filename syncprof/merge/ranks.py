"""Merges the profiles of several ranks, joined by source line and step, never by clock.

Profiles are taken one at a time. Only two numbers a line are kept for each rank.
"""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from syncprof.analysis.gates import gated_rate
from syncprof.analysis.runs import merged_run
from syncprof.analysis.verdict import budget_of, verdict_of
from syncprof.errors import SyncprofError
from syncprof.merge.children import added_up
from syncprof.merge.policies import Mean
from syncprof.merge.stragglers import find_stragglers
from syncprof.model.source import combined_source, is_same_source
from syncprof.profile import (
    Child,
    Function,
    Line,
    Loader,
    Notice,
    OutOfMemory,
    Profile,
    RankSummary,
    Run,
    Share,
    Spread,
    Sync,
)

_WAITS_FOR_PEERS = re.compile(
    r"\.wait\(\)|\b(dist|distributed)\.(barrier|all_|broadcast|reduce|gather|scatter|i?recv)"
)
_CAUSES = "waited_on", "loop_waited_on"
_JOINED_BY = {
    "steps": ["index"],
    "slow_steps": ["index"],
    "ranges": ["name"],
    "phases": ["name"],
    "kernels": ["name"],
    "modules": ["root", "name"],
    "advice": ["code", "file", "line"],
    "compiles": ["file", "line"],
    "graph_breaks": ["file", "line"],
}


@dataclass
class LineAcross:
    mean: Mean
    text: str
    ranks: array[int] = field(
        default_factory=lambda: array("i")
    )  # positions in the order of arrival
    adjusted: array[float] = field(default_factory=lambda: array("f"))
    working: array[float] = field(default_factory=lambda: array("f"))


@dataclass
class Variant:
    """A function, in one version of its source."""

    mean: Mean
    source: str
    ranks: array[int] = field(default_factory=lambda: array("i"))
    lines: dict[int, LineAcross] = field(default_factory=dict)


def _working_s(line: Line, text: str) -> float:
    """What the line costs without callees and without waiting for peers: on the host or the GPU."""
    if _WAITS_FOR_PEERS.search(text) or re.match(r"\s*(import|from)\s", text):
        return 0.0
    return max(
        line.own_s - (line.collective_wait_s or 0),
        (line.self_gpu_s or 0) - (line.self_communication_s or 0),
        0,
    )


def _numbers(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + (
        f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    )


class Merger:
    def __init__(self) -> None:
        self._summaries: list[RankSummary] = []
        self._seen: set[int] = set()
        self._step_counts: list[int] = []
        self._variants: dict[tuple[str, str], list[Variant]] = defaultdict(list)
        self._means: dict[str, dict[Any, Mean]] = defaultdict(dict)
        self._waited_on: dict[Any, Counter[tuple[str, int]]] = defaultdict(Counter)
        self._quickest: Any = None  # of each collective, across ranks
        self._collectives_match = True
        self._notices: dict[str, tuple[str, list[int]]] = {}
        self._world_size = 0
        self._children: list[Child] = []
        self._runs: list[Run] = []
        self._loaders: list[Loader] = []
        self._out_of_memory: OutOfMemory | None = None
        self._has_subgroups = False
        self._budget: Counter[str] = Counter()
        self._measured_modes: Counter[str] = Counter()

    def _mean(self, table: str, key: Any, item: Any) -> None:
        if key not in self._means[table]:
            self._means[table][key] = Mean(item)
        self._means[table][key].add(item)

    def _notice(self, code: str, message: str, rank: int) -> None:
        ranks = self._notices.setdefault(code, (message, []))[1]
        if rank not in ranks[-1:]:
            ranks.append(rank)

    def add(self, profile: Profile) -> None:
        if profile.ranks:
            raise SyncprofError(
                "one of these profiles is a merge already; give the ranks' own files"
            )
        rank = profile.rank
        if rank is None:
            rank = next(
                number
                for number in range(len(self._seen), 2**21)
                if number not in self._seen
            )
        if rank in self._seen:
            self._notice(
                "ranks-repeated", "given more than once; the first is used", rank
            )
            return
        self._seen.add(rank)
        self._world_size = max(self._world_size, profile.world_size or 0)
        self._children = added_up([*self._children, *profile.children])
        files = self._add_functions(profile, rank)
        self._add_observations(profile, rank, files)
        for table in ("syncs", "outside_syncs"):
            for sync in getattr(profile, table):
                sync.file = files.get(sync.file, sync.file)
                key = (
                    table,
                    sync.file,
                    sync.line,
                    sync.kind,
                    sync.site and sync.site.line,
                )
                self._mean(table, key, sync)
                for name in _CAUSES:
                    for share in getattr(sync, name):
                        self._waited_on[key, name][
                            files.get(share.file, share.file), share.line
                        ] += share.seconds
        for table, names in _JOINED_BY.items():
            for item in getattr(profile, table):
                if hasattr(item, "file"):
                    item.file = files.get(item.file, item.file)
                self._mean(table, tuple(getattr(item, name) for name in names), item)
        for table, item in (
            ("profile", profile),
            ("outside", profile.outside),
            ("evidence", profile.evidence),
            ("loop", profile.loop),
            ("set_up", profile.loop and profile.loop.set_up),
            ("tail", profile.loop and profile.loop.tail),
        ):
            if item is not None:
                self._mean(table, None, item)
        if profile.evidence:
            self._budget.update(profile.budget or budget_of(profile.evidence))
        self._measured_modes.update(
            [profile.gpu_mode] * (profile.blocked_s is not None)
        )
        for notice in profile.warnings:
            self._notice(notice.code, notice.message, rank)
        self._add_summary(profile, rank)

    def _add_observations(
        self, profile: Profile, rank: int, files: dict[str, str]
    ) -> None:
        """What holds for the job if any one rank has seen it."""
        if profile.run:
            self._runs.append(profile.run)
        self._loaders += [
            loader for loader in profile.loaders if loader not in self._loaders
        ]
        self._has_subgroups |= profile.has_subgroups
        if profile.out_of_memory and not self._out_of_memory:
            self._out_of_memory = msgspec.structs.replace(
                profile.out_of_memory, rank=rank
            )
            for place in (
                self._out_of_memory.place,
                *(place for place, _ in self._out_of_memory.holders),
            ):
                if place:
                    place.file = files.get(place.file, place.file)

    def _add_functions(self, profile: Profile, rank: int) -> dict[str, str]:
        """Returns what each of its files is called in the merge: machines may keep the code in different folders."""
        position, files = len(self._summaries), {}
        for function in profile.functions:
            variants = self._variants[
                PureWindowsPath(function.file).name, function.name
            ]
            free = [variant for variant in variants if variant.ranks[-1] != position]
            variant = next(
                (variant for variant in free if self._is_same(variant, function)), None
            )
            if variant is None:
                if free and function.source:
                    self._notice(
                        "ranks-differ",
                        f"different code in {function.name}, which is listed apart",
                        rank,
                    )
                variant = Variant(Mean(function), function.source)
                variants.append(variant)
            files[function.file] = variant.mean.first.file
            variant.source = combined_source(variant.source, function.source)
            variant.ranks.append(position)
            variant.mean.add(function)
            texts = function.source.split("\n")
            for line in function.lines:
                offset = line.line - function.first_line
                text = (
                    texts[offset]
                    if 0 <= offset < len(texts) and function.kind == "lines"
                    else ""
                )
                if line.line not in variant.lines:
                    variant.lines[line.line] = LineAcross(Mean(line), text)
                across = variant.lines[line.line]
                across.mean.add(line)
                across.ranks.append(position)
                across.adjusted.append(line.adjusted_s)
                across.working.append(_working_s(line, text))
        return files

    @staticmethod
    def _is_same(variant: Variant, function: Function) -> bool:
        first = variant.mean.first
        if (first.first_line, first.kind) != (function.first_line, function.kind):
            return False
        return is_same_source(variant.source, function.source)

    def _add_summary(self, profile: Profile, rank: int) -> None:
        summary = RankSummary(
            rank, profile.host, profile.wall_s, profile.blocked_s, profile.gpu_busy_s
        )
        summary.gated_syncs = gated_rate(profile)
        lengths = np.array(profile.collectives_s)
        if self._quickest is None:
            self._quickest = lengths
        self._collectives_match &= len(lengths) == len(self._quickest)
        if self._collectives_match:
            self._quickest = np.minimum(self._quickest, lengths)
        waits = [
            line.collective_wait_s
            for _, line in profile.all_lines()
            if line.collective_wait_s is not None
        ]
        summary.peer_wait_s = (
            float(lengths.sum()) if len(lengths) else sum(waits) if waits else None
        )
        self._summaries.append(summary)
        self._step_counts.append(profile.step_count)

    def _split_communication(self) -> None:
        """The last rank to join a collective waits for nobody, so the quickest time is the transfer."""
        if not self._collectives_match:
            self._notices["collectives-differ"] = (
                "the ranks ran different collectives, so their time includes transfer",
                [],
            )
        elif self._has_subgroups and len(self._quickest):
            self._notices["collectives-differ"] = (
                "the ranks are in different process groups, so their collectives' time includes transfer",
                [],
            )
        elif len(self._quickest):
            for summary in self._summaries:
                summary.transfer_s = float(self._quickest.sum())
                summary.peer_wait_s = max(
                    (summary.peer_wait_s or 0) - summary.transfer_s, 0
                )

    def _programs(self) -> Any:
        """A label for each rank. Ranks with no function in common, such as Ray's tasks and actors, are not peers."""
        labels = np.arange(len(self._summaries))
        for variants in self._variants.values():
            joined = np.unique(
                labels[
                    np.concatenate([np.array(variant.ranks) for variant in variants])
                ]
            )
            labels[np.isin(labels, joined)] = joined[0]
        return labels

    def result(self) -> Profile:
        if not self._summaries:
            raise SyncprofError("there are no profiles to merge")
        count, ranks = (
            len(self._summaries),
            np.array([summary.rank for summary in self._summaries]),
        )
        self._split_communication()
        merged: Profile = self._means["profile"][None].result()
        merged.outside = self._means["outside"][None].result()
        if self._means["evidence"]:
            merged.evidence = self._means["evidence"][None].result()
            merged.budget = {
                key: seconds / self._means["evidence"][None].count
                for key, seconds in self._budget.items()
            }
            merged.verdict = verdict_of(merged.budget)
        merged.loop = (
            self._means["loop"][None].result()
            if self._means["loop"] and self._means["loop"][None].count == count
            else None
        )
        if merged.loop:
            merged.loop.set_up, merged.loop.tail = (
                self._means[name][None].result() for name in ("set_up", "tail")
            )
        merged.gpu_mode = next(
            iter(dict(self._measured_modes.most_common())), merged.gpu_mode
        )
        for table in _JOINED_BY:
            setattr(
                merged,
                table,
                [
                    mean.result(count if table == "advice" else None)
                    for mean in self._means[table].values()
                ],
            )
        merged.steps.sort(key=lambda step: step.index)
        merged.advice.sort(key=lambda advice: -advice.least_s - advice.most_s)
        for table in ("syncs", "outside_syncs"):
            syncs = [
                self._sync(key, mean, self._measured_modes.total() or count)
                for key, mean in self._means[table].items()
            ]
            setattr(merged, table, sorted(syncs, key=lambda sync: -sync.blocked_s))

        # A rank that was stopped early is compared step for step.
        steps = np.array(self._step_counts, float)
        scale = np.median(steps) / steps if steps.min() > 1 else np.ones(count)
        merged.functions, candidates, programs = [], [], self._programs()
        for variants in self._variants.values():
            for variant in variants:
                # A rank with another version of the function says nothing about this one.
                members = programs == programs[variant.ranks[0]]
                for other in variants:
                    members[np.array(other.ranks)] = False
                members[np.array(variant.ranks)] = True
                function = variant.mean.result()
                function.source, function.lines = variant.source, []
                for _, across in sorted(variant.lines.items()):
                    adjusted, working = np.zeros((2, count))
                    (
                        adjusted[np.array(across.ranks)],
                        working[np.array(across.ranks)],
                    ) = across.adjusted, across.working
                    adjusted, line = (
                        adjusted[members],
                        across.mean.result(int(members.sum())),
                    )
                    line.ranks = Spread(
                        least_s=float(adjusted.min()),
                        median_s=float(np.median(adjusted)),
                        most_s=float(adjusted.max()),
                        worst_rank=int(ranks[members][adjusted.argmax()]),
                        rank_count=len(across.ranks),
                    )
                    function.lines.append(line)
                    candidates += find_stragglers(
                        function.file,
                        line,
                        (working * scale)[members],
                        ranks[members],
                        merged,
                    )
                merged.functions.append(function)
        merged.stragglers = sorted(
            candidates, key=lambda straggler: -straggler.seconds
        )[:20]
        merged.ranks = sorted(self._summaries, key=lambda summary: summary.rank)
        merged.rank, merged.host, merged.collectives_s = None, None, []
        merged.children = self._children
        merged.run = merged_run(self._runs)
        merged.loaders = self._loaders
        merged.out_of_memory = self._out_of_memory
        merged.world_size = max(self._world_size, int(ranks.max()) + 1)
        if missing := [
            rank for rank in range(merged.world_size) if rank not in self._seen
        ]:
            self._notices["ranks-missing"] = (
                "no profile, so the merge goes without",
                missing,
            )
        merged.warnings = [
            Notice(
                code,
                f"rank{'s' * (len(which) > 1)} {_numbers(sorted(which))}: {message}"
                if which
                else message,
            )
            for code, (message, which) in self._notices.items()
        ]
        return merged

    def _sync(self, key: Any, mean: Mean, count: int) -> Sync:
        sync: Sync = mean.result(count)
        for name in _CAUSES:
            causes = self._waited_on[key, name].most_common(20)
            setattr(
                sync, name, [Share(*place, total / count) for place, total in causes]
            )
        return sync


def merge(profiles: Iterable[Profile]) -> Profile:
    merger = Merger()
    for profile in profiles:
        merger.add(profile)
    return merger.result()


def combine(driver: Profile, workers: list[Profile]) -> tuple[list[Profile], Profile]:
    """Every process's profile under a rank of its own, and their merge."""
    profiles = [profile for profile in (*workers, driver) if profile.functions] or [
        driver
    ]
    for profile in profiles:
        profile.run = driver.run
    taken: set[int] = set()
    for profile in sorted(profiles, key=lambda profile: profile.rank is None):
        if profile.rank is None or profile.rank in taken:  # tasks and actors have none
            profile.rank = next(
                number for number in range(len(profiles) + 1) if number not in taken
            )
        taken.add(profile.rank)
    merged = merge(profiles) if len(profiles) > 1 else profiles[0]
    merged.warnings += [
        notice for notice in driver.warnings if notice.code == "ranks-missing"
    ]
    return profiles, merged
