"""Timelines as nested slices, for drawing and exporting."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from syncprof.analysis.kernel_names import readable
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Scope, Stacks
from syncprof.model.timeline import NONE, Spans, Timeline
from syncprof.profile import Excerpt, Place, Profile

MAX_SLICES = 1500  # of each sort in an excerpt
MAX_DEPTH = 6


def line_slices(
    spans: Spans, stacks: Stacks, start: int, end: int
) -> Iterator[tuple[int, Location, int, int]]:
    """(depth, line, start, end) for each stay on a line, callees included."""
    path_of = functools.cache(stacks.path)
    first = max(int(np.searchsorted(spans.times, start, side="right")) - 1, 0)
    last = int(np.searchsorted(spans.times, end))
    times = np.maximum(spans.times[first:last], start).tolist()
    opened: list[tuple[Location, int]] = []
    module = 0
    for time, stack in [*zip(times, spans.values[first:last].tolist()), (end, 0)]:
        path, shared = path_of(stack), 0
        is_same_hit, module = (
            bool(stacks.modules[stack] or module),
            stacks.modules[stack],
        )
        while (
            shared < min(len(path), len(opened)) and path[shared] == opened[shared][0]
        ):
            shared += 1
        shared -= (
            0 < shared == len(path) == len(opened) and not is_same_hit
        )  # the same line again is another hit
        while len(opened) > shared:
            location, since = opened.pop()
            yield len(opened), location, since, time
        opened += [(location, time) for location in path[shared:]]


def _typical_window(
    timelines: Sequence[Timeline], profile: Profile, skipped: int
) -> tuple[Timeline, int, int, str] | None:
    warm_up = sum(step.warm_up for step in profile.steps)
    steps = [
        (end - start, number, start, position)
        for position, timeline in enumerate(timelines)
        for number, (start, end) in enumerate(
            zip(timeline.step_edges[:-1].tolist(), timeline.step_edges[1:].tolist()),
            timeline.first_step,
        )
        if number >= warm_up and timeline.start <= start and end <= timeline.end
    ]
    if steps and profile.step_count > 1:
        length, number, start, position = sorted(steps)[len(steps) // 2]
        return (
            timelines[position],
            start,
            start + length,
            f"Step {number + skipped}, a typical one",
        )
    busiest = max(timelines, key=lambda timeline: len(timeline.work), default=None)
    if busiest is None:
        return None
    launches = np.sort(np.maximum(busiest.work.launched, busiest.start))
    if len(launches) > MAX_SLICES:
        first = (len(launches) - MAX_SLICES) // 2
        return (
            busiest,
            int(launches[first]),
            int(launches[first + MAX_SLICES]),
            "The middle of the recording",
        )
    return (
        busiest,
        int(launches[0]) if len(launches) else busiest.start,
        busiest.end,
        "The recording",
    )


def excerpt(
    timelines: Sequence[Timeline],
    stacks: Stacks,
    profile: Profile,
    hidden: set[Scope],
    skipped: int = 0,
) -> Excerpt | None:
    window = _typical_window(timelines, profile, skipped)
    if window is None or window[2] <= window[1]:
        return None
    timeline, start, end, title = window
    lanes: dict[tuple[str, str], int] = {}
    labels, places = tl.Names(), dict[tuple[str, int], int]()
    slices = []

    def add(
        lane: tuple[str, str],
        begins: int,
        ends: int,
        label: str,
        location: Location | None,
    ) -> None:
        begins, ends = max(begins, start), min(ends, end)
        place = (
            places.setdefault((location.scope.file, location.line), len(places))
            if location
            else NONE
        )
        row = lanes.setdefault(lane, len(lanes))
        slices.append(
            (
                row,
                round((begins - start) / 1e3, 1),
                round((ends - begins) / 1e3, 1),
                labels.add(label),
                place,
            )
        )

    host: list[tuple[int, int, Location, int, int]] = []
    for number, spans in enumerate(timeline.lines.values()):
        found = [
            item
            for item in line_slices(spans, stacks, start, end)
            if item[1].scope not in hidden
        ]
        depths = sorted({depth for depth, *_ in found})[:MAX_DEPTH]
        host += [
            (number, depths.index(item[0]), *item[1:])
            for item in found
            if item[0] in depths
        ]
    longest = sorted(host, key=lambda item: item[3] - item[4])[:MAX_SLICES]
    for number, depth, location, begins, ends in sorted(
        longest, key=lambda item: item[:2]
    ):
        name = (
            f"{os.path.basename(location.scope.file)}:{location.line}"
            if location.line
            else location.scope.name
        )
        add(("host", f"{number}.{depth}"), begins, ends, name, location)

    waits = timeline.waits.take(
        (timeline.waits.end > np.maximum(timeline.waits.start, start))
        & (timeline.waits.start < end)
    )
    for row in np.argsort(waits.start - waits.end)[:MAX_SLICES].tolist():
        label = (
            "full queue" if waits.kind[row] == tl.ON_QUEUE else "waiting for the GPU"
        )
        add(
            ("wait", "Waits"),
            int(waits.start[row]),
            int(waits.end[row]),
            label,
            stacks.leaves[waits.stack[row]],
        )

    work = timeline.work.take((timeline.work.end > start) & (timeline.work.start < end))
    # Too many kernels are joined with their neighbours, so that no false gap appears.
    together, gap = -(-len(work) // MAX_SLICES) or 1, (end - start) // MAX_SLICES
    begins_slice = np.ones(len(work), bool)
    begins_slice[1:] = (work.stream[1:] != work.stream[:-1]) | (
        work.device[1:] != work.device[:-1]
    )
    begins_slice[1:] |= (work.start[1:] - work.end[:-1] > gap) | (
        np.arange(1, len(work)) % together == 0
    )
    firsts = np.flatnonzero(begins_slice)[: 3 * MAX_SLICES].tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(work)]):
        main = first + int(np.argmax(work.length[first:stop]))
        label = readable(timeline.names[work.name[main]] or "GPU work") + (
            f" and {stop - first - 1} more" * (stop - first > 1)
        )
        lane = "gpu", f"GPU {work.device[first]} stream {work.stream[first]}"
        add(
            lane,
            int(work.start[first]),
            int(work.end[stop - 1]),
            label,
            stacks.leaves[work.stack[main]],
        )
    if not slices:
        return None
    return Excerpt(
        title,
        (end - start) / 1e3,
        list(lanes),
        labels.texts,
        [Place(*place) for place in places],
        slices,
    )
