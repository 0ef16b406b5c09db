"""Finds a trace's steps: by its marks, or else by what repeats in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from syncprof.analysis.path.budget import main_stream
from syncprof.importers.phases import matching
from syncprof.importers.raw import RawTrace
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Ranges, Timeline, Work

STUB_STEP_RATIO = 20  # a last step this many times shorter than the median is none
MIN_REPEATS = 3
MOST = 0.8
MAX_SYNCS_IN_A_STEP = 200
MAX_LAYERS = 400


class FoundSteps(NamedTuple):
    source: str
    edges: list[int]
    name: str | None = None


def _end_of_last_step(timeline: Timeline, edges: Ints) -> int:
    """Cut off the profiler's own stop, which the last step's range may run on into."""
    waits = timeline.waits
    closing = waits.called[waits.kind == tl.ON_PROFILER]
    calls = timeline.calls.take(~np.isin(timeline.calls.start, closing))
    busy = Coverage.of(
        timeline.operators,
        calls,
        timeline.ranges,
        timeline.work.take(timeline.work.launched < edges[-1]),
    )
    if not busy.total:
        return int(edges[-1])
    last_busy = np.append(edges[0], busy.ends)[np.searchsorted(busy.starts, edges[1:])]
    quiet = np.clip(edges[1:] - last_busy, 0, np.diff(edges))
    if quiet[-1] == edges[-1] - edges[-2]:
        return int(edges[-1])
    usual = quiet[:-1].max(initial=0)
    return int(edges[-1] - max(quiet[-1] - usual, 0))


def _marked(trace: RawTrace, timeline: Timeline) -> Iterator[FoundSteps]:
    marked = matching(trace, trace.annotations, "^ProfilerStep#")
    if not len(marked):
        return
    # The profiler opens one more step than the program runs.
    is_last = marked.start == marked.start.max()
    is_stub = marked.length * STUB_STEP_RATIO < np.median(marked.length)
    marked = marked.take(~(is_last & is_stub))
    if (
        len(marked) == 1
        and marked.length[0] * STUB_STEP_RATIO < marked.start[0] - timeline.start
    ):
        if not Coverage.of(marked).holds(timeline.work.launched).any():
            return
    edges = np.append(np.unique(marked.start), marked.end.max())
    # With stacks, the end of a single step may be the program's own Python.
    if not trace.is_ours and (len(edges) > 2 or not len(trace.frames)):
        edges[-1] = _end_of_last_step(timeline, edges)
    yield FoundSteps("explicit", edges.tolist())


def _ends_of(ranges: Ranges, start: int) -> list[int]:
    return [start, *np.unique(ranges.end).tolist()]


def _trained(trace: RawTrace, timeline: Timeline) -> Iterator[FoundSteps]:
    steps = matching(trace, trace.annotations, r"^Optimizer\.step#")
    if len(steps):
        first_optimizer = steps.name[np.argmin(steps.start)]
        yield FoundSteps(
            "optimizer",
            _ends_of(steps.take(steps.name == first_optimizer), timeline.start),
        )
    backward = timeline.named(timeline.phases, "backward")
    if len(backward) >= MIN_REPEATS:
        # What comes before the end of the first may be anything.
        yield FoundSteps("backward", np.unique(backward.end).tolist())


def _holds_the_work(timeline: Timeline, ranges: Ranges) -> bool:
    """Tell whether most of the kernels' time, or without any, of all time lies in them."""
    coverage = Coverage.of(ranges)
    work = timeline.work.take(
        timeline.launched_here & (timeline.work.kind == tl.KERNEL)
    )
    if not len(work):
        return coverage.total >= (timeline.end - timeline.start) / 2
    return work.length[coverage.holds(work.launched)].sum() >= MOST * work.length.sum()


