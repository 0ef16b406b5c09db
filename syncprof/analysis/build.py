"""Turns totals by stack into a profile by line."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from syncprof.analysis import verdict
from syncprof.analysis.source import function_source, statement_at
from syncprof.analysis.totals import SyncKey, Totals
from syncprof.profile import Function, Kernel, Line, Notice, Operator, Outside, Place, Profile, Range, Share, Sync
from syncprof.stacks import Location, Scope
from syncprof.steps import StepSeries

TOP_KERNELS = 8
CORES_FROM_NS = 10_000_000
PHASES = ("data", "forward", "backward", "optimizer")
ALLOW = re.compile(r"#\s*syncprof:\s*allow\b")


@dataclass
class Context:
    """What a profile needs beside the totals."""

    sources: Mapping[str, list[str]] = field(default_factory=dict)
    calls: Mapping[Scope, int] = field(default_factory=dict)
    steps: StepSeries | None = None
    starts_clean: bool = True  # the first step holds no set-up
    hidden: set[Scope] = field(default_factory=set)
    has_operators: bool = False
    lists_outside_syncs: bool = False


class Builder:
    def __init__(self, totals: Totals, context: Context) -> None:
        self.totals, self.tables, self.context = totals, totals.tables, context
        self.has_gpu = bool(totals.mode_spans.keys() - {"off"})
        self.path: Callable[[int], list[Location]] = functools.cache(self._path)

    def _path(self, stack: int) -> list[Location]:
        """Innermost first, and each line once, so that recursion does not count time twice."""
        locations = reversed(self.totals.stacks.path(stack))
        return list(dict.fromkeys(location for location in locations if location.scope not in self.context.hidden))

    def leaf(self, stack: int) -> Location | None:
        leaf = self.totals.stacks.leaves[stack]
        return next(iter(self.path(stack)), None) if leaf and leaf.scope in self.context.hidden else leaf

    def spread(self, values: Iterable[tuple[int, float]]) -> tuple[dict[Any, float], dict[Any, float]]:
        """Seconds by line with its callees, and without them. None is outside profiled code."""
        by_stack: dict[int, float] = defaultdict(float)
        for stack, value in values:
            by_stack[stack] += value / 1e9
        whole: dict[Any, float] = defaultdict(float)
        own: dict[Any, float] = defaultdict(float)
        for stack, value in by_stack.items():
            own[self.leaf(stack)] += value
            for location in self.path(stack):
                whole[location] += value
        return whole, own

    def table(self, name: str) -> tuple[dict[Any, float], dict[Any, float]]:
        return self.spread((key[0], value) for key, value in self.tables[name].items())

    def named(self, name: str) -> dict[Location, Counter[str]]:
        """For a table keyed by (stack, name): each line's sums by name."""
        found: dict[Location, Counter[str]] = defaultdict(Counter)
        for (stack, label), value in self.tables[name].items():
            for location in self.path(stack):
                found[location][label] += value  # type: ignore[assignment]
        return found

    def build(self) -> Profile:
        totals, context = self.totals, self.context
        lines = self._lines()
        mode = totals.mode_spans.most_common(1)[0][0] if self.has_gpu else "off"
        profile = Profile(gpu_mode=mode, wall_s=totals.host.span / 1e9, functions=self._functions(lines))
        profile.ranges, profile.phases = self._ranges("range"), self._ranges("phase")
        profile.phases = sorted((p for p in profile.phases if p.name in PHASES), key=lambda p: PHASES.index(p.name))
        if context.has_operators:
            self._add_operators(lines)
        warm_up = verdict.add_steps(profile, context.steps, totals, context.starts_clean) if context.steps else 0
        if self.has_gpu:
            self._add_gpu(profile, lines)
            self._add_syncs(profile)
        verdict.add_verdict(profile, totals, warm_up)
        return profile

    def _lines(self) -> dict[Location, Line]:
        wall, own_wall = self.spread(self.totals.host.wall.items())
        hits: Counter[Any] = Counter()
        for stack, count in self.totals.host.hits.items():
            hits[self.totals.stacks.leaves[stack]] += round(count)
        cpu, cpu_wall = self.table("cpu")[0], self.table("cpu_wall")[0]
        lines = {}
        for location, seconds in wall.items():
            line = lines[location] = Line(location.line, hits[location], seconds, seconds)
            line.self_wall_s = line.self_adjusted_s = own_wall[location]
            if cpu_wall[location] >= max(seconds / 2, CORES_FROM_NS / 1e9):
                line.cores = round(cpu[location] / cpu_wall[location], 2)
        for (stack,), value in self.tables["collective_wait"].items():
            if (leaf := self.leaf(stack)) and leaf in lines:
                waited = (lines[leaf].collective_wait_s or 0) + value / 1e9
                lines[leaf].collective_wait_s = min(waited, own_wall[leaf])
        return lines

    def _functions(self, lines: dict[Location, Line]) -> list[Function]:
        by_scope: dict[Scope, list[Line]] = defaultdict(list)
        for location, line in lines.items():
            by_scope[location.scope].append(line)
        functions = []
        for scope in sorted(by_scope):
            rows = sorted(by_scope[scope], key=lambda line: line.line)
            text = self.context.sources.get(scope.file, [])
            source = function_source(text, scope.first_line, rows[-1].line)
            calls = max(self.context.calls.get(scope, 0), 1)
            functions.append(Function(scope.file, scope.name, scope.first_line, calls, rows, scope.kind, source))
        return functions

    def _ranges(self, table: str) -> list[Range]:
        ranges = []
        for name, count in self.tables[f"{table}_count"].items():
            ranges.append(Range(name, round(count), self.tables[f"{table}_wall"][name] / 1e9))
            if self.has_gpu:
                ranges[-1].gpu_s = self.tables[f"{table}_gpu"][name] / 1e9
                ranges[-1].blocked_s = min(self.tables[f"{table}_blocked"][name] / 1e9, ranges[-1].wall_s)
        return sorted(ranges, key=lambda item: -max(item.wall_s, item.gpu_s or 0))

    def _add_operators(self, lines: dict[Location, Line]) -> None:
        time, gpu, count = (self.named(f"operator_{figure}") for figure in ("time", "gpu", "count"))
        for location, line in lines.items():
            for name, _ in (time[location] + gpu[location]).most_common(TOP_KERNELS):
                gpu_s = gpu[location][name] / 1e9 if self.has_gpu else None
                line.operators.append(Operator(name, round(count[location][name]), time[location][name] / 1e9, gpu_s))

    def _add_gpu(self, profile: Profile, lines: dict[Location, Line]) -> None:
        totals, tables = self.totals, self.tables
        (gpu, own_gpu), (blocked, own_blocked) = self.table("gpu"), self.table("blocked")
        caused, own_caused = self.spread((key[3], value) for key, value in tables["waited_on"].items())
        _, on_peers = self.spread((key[3], value) for key, value in tables["waited_on"].items() if key[4])
        idle, bound, backward = (self.table(name)[0] for name in ("idle", "gpu_bound", "backward"))
        (communication, own_communication), exposed = self.table("communication"), self.table("exposed")[0]
        starving = self.table("starving_stepped" if profile.step_count >= 3 else "starving")[1]
        kernel_time, kernel_count = self.named("kernel_time"), self.named("kernel_count")
        recorded = {location for stack in totals.recorded_stacks for location in self.path(stack)}
        for location, line in lines.items():
            if location not in recorded:
                continue
            line.gpu_s, line.self_gpu_s, line.caused_s = gpu[location], own_gpu[location], caused[location]
            # Clocks differ by microseconds, and two autograd threads can wait under one line.
            line.blocked_s = min(blocked[location], line.wall_s)
            line.adjusted_s = line.wall_s - line.blocked_s + line.caused_s
            line.self_adjusted_s = max((line.self_wall_s or 0) - own_blocked[location], 0) + own_caused[location]
            line.idle_s = min(idle[location], line.wall_s)
            line.starving_s = min(starving[location], line.idle_s)
            if bound[location]:
                line.gpu_upper_s = gpu[location] + bound[location]
            if self.context.has_operators:
                line.backward_s = backward[location]
            if communication[location]:
                line.communication_s, line.exposed_s = communication[location], exposed[location]
                line.self_communication_s = own_communication[location]
            if on_peers[location]:
                line.collective_wait_s = (line.collective_wait_s or 0) + on_peers[location]
            if location in tables["halved_saving"]:
                line.halved_saving_s = tables["halved_saving"][location] / 1e9
            for name, nanoseconds in kernel_time[location].most_common(TOP_KERNELS):
                line.kernels.append(Kernel(name, round(kernel_count[location][name]), nanoseconds / 1e9))
        profile.outside = Outside(own_blocked[None], own_caused[None], own_gpu[None])
        profile.blocked_s = sum(own_blocked.values())
        profile.gpu_busy_s = min(tables["busy"][None] / 1e9, profile.wall_s)
        profile.gpu_coverage = 1 - totals.unrecorded_span / max(totals.host.span, 1)
        profile.saving_all_s = None if profile.gpu_mode == "sync" else tables["saving_all"][None] / 1e9
        profile.collectives_s = [nanoseconds / 1e9 for nanoseconds in totals.collectives]
        if totals.lost_launches:
            message = (
                f"{totals.lost_launches:,} of {totals.launches:,} launches have no kernel record, "
                "so GPU times are too low and some waits stay where they happened"
            )
            profile.warnings.append(Notice("kernels-lost", message))

    def _statement(self, file: str, line: int) -> str:
        return statement_at(self.context.sources.get(file, []), line)

    def _add_syncs(self, profile: Profile) -> None:
        from syncprof.analysis.sync_kinds import fix_for

        tables = self.tables
        members: dict[SyncKey, list[Any]] = defaultdict(list)
        for key in tables["sync_count"]:
            if key[1] != "profiler":
                members[SyncKey.of(self.leaf(key[0]), key[1], key[2])].append(key)
        waited_on: dict[SyncKey, Counter[Any]] = defaultdict(Counter)
        for (stack, kind, site, cause, _), value in tables["waited_on"].items():
            waited_on[SyncKey.of(self.leaf(stack), kind, site)][self.leaf(cause)] += value  # type: ignore[assignment]
        heirs: dict[SyncKey, Counter[Any]] = defaultdict(Counter)
        for (sync_key, heir), value in tables["moved"].items():
            heirs[sync_key][heir] += value  # type: ignore[assignment]

        for sync_key, keys in members.items():
            site = max(keys, key=tables["blocked"].__getitem__)[2]
            file, line = _where(sync_key)
            count = max(round(sum(tables["sync_count"][key] for key in keys)), 1)
            sync = Sync(file, line, sync_key.kind, count, sum(tables["blocked"][key] for key in keys) / 1e9)
            sync.site, sync.fix = Place(sync_key.file, sync_key.line, site.expression), fix_for(sync.kind, site)
            causes = waited_on[sync_key].most_common(20)
            sync.waited_on = [Share(at.scope.file, at.line, value / 1e9) for at, value in causes if at]
            # A caller's comment excuses the syncs under it.
            sync.allowed = all(
                "allowed" in key[2].hints
                or any(ALLOW.search(self._statement(at.scope.file, at.line)) for at in self.path(key[0]))
                for key in keys
            )
            if profile.step_count > 1:
                unfinished = self.totals.open_step_syncs if self.totals.open_step >= profile.step_count else Counter()
                stepped = sum(tables["stepped_count"][key] - unfinished[key] for key in keys)
                sync.per_step = float(f"{max(stepped, 0) / (profile.step_count - 1):.3g}")
            if sync_key in tables["saving"] and profile.gpu_mode != "sync":
                sync.saving_s = tables["saving"][sync_key] / 1e9
                for heir, value in heirs[sync_key].most_common(1):
                    if value / 1e9 > 0.25 * sync.blocked_s:
                        sync.moves_to = Share(*(_where(heir) if heir else ("", 0)), value / 1e9)
            if sync.kind == "full-queue" and profile.gpu_mode != "kernels" and sync.blocked_s < 0.001 * profile.wall_s:
                continue  # too little to tell from noise
            is_listed = sync_key.location or self.context.lists_outside_syncs
            (profile.syncs if is_listed else profile.outside_syncs).append(sync)
        for syncs in (profile.syncs, profile.outside_syncs):
            syncs.sort(key=lambda sync: -sync.blocked_s)


def _where(key: SyncKey) -> tuple[str, int]:
    return (key.location.scope.file, key.location.line) if key.location else (key.file, key.line)
