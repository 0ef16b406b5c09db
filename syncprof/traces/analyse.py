"""Puts a trace on a timeline, and hands it to the analysis that live runs use."""

from __future__ import annotations

import os
import re
from collections import Counter

import numpy as np

from syncprof import timeline as tl
from syncprof.analysis.build import Builder, Context
from syncprof.analysis.figures import measure, sums
from syncprof.analysis.join import join
from syncprof.analysis.records import phase_of, range_name
from syncprof.analysis.slices import excerpt
from syncprof.analysis.totals import HostTime, Totals
from syncprof.profile import Loader, Notice, Profile
from syncprof.stacks import Scope, Stacks, parse_line_label
from syncprof.steps import StepSeries
from syncprof.timeline import NONE, Ints, Ranges, Site, Timeline
from syncprof.traces.frames import Attributor
from syncprof.traces.raw import RawTrace
from syncprof.traces.sources import SourceFinder


def _matching(trace: RawTrace, ranges: Ranges, pattern: str) -> Ranges:
    names = [name for name in np.unique(ranges.name).tolist() if re.search(pattern, trace.names[name])]
    return Ranges.concatenate([ranges.take(np.isin(ranges.name, names))])


def _as_phase(trace: RawTrace, ranges: Ranges, name: str) -> Ranges:
    ranges = ranges.take(tl.outermost(ranges))
    ranges.name[:] = trace.names.add(name)
    return ranges


def _backward_phases(trace: RawTrace) -> list[Ranges]:
    """Traces show autograd's operators, but seldom the backward() call that waits for them."""
    operators = trace.operators.take(tl.outermost(trace.operators))
    nodes, forward = operators.take(operators.is_backward == 1), operators.take(operators.is_backward == 0)
    if not len(nodes):
        return []
    recorded = forward.thread[forward.sequence != NONE]
    candidates = next(threads for threads in (recorded, forward.thread, nodes.thread) if len(threads))
    caller = Counter(candidates.tolist()).most_common(1)[0][0]
    nodes = nodes.take(np.argsort(nodes.start))
    # A pass ends where the caller runs an operator of its own again.
    passes = np.searchsorted(np.sort(forward.start[forward.thread == caller]), nodes.start)
    rows, backward, autograd = [], trace.names.add("backward"), trace.names.add("autograd")
    for members in tl.groups(passes).values():
        span = int(nodes.start[members].min()), int(nodes.end[members].max())
        rows.append((*span, caller, backward))
        rows += [(*span, thread, autograd) for thread in set(nodes.thread[members].tolist()) - {caller}]
    return [Ranges.from_rows(rows)]


def _phases(trace: RawTrace) -> Ranges:
    if trace.is_ours:
        return trace.phases
    phases = _backward_phases(trace)
    for name in ("data", "optimizer"):
        chosen = [n for n in np.unique(trace.annotations.name).tolist() if phase_of(trace.names[n]) == name]
        phases.append(_as_phase(trace, trace.annotations.take(np.isin(trace.annotations.name, chosen)), name))
    modules = _as_phase(trace, _matching(trace, trace.frames, "^nn.Module: "), "forward")
    others = Ranges.concatenate(phases)
    others = others.take(others.name != trace.names.ids["optimizer"])
    return Ranges.concatenate([*phases, modules.take(tl.enclosing(others, modules.thread, modules.start) == NONE)])


def _step_edges(trace: RawTrace, start: int) -> tuple[str, list[int]]:
    marked = _matching(trace, trace.annotations, r"^ProfilerStep#")
    if len(marked):
        # The profiler opens one more step than the program runs.
        lengths = marked.end - marked.start
        marked = marked.take((marked.start < marked.start.max()) | (lengths * 20 >= np.median(lengths)))
        return "explicit", [*np.unique(marked.start).tolist(), int(marked.end.max())]
    optimizers = _matching(trace, trace.annotations, r"^Optimizer\.step#")
    if len(optimizers):
        first = optimizers.name[np.argmin(optimizers.start)]
        return "optimizer", [start, *np.unique(optimizers.end[optimizers.name == first]).tolist()]
    return "", []


