"""Puts a trace on a timeline, and hands it to the analysis that live runs use."""

from __future__ import annotations

import os
import re
from collections import Counter

import numpy as np

from syncprof.advice import advise
from syncprof.analysis.build.builder import Builder
from syncprof.analysis.build.excerpt import excerpt
from syncprof.analysis.build.kept_source import Keep, trim_source
from syncprof.analysis.rollup import Context
from syncprof.analysis.sums import Counters
from syncprof.analysis.totals.accumulator import Accumulator, Series
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.analysis.waits.activity_names import phase_of, range_name
from syncprof.analysis.waits.join import join
from syncprof.importers.frames import Attributor
from syncprof.importers.raw import RawTrace
from syncprof.importers.repair import repair_work
from syncprof.importers.sources import SourceFinder
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Scope, Stacks, parse_line_label
from syncprof.model.timeline import (
    NONE,
    Ints,
    Phases,
    Ranges,
    Site,
    Steps,
    Timeline,
    sums,
)
from syncprof.profile import Loader, Notice, Profile
from syncprof.reports.chrome import export

_COMPILING = r"\(dynamo_timed\)$|^(entire_frame_compile|_compile\.|backend_compile)|convert_frame\.py\(\d+\): _compile$"


def _matching(trace: RawTrace, ranges: Ranges, pattern: str) -> Ranges:
    names = [
        name
        for name in np.unique(ranges.name).tolist()
        if re.search(pattern, trace.names[name])
    ]
    return Ranges.concatenate([ranges.take(np.isin(ranges.name, names))])


def _as_phase(trace: RawTrace, ranges: Ranges, name: str) -> Ranges:
    ranges = ranges.take(tl.outermost(ranges))
    ranges.name[:] = trace.names.add(name)
    return ranges


def _backward_phases(trace: RawTrace) -> list[Ranges]:
    """Traces show autograd's operators, but seldom the backward() call that waits for them."""
    operators = trace.operators.take(tl.outermost(trace.operators))
    nodes, forward = (
        operators.take(operators.is_backward == 1),
        operators.take(operators.is_backward == 0),
    )
    if not len(nodes):
        return []
    recorded = forward.thread[forward.sequence != NONE]
    candidates = next(
        threads for threads in (recorded, forward.thread, nodes.thread) if len(threads)
    )
    caller = Counter(candidates.tolist()).most_common(1)[0][0]
    nodes = nodes.take(np.argsort(nodes.start))
    # A pass ends where the caller runs an operator of its own again.
    passes = np.searchsorted(
        np.sort(forward.start[forward.thread == caller]), nodes.start
    )
    rows, backward, autograd = (
        [],
        trace.names.add("backward"),
        trace.names.add("autograd"),
    )
    for members in tl.groups(passes).values():
        span = int(nodes.start[members].min()), int(nodes.end[members].max())
        rows.append((*span, caller, backward))
        rows += [
            (*span, thread, autograd)
            for thread in set(nodes.thread[members].tolist()) - {caller}
        ]
    return [Ranges.from_rows(rows)]


def _phases(trace: RawTrace) -> Ranges:
    if trace.is_ours:
        return trace.phases
    phases = _backward_phases(trace)
    backward = Ranges.concatenate(phases)
    for name in ("data", "optimizer"):
        chosen = [
            n
            for n in np.unique(trace.annotations.name).tolist()
            if phase_of(trace.names[n]) == name
        ]
        phases.append(
            _as_phase(
                trace,
                trace.annotations.take(np.isin(trace.annotations.name, chosen)),
                name,
            )
        )
    # A step's closure is no part of it, and ends with its backward pass.
    around = tl.enclosing(phases[-1], backward.thread, backward.start)
    np.maximum.at(
        phases[-1].start,
        around[around != NONE],
        np.minimum(
            backward.end[around != NONE], phases[-1].end[around[around != NONE]]
        ),
    )
    modules = _as_phase(
        trace, _matching(trace, trace.frames, "^nn.Module: "), "forward"
    )
    others = Ranges.concatenate(phases)
    others = others.take(others.name != trace.names.ids["optimizer"])
    return Ranges.concatenate(
        [
            *phases,
            modules.take(tl.enclosing(others, modules.thread, modules.start) == NONE),
        ]
    )


