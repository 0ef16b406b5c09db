"""Picks a typical step and the slowest out of the timelines, and turns them into slices
for drawing.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from syncprof.analysis.kernel_names import readable
from syncprof.analysis.line_slices import line_slices
from syncprof.analysis.path.pace import pending_at
from syncprof.analysis.path.retime import as_recorded
from syncprof.analysis.path.walk import gpu_path
from syncprof.analysis.rollup import Context
from syncprof.analysis.totals.accumulator import SlowestStep
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Scope, Stacks
from syncprof.model.timeline import NONE, Timeline
from syncprof.profile import Excerpt, Place, Profile

MAX_SLICES = 1500  # of each sort
MAX_DEPTH = 6
_Lane = tuple[str, str]  # "path", "host", "wait" or "gpu", and a name


class _Window(NamedTuple):
    timeline: Timeline
    start: int
    end: int
    title: str


class _Slice(NamedTuple):
    lane: _Lane
    start: int
    end: int
    label: str
    location: Location | None


def _median_step(
    timelines: Sequence[Timeline], warm_up: int, skipped: int
) -> _Window | None:
    steps = []
    for timeline in timelines:
        edges = itertools.pairwise(timeline.step_edges.tolist())
        for number, (start, end) in enumerate(edges, timeline.first_step):
            if number >= warm_up and timeline.start <= start and end <= timeline.end:
                steps.append(
                    _Window(
                        timeline, start, end, f"Step {number + skipped}, a typical one"
                    )
                )
    steps.sort(key=lambda step: step.end - step.start)
    return steps[len(steps) // 2] if steps else None


def _busiest_part(timelines: Sequence[Timeline]) -> _Window:
    timeline = max(timelines, key=lambda timeline: len(timeline.work))
    launches = np.sort(np.maximum(timeline.work.launched, timeline.start)).tolist()
    if len(launches) <= MAX_SLICES:
        start = launches[0] if launches else timeline.start
        return _Window(timeline, start, timeline.end, "The recording")
    first = (len(launches) - MAX_SLICES) // 2
    return _Window(
        timeline,
        launches[first],
        launches[first + MAX_SLICES],
        "The middle of the recording",
    )


def _label_of(location: Location) -> str:
    if not location.line:
        return location.scope.name
    return f"{os.path.basename(location.scope.file)}:{location.line}"


def _line_slices(
    window: _Window, stacks: Stacks, hidden: set[Scope]
) -> Iterator[_Slice]:
    rows = []  # each slice's thread and level, and the slice
    for thread, spans in enumerate(window.timeline.lines.values()):
        slices = line_slices(spans, stacks, window.start, window.end)
        shown = [each for each in slices if each.location.scope not in hidden]
        depths = sorted({each.depth for each in shown})[:MAX_DEPTH]
        rows += [
            ((thread, depths.index(each.depth)), each)
            for each in shown
            if each.depth in depths
        ]
    longest = sorted(rows, key=lambda row: row[1].start - row[1].end)[:MAX_SLICES]
    for (thread, level), each in sorted(longest, key=lambda row: row[0]):
        lane = "host", f"{thread}.{level}"
        yield _Slice(
            lane, each.start, each.end, _label_of(each.location), each.location
        )


def _wait_slices(window: _Window, stacks: Stacks) -> Iterator[_Slice]:
    waits = window.timeline.waits
    waits = waits.take(
        (waits.end > np.maximum(waits.start, window.start)) & (waits.start < window.end)
    )
    for row in np.argsort(-waits.length)[:MAX_SLICES].tolist():
        label = (
            "full queue" if waits.kind[row] == tl.ON_QUEUE else "waiting for the GPU"
        )
        location = stacks.leaves[waits.stack[row]]
        yield _Slice(
            ("wait", "Waits"),
            int(waits.start[row]),
            int(waits.end[row]),
            label,
            location,
        )


def _work_slices(window: _Window, stacks: Stacks) -> Iterator[_Slice]:
    """Return the GPU's work as slices to draw.

    Too many kernels are joined with their neighbours, so that no false gap appears.
    """
    work = window.timeline.work
    work = work.take((work.end > window.start) & (work.start < window.end))
    per_slice = max(math.ceil(len(work) / MAX_SLICES), 1)
    visible_gap = (window.end - window.start) // MAX_SLICES
    begins_slice = np.arange(len(work)) % per_slice == 0
    begins_slice[1:] |= np.diff(work.stream_keys) != 0
    begins_slice[1:] |= work.start[1:] - work.end[:-1] > visible_gap
    firsts = np.flatnonzero(begins_slice)[: 3 * MAX_SLICES].tolist()
    lengths = work.length
    for first, stop in itertools.pairwise([*firsts, len(work)]):
        longest = first + int(np.argmax(lengths[first:stop]))
        label = readable(window.timeline.names[work.name[longest]] or "GPU work")
        if stop - first > 1:
            label += f" and {stop - first - 1} more"
        lane = "gpu", f"GPU {work.device[first]} stream {work.stream[first]}"
        location = stacks.leaves[work.stack[longest]]
        yield _Slice(
            lane, int(work.start[first]), int(work.end[stop - 1]), label, location
        )


def _path_slices(window: _Window, stacks: Stacks) -> Iterator[_Slice]:
    """Return the critical path as it was recorded, with neighbouring stretches of a
    line joined.
    """
    recorded = as_recorded(window.timeline, stacks)
    timeline = recorded.timeline
    pending = pending_at(timeline, timeline.end)
    on_gpu = gpu_path(
        timeline.work, recorded.waits, window.start, timeline.end, pending
    )
    on_gpu = on_gpu.take(np.argsort(on_gpu.start))
    lines = timeline.lines[tl.PATH]
    times = np.concatenate([[window.start], lines.times, on_gpu.start, on_gpu.end])
    times = np.unique(times[(times >= window.start) & (times < window.end)])
    is_gpu = tl.Coverage.of(on_gpu).holds(times)
    stack_at = np.where(
        is_gpu, tl.Spans(on_gpu.start, on_gpu.name).at(times), lines.at(times)
    )

    firsts = np.flatnonzero(np.diff(2 * stack_at + is_gpu, prepend=NONE))
    ends = np.append(times[firsts[1:]], window.end)
    for row in np.sort(np.argsort(times[firsts] - ends)[:MAX_SLICES]).tolist():
        first = firsts[row]
        location = stacks.leaves[stack_at[first]]
        label = _label_of(location) if location else "outside profiled code"
        label += " on the GPU" if is_gpu[first] else " on the CPU"
        yield _Slice(
            ("path", "Critical path"),
            int(times[first]),
            int(ends[row]),
            label,
            location,
        )


def _packed(window: _Window, slices: list[_Slice]) -> Excerpt:
    lanes: dict[_Lane, int] = {}
    labels = tl.Names()
    places: dict[tuple[str, int], int] = {}
    rows = []
    for lane, start, end, label, location in slices:
        start = max(start, window.start)
        end = min(end, window.end)
        place = NONE
        if location:
            place = places.setdefault((location.scope.file, location.line), len(places))
        start_us = round((start - window.start) / 1e3, 1)
        length_us = round((end - start) / 1e3, 1)
        rows.append(
            (
                lanes.setdefault(lane, len(lanes)),
                start_us,
                length_us,
                labels.add(label),
                place,
            )
        )
    return Excerpt(
        title=window.title,
        length_us=(window.end - window.start) / 1e3,
        lanes=list(lanes),
        labels=labels.texts,
        places=[Place(*place) for place in places],
        slices=rows,
    )


def _drawn(window: _Window, stacks: Stacks, context: Context) -> Excerpt | None:
    if window.end <= window.start:
        return None
    slices = [
        *_line_slices(window, stacks, context.hidden),
        *_wait_slices(window, stacks),
        *_work_slices(window, stacks),
    ]
    if not slices:
        return None
    return _packed(window, [*_path_slices(window, stacks), *slices])


def excerpt(
    timelines: Sequence[Timeline], stacks: Stacks, profile: Profile, context: Context
) -> Excerpt | None:
    if not timelines:
        return None
    window = None
    if profile.step_count > 1:
        warm_up = sum(step.warm_up for step in profile.steps)
        window = _median_step(timelines, warm_up, context.first_step)
    window = window or _busiest_part(timelines)
    return _drawn(window, stacks, context)


def slowest_excerpt(
    step: SlowestStep | None, stacks: Stacks, profile: Profile, context: Context
) -> Excerpt | None:
    if not step or not profile.loop or profile.loop.steps < 2:
        return None
    timeline = step.timeline
    row = step.number - timeline.first_step
    start, end = timeline.step_edges[row : row + 2].tolist()
    title = f"Step {step.number + context.first_step}, the slowest"
    return _drawn(_Window(timeline, start, end, title), stacks, context)