def _add_sites(trace: RawTrace, timeline: Timeline, attributor: Attributor, threads: Ints) -> None:
    waits = timeline.waits
    rows = np.flatnonzero(waits.kind != tl.ON_QUEUE)
    operators = trace.operators.take(tl.outermost(trace.operators))
    around = np.append(operators.name, NONE)[tl.enclosing(operators, threads[rows], waits.called[rows])]
    index: dict[Site, int] = {}
    for row, frame, name in zip(
        rows.tolist(), attributor.innermost_frames(threads[rows], waits.called[rows]), around.tolist()
    ):
        operator = trace.names[name]
        file, line, function = frame or ("", 0, "")
        hints = f"{function};{operator}" if "torch/" in file else operator
        waits.site[row] = index.setdefault(Site(file, line, operator, hints), len(index))
        if re.search(r"torch.(autograd.)?profiler", file):
            waits.kind[row] = tl.ON_PROFILER
    timeline.sites = list(index)
    # torch.profiler ends with a sync of its own.
    if trace.is_torch and not trace.is_ours and len(waits) and waits.kind[-1] == tl.ON_DEVICE:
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
        self._totals = Totals(self._stacks)
        self._calls: Counter[Scope] = Counter()
        self._series: StepSeries | None = None
        self._loaders: set[int] = set()
        self._facts = RawTrace("")
        self._level = ""
        self.timeline: Timeline | None = None

    def add(self, trace: RawTrace) -> None:
        tables = [t for t in (trace.calls, trace.work, trace.operators, trace.annotations, trace.frames) if len(t)]
        start, end = min(int(t.start.min()) for t in tables), max(int(t.end.max()) for t in tables)
        # with_stack also records threads that never touch torch, and sleep throughout.
        busy_threads = np.concatenate([trace.calls.thread, trace.operators.thread])
        if len(busy_threads):
            trace.frames = trace.frames.take(np.isin(trace.frames.thread, busy_threads))
        attributor = Attributor(trace, self._stacks, self._library_frames)
        attribution = attributor.attribute()
        timeline = Timeline(start, end, trace.names, attribution.lines, calls=trace.calls, work=trace.work)
        timeline.operators, timeline.phases, timeline.ranges = trace.operators, _phases(trace), self._ranges(trace)
        _add_sites(trace, timeline, attributor, join(timeline, self._stacks))
        if len(timeline.work):  # correcting skew can move work a little past either end
            timeline.start = min(start, int(timeline.work.start.min()))
            timeline.end = max(end, int(timeline.work.end.max()))
        self._add_steps(trace, timeline)

        host = HostTime(timeline.end - timeline.start)
        for spans in timeline.lines.values():
            for stack, total, _ in sums(np.diff(spans.times), spans.values[:-1]):
                host.wall[stack] += total
        host.wall.pop(0, None)
        host.hits.update(attribution.hits)
        self._totals.add_host(host, "imported")
        for table, ranges in (("range", timeline.ranges), ("phase", timeline.phases)):
            for name, total, count in sums(ranges.end - ranges.start, ranges.name):
                self._totals.add_range(table, trace.names[name], count, total)
        mode = "imported" if len(timeline.work) or timeline.lost_launches else "off"
        self._totals.add_figures(measure(timeline, self._stacks), mode, self._series.rows if self._series else ())

        self._calls.update(attribution.calls)
        self._level, self.timeline = attribution.level, timeline
        self._facts.rank, self._facts.world_size = trace.rank, trace.world_size
        self._facts.warnings |= trace.warnings
        self._facts.environment |= {"trace": os.path.basename(trace.path), **trace.environment}
        if len(_matching(trace, trace.annotations, "_SingleProcessDataLoaderIter")):
            self._loaders.add(0)

    @staticmethod
    def _ranges(trace: RawTrace) -> Ranges:
        """The user's own, without their running numbers."""
        renamed = np.full(len(trace.names.texts), NONE, np.int64)
        for name in np.unique(trace.annotations.name).tolist():
            text = trace.names[name]
            if not (phase_of(text) or text.startswith("ProfilerStep#") or parse_line_label(text)):
                renamed[name] = trace.names.add(range_name(text))
        ranges = trace.annotations.take(renamed[trace.annotations.name] != NONE)
        ranges.name = renamed[ranges.name]
        return ranges

    def _add_steps(self, trace: RawTrace, timeline: Timeline) -> None:
        source, edges = _step_edges(trace, timeline.start)
        if edges:
            series = self._series = self._series or StepSeries(source, 0, 0)
            series.resume(edges[0], 0)
            timeline.step_edges, timeline.first_step = np.array(edges, np.int64), series.count
            for edge in edges[1:]:
                series.end_step(edge, 0)

    def profile(self, finder: SourceFinder) -> Profile:
        files = {leaf.scope.file for leaf in self._stacks.leaves if leaf}
        context = Context({file: finder.lines(file) for file in files}, self._calls, self._series)
        context.has_operators = bool(self._totals.tables["operator_count"])
        context.lists_outside_syncs = True
        profile = Builder(self._totals, context).build()
        profile.gpu_mode, profile.attribution = "imported", self._level
        if profile.blocked_s is None:  # a trace without GPU records shows that nothing ran there
            profile.blocked_s = profile.gpu_busy_s = 0.0
        facts = self._facts
        profile.rank, profile.world_size, profile.environment = facts.rank, facts.world_size, facts.environment
        profile.warnings += [Notice(code, message) for code, message in facts.warnings.items()]
        if finder.folders and not any(context.sources.values()) and any(file[0] != "<" for file in files):
            profile.warnings.append(Notice("source-missing", "none of the trace's source files is under --source"))
        profile.loaders = [Loader(workers) for workers in self._loaders]
        profile.excerpt = excerpt([self.timeline], self._stacks, profile, set()) if self.timeline else None
        return profile

    def export(self, profile: Profile) -> bytes:
        from syncprof.reports.chrome import export

        return export([self.timeline] if self.timeline else [], self._stacks, profile)