def _overheads(trace: RawTrace) -> Ranges:
    named = {
        "gc": [
            _matching(trace, ranges, r"^Python GC")
            for ranges in (trace.annotations, trace.frames)
        ],
        "compile": [
            _matching(trace, ranges, _COMPILING)
            for ranges in (trace.annotations, trace.frames)
        ],
        "checkpoint": [
            _matching(
                trace, trace.frames, r"torch.serialization\.py\(\d+\): (save|load)$"
            )
        ],
        "loading": [trace.loading],
    }
    return Ranges.concatenate(
        [
            _as_phase(trace, Ranges.concatenate(parts), name)
            for name, parts in named.items()
        ]
    )


def _step_edges(trace: RawTrace, start: int) -> tuple[str, list[int]]:
    marked = _matching(trace, trace.annotations, r"^ProfilerStep#")
    if len(marked):
        # The profiler opens one more step than the program runs.
        lengths = marked.length
        marked = marked.take(
            (marked.start < marked.start.max()) | (lengths * 20 >= np.median(lengths))
        )
        return "explicit", [*np.unique(marked.start).tolist(), int(marked.end.max())]
    optimizers = _matching(trace, trace.annotations, r"^Optimizer\.step#")
    if len(optimizers):
        first = optimizers.name[np.argmin(optimizers.start)]
        return "optimizer", [
            start,
            *np.unique(optimizers.end[optimizers.name == first]).tolist(),
        ]
    return "", []


def _add_sites(
    trace: RawTrace, timeline: Timeline, attributor: Attributor, threads: Ints
) -> None:
    waits = timeline.waits
    rows = np.flatnonzero(waits.kind != tl.ON_QUEUE)
    operators = trace.operators.take(tl.outermost(trace.operators))
    around = np.append(operators.name, NONE)[
        tl.enclosing(operators, threads[rows], waits.called[rows])
    ]
    index: dict[Site, int] = {}
    for row, frame, name in zip(
        rows.tolist(),
        attributor.innermost_frames(threads[rows], waits.called[rows]),
        around.tolist(),
    ):
        operator = trace.names[name]
        file, line, function = frame or ("", 0, "")
        functions = (function,) if "torch/" in file else ()
        waits.site[row] = index.setdefault(
            Site(file, line, operator, functions=functions, operator=operator),
            len(index),
        )
        if re.search(r"torch.(autograd.)?profiler", file):
            waits.kind[row] = tl.ON_PROFILER
    timeline.sites = list(index)
    # torch.profiler ends with a sync of its own.
    if (
        trace.is_torch
        and not trace.is_ours
        and len(waits)
        and waits.kind[-1] == tl.ON_DEVICE
    ):
        if (
            not (trace.operators.start > waits.called[-1]).any()
            and not (timeline.work.launched > waits.called[-1]).any()
        ):
            waits.kind[-1] = tl.ON_PROFILER


