"""Turns a recording's totals into a profile."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from syncprof.analysis.observations import Observations
from syncprof.analysis.totals.accumulator import Accumulator
from syncprof.analysis.roofline.rates import add_limits
from syncprof.analysis.build.loop import add_loop, add_steps, loop_account
from syncprof.analysis.roofline.operators import with_compiled_backward
from syncprof.analysis.rollup import Context, Rollup
from syncprof.analysis.sums import Counters
from syncprof.analysis.build.syncs import add_syncs
from syncprof.model.source import function_source
from syncprof.model.stacks import Location, Scope
from syncprof.profile import (
    Function,
    Kernel,
    Line,
    Module,
    Notice,
    Operator,
    Outside,
    Place,
    Profile,
    Range,
)

TOP_KERNELS = 8
CORES_FROM_NS = 10_000_000
PHASES = ("data", "forward", "backward", "optimizer")


class Builder:
    def __init__(self, totals: Accumulator, counters: Counters, context: Context) -> None:
        self.totals, self._counters, self.context = totals, counters, context
        self.rollup = Rollup(totals.stacks, context.hidden)
        self.figures = totals.whole.scaled(totals.stacks)
        self._as_sampled = self.figures.sample
        self.figures = replace(
            self.figures,
            sample=with_compiled_backward(
                self.figures.sample, self.figures.gpu, totals.stacks
            ),
        )
        self.loop_figures = totals.loop.figures.scaled(totals.stacks)
        self._has_gpu = bool(self.figures.modes)
        self.lines: dict[Location, Line] = {}
        self.modules: dict[int, Module] = {}
        self.observed = Observations(
            capability=totals.device.capability,
            uses_graphs=bool(self.loop_figures.graph_launches),
        )

    def build(self) -> Profile:
        figures, context = self.figures, self.context
        self._add_host_time()
        mode = (
            max(figures.modes, key=figures.modes.__getitem__)
            if self._has_gpu
            else "off"
        )
        profile = Profile(gpu_mode=mode, wall_s=figures.span / 1e9, functions=[])
        phases = (phase for phase in self._ranges("phase") if phase.name in PHASES)
        profile.ranges, profile.phases = (
            self._ranges("range"),
            sorted(phases, key=lambda p: PHASES.index(p.name)),
        )
        if context.lists_operators:
            self._add_operators()
        add_steps(profile, self.totals, context, self.rollup)
        if self._has_gpu:
            self._add_gpu(profile)
            self.observed.sites = add_syncs(
                profile,
                figures,
                self.loop_figures,
                self.totals.loop.typical_steps,
                context,
                self.rollup,
            )
        add_loop(
            profile,
            self.totals,
            replace(self.loop_figures, sample=figures.sample),
            self._counters,
            self.rollup,
            self.lines,
            self.modules,
        )
        add_limits(
            profile,
            self._as_sampled,
            self.totals.device,
            self.rollup,
            {**self.lines, **self.modules},
        )
        self._add_findings(profile)
        profile.functions = self._functions()
        profile.modules = self._module_tree()
        return profile

    def _add_host_time(self) -> None:
        counters, spread, stacks = (
            self._counters,
            self.rollup.spread,
            self.totals.stacks,
        )
        own_wall = spread(counters.wall, self.figures.held_up).own
        wall = spread(counters.wall, self.figures.held_up, counters.detached).whole
        hits: Counter[Any] = Counter()
        for stack, count in counters.hits.items():
            hits[stacks.modules[stack] or stacks.leaves[stack]] += round(count)
        # A module inside compiled code is never called, and runs whenever its region does.
        regions = {
            (level, stacks.region_of(sharer))
            for stack in (
                counters.wall
                if any(f and f.scope.kind == "compiled" for f in stacks.leaves)
                else ()
            )
            for sharer in stacks.sharers(stack)
            for level in stacks.levels(sharer)
            if isinstance(level, int) and level > 0 and not hits[level]
        }
        for number, region in regions:
            hits[number] += round(counters.hits.get(region, 0))
        cpu, cpu_wall, gc = (
            spread(table).whole
            for table in (counters.cpu, counters.cpu_wall, self.figures.gc)
        )
        # A line in a compiled function or a graph has GPU work and no host time.
        for level in [
            *wall,
            *spread(self.figures.gpu).whole,
            *spread(counters.hits).whole,
            *spread((maker, 1) for _, maker in self.figures.sample.backward_gpu).whole,
        ]:
            if isinstance(level, int):
                root, name, kind = self.context.modules.get(level, ("", "?", "?"))
                self.modules[level] = Module(
                    name, kind, hits[level], wall[level], root=root
                )
            elif level not in self.lines:
                line = self.lines[level] = Line(
                    level.line, hits[level], wall[level], wall[level]
                )
                line.self_wall_s = line.self_adjusted_s = own_wall[level]
                line.gc_s = min(gc[level], line.wall_s)
                if cpu_wall[level] >= max(line.wall_s / 2, CORES_FROM_NS / 1e9):
                    line.cores = round(cpu[level] / cpu_wall[level], 2)
        for lines in (
            lines
            for kernel in stacks.fused.values()
            for lines in kernel
            if lines and lines[-1] in self.lines
        ):
            self.lines[lines[-1]].is_fused = True  # type: ignore[index]
        for leaf, seconds in spread(self.figures.peer_wait).own.items():
            if leaf in self.lines:
                self.lines[leaf].collective_wait_s = min(seconds, own_wall[leaf])

    def _add_findings(self, profile: Profile) -> None:
        observed, savings, sample = (
            self.observed,
            self.loop_figures.savings,
            self.figures.sample,
        )
        makers = {
            stack: maker
            for (stack, maker), _ in sorted(
                sample.backward_gpu.items(), key=lambda item: item[1]
            )
        }
        for into, table in (
            (observed.idle_at, loop_account(self.totals).idle_at),
            (observed.touched, savings.touched),
        ):
            for (stack, key), nanoseconds in table.items():
                # A change to backward's kernels is made on a forward line.
                is_moved = (
                    stack in makers
                    and into is observed.touched
                    and (key, True) in savings.of_change
                )
                leaf = None if is_moved else self.rollup.leaf(stack)
                if nanoseconds:
                    into[key][(leaf.scope.file, leaf.line) if leaf else ("", 0)] += (
                        nanoseconds / 1e9
                    )  # type: ignore[assignment]
        for code in {code for code, _ in savings.of_change}:
            usual, best = (
                min(
                    savings.of_change[code, is_best] / 1e9,
                    observed.touched[code].total(),
                )
                for is_best in (False, True)
            )
            observed.savings[code] = usual, best
        observed.all_syncs_s = (
            min(savings.of_all / 1e9, profile.budget["sync"] + profile.budget["input"])
            if profile.budget
            else 0
        )
        observed.data_s = self.loop_figures.range_wall.get(("phase", "data"), 0) / 1e9

    def _functions(self) -> list[Function]:
        by_scope: dict[Scope, list[Line]] = defaultdict(list)
        for location, line in self.lines.items():
            by_scope[location.scope].append(line)
        functions, context = [], self.context
        for scope in sorted(by_scope):
            rows = sorted(by_scope[scope], key=lambda line: line.line)
            source = function_source(
                context.sources.get(scope.file, []), scope.first_line, rows[-1].line
            )
            calls = max(context.calls.get(scope, 0), 1)
            function = Function(
                scope.file,
                scope.name,
                scope.first_line,
                calls,
                rows,
                scope.kind,
                source,
                scope.is_followed,
            )
            function.is_chosen = scope in context.chosen and not scope.is_followed
            if (place := context.reached_from.get(scope)) and place[0]:
                function.reached_from = Place(*place)
            functions.append(function)
        return functions

    def _module_tree(self) -> list[Module]:
        """In the order of named_modules(). A container such as a ModuleList is never called, and has no row."""
        return [self.modules[number] for number in sorted(self.modules)]

    def _ranges(self, sort: str) -> list[Range]:
        figures, ranges = self.figures, []
        for key, wall in figures.range_wall.items():
            if key[0] == sort:
                ranges.append(
                    Range(key[1], round(figures.range_count[key]), wall / 1e9)
                )
                if self._has_gpu:
                    ranges[-1].gpu_s = figures.range_gpu[key] / 1e9
                    ranges[-1].blocked_s = min(figures.range_blocked[key], wall) / 1e9
        return sorted(ranges, key=lambda item: -max(item.wall_s, item.gpu_s or 0))

    def _add_operators(self) -> None:
        sample, logged, origins = (
            self.figures.sample,
            self._counters,
            self.totals.stacks.origins,
        )

        def to_whole_run(
            table: dict[tuple[int, str], float],
        ) -> dict[Location, Counter[str]]:
            hosts = ((key, origins.get(key[0], key[0])) for key in table)
            return self.rollup.named(
                {
                    key: table[key]
                    * max(logged.hits.get(at, 0) / (sample.hits.get(at) or math.inf), 1)
                    for key, at in hosts
                }
            )

        time, gpu, count = map(
            to_whole_run,
            (sample.operator_time, sample.operator_gpu, sample.operator_count),
        )
        for location, line in self.lines.items():
            for name, _ in (time[location] + gpu[location]).most_common(TOP_KERNELS):
                gpu_s = gpu[location][name] / 1e9 if self._has_gpu else None
                line.operators.append(
                    Operator(
                        name,
                        round(count[location][name]),
                        time[location][name] / 1e9,
                        gpu_s,
                    )
                )

    def _add_gpu(self, profile: Profile) -> None:
        figures, spread, sample = self.figures, self.rollup.spread, self.figures.sample
        gpu, blocked = (
            spread(figures.gpu),
            spread((key.stack, value) for key, value in figures.blocked.items()),
        )
        caused = spread((key.cause, value) for key, value in figures.waited_on.items())
        on_peers = spread(
            (key.cause, value)
            for key, value in figures.waited_on.items()
            if key.is_collective
        ).own
        idle, bound, exposed = (
            spread(table).whole
            for table in (figures.idle, figures.gpu_bound, figures.exposed)
        )
        communication, starving = (
            spread(figures.communication),
            spread(self.loop_figures.starving).own,
        )
        launches = spread(figures.launches, unit=1).whole
        backward = spread(
            (maker, value * figures.gpu[stack] / sample.gpu[stack])
            for (stack, maker), value in sample.backward_gpu.items()
            if sample.gpu[stack]
        ).whole
        knows_backward = (
            bool(sample.backward_wall or sample.backward_gpu)
            or self.context.lists_operators
        )
        kernel_time, kernel_count = (
            self.rollup.named(figures.kernel_time),
            self.rollup.named(figures.kernel_count),
        )
        # A line that ran only while nothing recorded the GPU has no figures.
        unknown = (
            spread(figures.unrecorded.wall).whole.keys()
            - spread(figures.recorded.wall, figures.before_cuda.wall).whole.keys()
        )
        for number, module in self.modules.items():
            if number not in unknown:
                module.adjusted_s += caused.whole[number] - min(
                    blocked.whole[number], module.adjusted_s
                )
                module.gpu_s, module.backward_s = (
                    gpu.whole[number],
                    backward[number] if knows_backward else None,
                )
        for location, line in self.lines.items():
            if location in unknown:
                continue
            line.gpu_s, line.self_gpu_s, line.caused_s = (
                gpu.whole[location],
                gpu.own[location],
                caused.whole[location],
            )
            # Clocks differ by microseconds, and two autograd threads can wait under one line.
            line.blocked_s = min(blocked.whole[location], line.wall_s)
            line.adjusted_s = line.wall_s - line.blocked_s + line.caused_s
            line.self_adjusted_s = (
                max((line.self_wall_s or 0) - blocked.own[location], 0)
                + caused.own[location]
            )
            line.idle_s = min(idle[location], line.wall_s)
            line.starving_s = min(starving[location], line.idle_s)
            if profile.gpu_mode not in ("events", "sync"):
                line.launches = round(launches[location])
            if bound[location]:
                line.gpu_upper_s = line.gpu_s + bound[location]
            if knows_backward:
                line.backward_s = backward[location]
            if communication.whole[location]:
                line.communication_s, line.exposed_s = (
                    communication.whole[location],
                    exposed[location],
                )
                line.self_communication_s = communication.own[location]
            if on_peers[location]:
                line.collective_wait_s = (line.collective_wait_s or 0) + on_peers[
                    location
                ]
            if location in figures.savings.halved:
                line.halved_saving_s = max(figures.savings.halved[location], 0) / 1e9
            for name, nanoseconds in kernel_time[location].most_common(TOP_KERNELS):
                line.kernels.append(
                    Kernel(name, round(kernel_count[location][name]), nanoseconds / 1e9)
                )
        profile.outside = Outside(blocked.own[None], caused.own[None], gpu.own[None])
        profile.blocked_s = sum(blocked.own.values())
        profile.gpu_busy_s = min(figures.busy / 1e9, profile.wall_s)
        profile.gpu_coverage = 1 - figures.unrecorded.span / max(figures.span, 1)
        profile.saving_all_s = (
            None if profile.gpu_mode == "sync" else max(figures.savings.of_all, 0) / 1e9
        )
        profile.collectives_s = [
            nanoseconds / 1e9 for nanoseconds in self.totals.collectives
        ]
        if lost := round(figures.lost_launches):
            message = (
                f"{lost:,} of {round(sum(self.totals.whole.launches.values())) + lost:,} "
                "launches have no kernel record, "
                "so GPU times are too low and some waits stay where they happened"
            )
            profile.warnings.append(Notice("kernels-lost", message))