def _repeated_range(
    timeline: Timeline, ranges: Ranges, source: str
) -> Iterator[FoundSteps]:
    """Find the name that holds the work in the fewest repeats."""
    groups = sorted(tl.groups(ranges.name).items(), key=lambda item: len(item[1]))
    for name, rows in groups:
        own = ranges.take(rows)
        if len(own) >= MIN_REPEATS and _holds_the_work(timeline, own):
            title = timeline.names[name].removeprefix("nn.Module: ")
            yield FoundSteps(source, _ends_of(own, int(own.start.min())), title)


def _kernels(timeline: Timeline) -> Work:
    """Return those of the main stream, in the order of their launches."""
    work = timeline.work.take(
        timeline.launched_here & (timeline.work.kind == tl.KERNEL)
    )
    return work.take(main_stream(work))


def _between_syncs(timeline: Timeline) -> Iterator[FoundSteps]:
    """Find syncs between which the same numbers of kernels are launched again and
    again.
    """
    waits = timeline.waits
    syncs = np.sort(
        waits.returned[
            np.isin(
                waits.kind, (tl.ON_STREAM, tl.ON_DEVICE, tl.ON_EVENT, tl.ON_DOWNLOAD)
            )
        ]
    )
    launches = np.sort(_kernels(timeline).launched)
    launched_before = np.searchsorted(launches, syncs)
    counts = np.diff(launched_before, prepend=0)
    syncs = syncs[counts > 0]
    counts = counts[counts > 0]
    for period in range(1, min(len(counts) // MIN_REPEATS, MAX_SYNCS_IN_A_STEP) + 1):
        repeats = counts[:-period] == counts[period:]
        # Most launches must repeat, and not just most of the short runs between syncs.
        if counts[period:][repeats].sum() < MOST * counts[period:].sum():
            continue
        first = int(np.argmax(repeats))
        start = syncs[first - 1] if first else max(timeline.start, launches[0] - 1)
        edges = np.append(start, syncs[first + period - 1 :: period])
        steps = Ranges.of(start=edges[:-1], end=edges[1:])
        if len(steps) >= MIN_REPEATS and _holds_the_work(timeline, steps):
            yield FoundSteps("pattern", edges.tolist())


def _repeated_kernels(timeline: Timeline) -> Iterator[FoundSteps]:
    """Find a sequence of kernels that repeats exactly, up to the trace's end.

    The layers of a single pass do not, since other kernels follow the last.
    """
    kernels = _kernels(timeline)
    skipped = int((1 - MOST) * len(kernels))
    names = kernels.name[skipped:]
    distinct, counts = np.unique(names, return_counts=True)
    if len(distinct) < 2:
        return
    rarest = np.flatnonzero(names == distinct[np.argmin(counts)])
    for period in (rarest[1 : MAX_LAYERS + 1] - rarest[0]).tolist():
        if (
            len(kernels) < MIN_REPEATS * period
            or (names[:-period] != names[period:]).any()
        ):
            continue
        differences = np.flatnonzero(kernels.name[:-period] != kernels.name[period:])
        starts = kernels.launched[differences.max(initial=-1) + 1 :: period]
        is_last_whole = (len(kernels) - differences.max(initial=-1) - 1) % period == 0
        edges = np.append(starts, kernels.launched[-1] + 1) if is_last_whole else starts
        yield FoundSteps("pattern", edges.tolist())


def _candidates(trace: RawTrace, timeline: Timeline) -> Iterator[FoundSteps]:
    yield from _marked(trace, timeline)
    yield from _trained(trace, timeline)
    passes = timeline.passes
    modules = Ranges(passes.start, passes.end, passes.thread, passes.module)
    yield from _repeated_range(timeline, modules, "module")
    # What repeats inside one call of a model is its layers.
    if not len(passes) or not _holds_the_work(timeline, modules):
        yield from _repeated_range(timeline, timeline.ranges, "calls")
        yield from _between_syncs(timeline)
        yield from _repeated_kernels(timeline)


def find_steps(trace: RawTrace, timeline: Timeline) -> FoundSteps | None:
    """Return the best steps that there are."""
    return next(_candidates(trace, timeline), None)