class Analysis:
    """Of one rank, which may have left several traces."""

    def __init__(self, library_frames: bool = False) -> None:
        self._library_frames = library_frames
        self._stacks = Stacks()
        self._totals, self._counters = Accumulator(self._stacks), Counters()
        self._calls: Counter[Scope] = Counter()
        self._step_source: str | None = None
        self._loaders: set[int] = set()
        self._modules: dict[int, tuple[str, str, str]] = {}
        self._facts = RawTrace("")
        self._level = ""
        self.timeline: Timeline | None = None

    def add(self, trace: RawTrace) -> None:
        repair_work(trace)
        self._totals.device = trace.device
        tables = [
            t
            for t in (
                trace.calls,
                trace.work,
                trace.operators,
                trace.annotations,
                trace.frames,
            )
            if len(t)
        ]
        start, end = (
            min(int(t.start.min()) for t in tables),
            max(int(t.end.max()) for t in tables),
        )
        # with_stack also records threads that never touch torch, and sleep throughout.
        busy_threads = np.concatenate([trace.calls.thread, trace.operators.thread])
        if len(busy_threads):
            trace.frames = trace.frames.take(np.isin(trace.frames.thread, busy_threads))
        attributor = Attributor(trace, self._stacks, self._library_frames)
        attribution = attributor.attribute()
        timeline = Timeline(
            start,
            end,
            trace.names,
            attribution.lines,
            "imported",
            calls=trace.calls,
            work=trace.work,
        )
        timeline.operators, timeline.ranges, timeline.overheads = (
            trace.operators,
            self._ranges(trace),
            _overheads(trace),
        )
        timeline.phases, timeline.sampled = (
            Phases.of(**vars(_phases(trace))),
            Ranges.of(start=[start], end=end),
        )
        timeline.callbacks, timeline.shapes = trace.callbacks, trace.shapes
        _add_sites(trace, timeline, attributor, join(timeline, self._stacks))
        if len(timeline.work):  # correcting skew can move work a little past either end
            timeline.start = min(start, int(timeline.work.start.min()))
            timeline.end = max(end, int(timeline.work.end.max()))
        elif not np.isin(timeline.calls.kind, (tl.LAUNCH, tl.COPY)).any():
            timeline.mode = tl.UNUSED
        timeline.end += 1  # so that what happens in its last instant is inside it

        for thread in timeline.lines:
            stack_of, lengths = line_times(timeline, thread, ours_in(timeline, thread))
            for stack, total, _ in sums(lengths, stack_of):
                self._counters.wall[stack] += total * bool(stack)
        for stack, count in attribution.hits.items():
            self._counters.hits[stack] += count
        timeline.sampled_hits = [
            (timeline.start, *pair) for pair in attribution.hits.items()
        ]
        if self._totals.whole.span:
            self._totals.resume(timeline.start)
        timeline = self._totals.add(timeline, self._series(trace, timeline))

        self._calls.update(attribution.calls)
        self._level, self.timeline = attribution.level, timeline
        self._facts.rank, self._facts.world_size = trace.rank, trace.world_size
        self._facts.has_subgroups = trace.has_subgroups
        self._facts.warnings |= trace.warnings
        self._facts.environment |= {
            "trace": os.path.basename(trace.path),
            **trace.environment,
        }
        if len(_matching(trace, trace.annotations, "_SingleProcessDataLoaderIter")):
            self._loaders.add(0)

    @staticmethod
    def _ranges(trace: RawTrace) -> Ranges:
        """The user's own, without their running numbers."""
        renamed = np.full(len(trace.names.texts), NONE, np.int64)
        for name in np.unique(trace.annotations.name).tolist():
            text = trace.names[name]
            if not (
                phase_of(text)
                or text.startswith(("ProfilerStep#", "Optimizer.zero_grad#"))
                or parse_line_label(text)
            ):
                renamed[name] = trace.names.add(range_name(text))
        ranges = trace.annotations.take(renamed[trace.annotations.name] != NONE)
        ranges.name = renamed[ranges.name]
        return ranges

    def _series(self, trace: RawTrace, timeline: Timeline) -> Series | None:
        source, edges = _step_edges(trace, timeline.start)
        if not edges:
            return None
        self._step_source = source
        if self._totals.steps:
            self._totals.steps.resume(edges[0])
        return Series(
            source,
            source,
            edges[0],
            True,
            0,
            Steps.of(start=edges[:-1], end=edges[1:], count=1),
        )

    def profile(self, finder: SourceFinder) -> Profile:
        files: dict[str, set[Location]] = {}
        for leaf in filter(None, self._stacks.leaves):
            files.setdefault(leaf.scope.file, set()).add(leaf)
        sources = {
            file: finder.lines(file, locations) for file, locations in files.items()
        }
        context = Context(sources, self._calls, modules=self._modules)
        context.step_source, context.lists_outside_syncs = self._step_source, True
        context.lists_operators = bool(self._totals.whole.sample.operator_count)
        builder = Builder(self._totals, self._counters, context)
        profile = builder.build()
        profile.gpu_mode, profile.attribution = "imported", self._level
        if (
            profile.blocked_s is None
        ):  # a trace without GPU records shows that nothing ran there
            profile.blocked_s = profile.gpu_busy_s = 0.0
        facts = self._facts
        profile.rank, profile.world_size, profile.environment = (
            facts.rank,
            facts.world_size,
            facts.environment,
        )
        profile.has_subgroups = facts.has_subgroups
        profile.warnings += [
            Notice(code, message) for code, message in facts.warnings.items()
        ]
        misfits = sorted(
            file for file in files if file in finder.misfits and not sources[file]
        )
        if finder.folders and misfits:
            message = f"the text found for {', '.join(misfits[:3])} does not fit the trace, so it is not shown"
            profile.warnings.append(Notice("source-missing", message))
        elif (
            finder.folders
            and not any(context.sources.values())
            and any(file[0] != "<" for file in files)
        ):
            profile.warnings.append(
                Notice(
                    "source-missing",
                    "none of the trace's source files is under --source",
                )
            )
        profile.loaders = [Loader(workers) for workers in self._loaders]
        builder.observed.loaders = {
            (workers, True): ("", 0) for workers in self._loaders
        }
        advise(profile, builder.observed)
        profile.excerpt = (
            excerpt([self.timeline], self._stacks, profile, set())
            if self.timeline
            else None
        )
        trim_source(profile, lambda function: Keep.WHAT_MATTERS)
        return profile

    def export(self, profile: Profile) -> bytes:
        return export([self.timeline] if self.timeline else [], self._stacks, profile)
