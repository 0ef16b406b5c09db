"""Merges the ranks' functions and lines.

Only two numbers a line are kept for each rank.
"""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from syncprof.merge.policies import Merged
from syncprof.merge.stragglers import find_stragglers
from syncprof.model.source import combined_source, is_same_source
from syncprof.profile import Function, Line, Profile, Spread, Straggler

_WAITS_FOR_PEERS = re.compile(
    r"\.wait\(\)|\b(dist|distributed)\.(barrier|all_|broadcast|reduce|gather|scatter|i?recv)"
)
_IMPORT = re.compile(r"\s*(import|from)\s")


class _LineAcrossRanks:
    def __init__(self, line: Line) -> None:
        self.merged = Merged(line)
        self.positions = array("i")  # of the ranks, in their order of arrival
        self.adjusted_s = array("f")
        self.working_s = array("f")


class _Variant:
    """A function, in one version of its source."""

    def __init__(self, function: Function) -> None:
        self.merged = Merged(function)
        self.source = function.source
        self.positions = array("i")
        self.lines: dict[int, _LineAcrossRanks] = {}

    def fits(self, function: Function) -> bool:
        first = self.merged.first
        if (first.first_line, first.kind) != (function.first_line, function.kind):
            return False
        return is_same_source(self.source, function.source)

    def add(self, function: Function, position: int) -> None:
        self.source = combined_source(self.source, function.source)
        self.positions.append(position)
        self.merged.add(function)
        texts = {}
        if function.kind == "lines":
            texts = dict(enumerate(function.source.split("\n"), function.first_line))
        for line in function.lines:
            if line.line not in self.lines:
                self.lines[line.line] = _LineAcrossRanks(line)
            across = self.lines[line.line]
            across.merged.add(line)
            across.positions.append(position)
            across.adjusted_s.append(line.adjusted_s)
            across.working_s.append(_working_s(line, texts.get(line.line, "")))


def _working_s(line: Line, text: str) -> float:
    """Return what a line costs on the CPU or the GPU, without callees and without
    waiting for peers.
    """
    if _WAITS_FOR_PEERS.search(text) or _IMPORT.match(text):
        return 0.0
    cpu_s = line.own_s - (line.collective_wait_s or 0)
    gpu_s = (line.self_gpu_s or 0) - (line.self_communication_s or 0)
    return max(cpu_s, gpu_s, 0)


class AddedFunctions(NamedTuple):
    # What each of the rank's files is called in the merge. Machines may keep the code
    # elsewhere.
    file_names: dict[str, str]
    differing: list[str]  # functions whose code is not that of the other ranks


class MergedFunctions:
    def __init__(self) -> None:
        self._variants: dict[tuple[str, str], list[_Variant]] = defaultdict(list)
        self._ranks: list[int] = []
        self._step_counts: list[int] = []

    def add(self, profile: Profile, rank: int) -> AddedFunctions:
        position = len(self._ranks)
        self._ranks.append(rank)
        self._step_counts.append(profile.step_count)
        result = AddedFunctions({}, [])
        for function in profile.functions:
            variants = self._variants[
                PureWindowsPath(function.file).name, function.name
            ]
            of_other_ranks = [
                each for each in variants if each.positions[-1] != position
            ]
            variant = next(
                (each for each in of_other_ranks if each.fits(function)), None
            )
            if variant is None:
                if of_other_ranks and function.source:
                    result.differing.append(function.name)
                variant = _Variant(function)
                variants.append(variant)
            variant.add(function, position)
            result.file_names[function.file] = variant.merged.first.file
        return result

    def _programs(self) -> Any:
        """Label the ranks.

        Those with no function in common, such as Ray's tasks and actors, are not peers.
        """
        labels = np.arange(len(self._ranks))
        for variants in self._variants.values():
            positions = np.concatenate([np.array(each.positions) for each in variants])
            joined = np.unique(labels[positions])
            labels[np.isin(labels, joined)] = joined[0]
        return labels

    def _by_rank(self, across: _LineAcrossRanks, values: array[float]) -> Any:
        by_rank = np.zeros(len(self._ranks))
        by_rank[np.array(across.positions)] = values
        return by_rank

    def _merge_variant(
        self, variant: _Variant, is_peer: Any, scale: Any, merged: Profile
    ) -> tuple[Function, list[Straggler]]:
        function = variant.merged.result()
        ranks = np.array(self._ranks)[is_peer]
        lines = []
        stragglers = []
        for _, across in sorted(variant.lines.items()):
            adjusted_s = self._by_rank(across, across.adjusted_s)[is_peer]
            line = across.merged.result(len(ranks))
            line.ranks = Spread(
                least_s=float(adjusted_s.min()),
                median_s=float(np.median(adjusted_s)),
                most_s=float(adjusted_s.max()),
                worst_rank=int(ranks[adjusted_s.argmax()]),
                rank_count=len(across.positions),
            )
            lines.append(line)
            working_s = (self._by_rank(across, across.working_s) * scale)[is_peer]
            stragglers += find_stragglers(function.file, line, working_s, ranks, merged)
        return replace(function, source=variant.source, lines=lines), stragglers

    def result(self, merged: Profile) -> tuple[list[Function], list[Straggler]]:
        """Return the functions, and the stragglers against `merged`'s steps, the worst
        first.
        """
        # A rank that was stopped early is compared step for step.
        steps = np.array(self._step_counts, float)
        scale = np.median(steps) / steps if steps.min() > 1 else np.ones(len(steps))
        programs = self._programs()
        functions = []
        stragglers = []
        for variants in self._variants.values():
            for variant in variants:
                # A rank with another version of the function says nothing about this
                # one.
                is_peer = programs == programs[variant.positions[0]]
                for other in variants:
                    is_peer[np.array(other.positions)] = False
                is_peer[np.array(variant.positions)] = True
                function, late = self._merge_variant(variant, is_peer, scale, merged)
                functions.append(function)
                stragglers += late
        return functions, sorted(stragglers, key=lambda straggler: -straggler.seconds)
