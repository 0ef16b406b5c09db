"""Exports timelines as a Chrome trace, in the dialect that torch.profiler's readers
expect.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from syncprof.analysis.line_slices import line_slices
from syncprof.model import timeline as tl
from syncprof.model.stacks import CONTINUED, Location, Stacks, line_label
from syncprof.model.timeline import NONE, Calls, Ranges, Timeline, Work
from syncprof.profile import Profile
from syncprof.reports.chrome_events import HOST, EventWriter, Point, Track

# Track numbers. Ranges and phases cross line boundaries, so they cannot nest under
# lines.
STEP_TRACK = 999
FIRST_RANGE_TRACK = 1000
FIRST_PHASE_TRACK = 2000
FIRST_SYNC_TRACK = 10_000
ANNOTATION = "user_annotation"
MAX_CALLS = 100_000
_CATEGORIES = {
    tl.UPLOAD: "gpu_memcpy",
    tl.DOWNLOAD: "gpu_memcpy",
    tl.DEVICE_COPY: "gpu_memcpy",
    tl.MEMSET: "gpu_memset",
}
_SYNC_NAMES = {
    tl.STREAM_SYNC: "Stream Sync",
    tl.DEVICE_SYNC: "Context Sync",
    tl.EVENT_SYNC: "Event Sync",
    tl.STREAM_WAIT: "Stream Wait Event",
}


def _rows(table: tl.Table, *columns: str) -> Iterator[Any]:
    return zip(*(getattr(table, column).tolist() for column in columns))


def _calls_for_brackets(timeline: Timeline, first_id: int) -> tuple[Calls, tl.Ints]:
    """Make up the calls of an export.

    `events` mode sees no runtime calls, so each bracket and each sync gets one that
    stands for it.
    """
    work = timeline.work
    waits = timeline.waits.take(timeline.waits.kind != tl.ON_QUEUE)
    launched = np.minimum(work.launched, work.start)
    for thread, rows in tl.groups(work.thread).items():
        spans = timeline.lines.get(thread)
        if spans:
            # A bracket closes just after its line has ended.
            late = rows[spans.at(launched[rows]) != work.stack[rows]]
            line_rows = np.searchsorted(spans.times, launched[late], "right") - 1
            launched[late] = spans.times[np.maximum(line_rows, 0)] - 1
    launches = Calls.of(
        start=launched,
        end=launched,
        thread=work.thread,
        kind=tl.LAUNCH,
        name=timeline.names.add("cudaLaunchKernel"),
    )
    syncs = Calls.of(
        start=waits.called,
        end=waits.returned,
        thread=waits.thread,
        kind=tl.STREAM_SYNC,
        name=timeline.names.add("cudaStreamSynchronize"),
        device=tl.pick(work.device, waits.target),
        stream=tl.pick(work.stream, waits.target),
    )
    calls = Calls.concatenate([launches, syncs])
    calls.correlation = first_id + np.arange(len(calls))
    return calls, calls.correlation[: len(work)]


def _ids(correlation: int) -> dict[str, int]:
    return {"External id": correlation, "correlation": correlation}


class _Exporter:
    def __init__(self, stacks: Stacks, writer: EventWriter) -> None:
        self._stacks = stacks
        self._writer = writer
        self._next_id = 1 << 30
        # The lines that the last timeline ended on, with their threads.
        self._unfinished: set[tuple[int, Location]] = set()

    def add(self, timeline: Timeline) -> None:
        calls = timeline.calls
        correlations = timeline.work.correlation
        until = timeline.end
        if not len(calls) and len(timeline.work):
            calls, correlations = _calls_for_brackets(timeline, self._next_id)
            self._next_id += len(calls)
        if len(calls) > MAX_CALLS:
            until = int(np.sort(calls.start)[MAX_CALLS])
            calls = calls.take(calls.start < until)
        work = timeline.work
        is_shown = (work.launched >= timeline.start) & (work.launched < until)
        is_shown &= work.kind != tl.UNSEEN

        self._add_lines(timeline, until)
        self._add_callbacks(timeline, until)
        self._add_side_tracks(
            timeline, until, timeline.ranges, "ranges", FIRST_RANGE_TRACK
        )
        self._add_side_tracks(
            timeline, until, timeline.phases, "phases", FIRST_PHASE_TRACK
        )
        self._add_steps(timeline, until)
        launches = self._add_calls(timeline, calls)
        self._add_work(timeline, work.take(is_shown), correlations[is_shown], launches)
        self._add_waits(timeline, until, is_shown)

    def _add_lines(self, timeline: Timeline, until: int) -> None:
        resumed = self._unfinished
        self._unfinished = set()
        for thread, spans in timeline.lines.items():
            track = self._writer.thread_track(thread)
            slices = line_slices(spans, self._stacks, timeline.start, until)
            ordered = sorted(slices, key=lambda item: (item.start, item.depth))
            for _, location, start, end in ordered:
                label = line_label(location) if location.line else location.scope.name
                if start == ordered[0].start and (thread, location) in resumed:
                    label += CONTINUED
                if end == until:
                    self._unfinished.add((thread, location))
                self._writer.slice(ANNOTATION, label, track, start, end)

    def _add_callbacks(self, timeline: Timeline, until: int) -> None:
        for start, end, thread in _rows(timeline.callbacks, "start", "end", "thread"):
            if thread in timeline.lines and end <= until:
                track = self._writer.thread_track(thread)
                self._writer.slice("syncprof", "syncprof", track, start, end)

    def _add_side_tracks(
        self,
        timeline: Timeline,
        until: int,
        ranges: Ranges,
        title: str,
        first_track: int,
    ) -> None:
        for start, end, thread, name in _rows(ranges, "start", "end", "thread", "name"):
            if start >= until or end <= timeline.start:
                continue
            owner = self._writer.thread_track(thread).number
            track = self._writer.track(
                HOST, first_track + owner, f"{title} of thread {owner}"
            )
            times = max(start, timeline.start), min(end, until)
            args = {f"{title} of": owner}
            self._writer.slice(ANNOTATION, timeline.names[name], track, *times, **args)

    def _add_steps(self, timeline: Timeline, until: int) -> None:
        steps = itertools.pairwise(timeline.step_edges.tolist())
        for number, (start, end) in enumerate(steps, timeline.first_step):
            if timeline.start <= start and end <= until:
                track = self._writer.track(HOST, STEP_TRACK, "steps")
                self._writer.slice(
                    ANNOTATION, f"ProfilerStep#{number}", track, start, end
                )

    def _add_calls(self, timeline: Timeline, calls: Calls) -> dict[int, Point]:
        """Return where each call begins, by its correlation id."""
        writer = self._writer
        launches = {}
        rows = _rows(
            calls,
            "start",
            "end",
            "thread",
            "kind",
            "name",
            "correlation",
            "device",
            "stream",
        )
        for start, end, thread, kind, name, correlation, device, stream in rows:
            track = writer.thread_track(thread)
            ids = _ids(correlation)
            writer.slice("cuda_runtime", timeline.names[name], track, start, end, **ids)
            launches[correlation] = Point(track, start)
            if kind in _SYNC_NAMES and device != NONE:
                title = f"syncs of thread {track.number}"
                track = writer.track(device, FIRST_SYNC_TRACK + track.number, title)
                args = {"device": device, "stream": stream, **ids}
                writer.slice("cuda_sync", _SYNC_NAMES[kind], track, start, end, **args)
        return launches

    def _add_work(
        self,
        timeline: Timeline,
        work: Work,
        correlations: tl.Ints,
        launches: dict[int, Point],
    ) -> None:
        writer = self._writer
        rows = _rows(work, "start", "end", "device", "stream", "kind", "name")
        for row, correlation in zip(rows, correlations.tolist()):
            start, end, device, stream, kind, name = row
            track = writer.track(device, stream, f"stream {stream}")
            category = _CATEGORIES.get(kind, "kernel")
            text = timeline.names[name] or "GPU work"
            args = {**_ids(correlation), "device": device, "stream": stream}
            writer.slice(category, text, track, start, end, **args)
            if correlation in launches:
                writer.arrow(
                    "ac2g", correlation, launches[correlation], Point(track, start)
                )

    def _add_waits(self, timeline: Timeline, until: int, is_shown: tl.Mask) -> None:
        """Draw an arrow from the awaited work to the end of each wait."""
        work = timeline.work
        waits = timeline.waits
        waits = waits.take((waits.end > waits.start) & (waits.target != NONE))
        for end, thread, target in _rows(waits, "end", "thread", "target"):
            if not is_shown[target] or end > until:
                continue
            stream = Track(int(work.device[target]), int(work.stream[target]))
            # An arrow's ends must lie inside their slices.
            source = Point(stream, min(int(work.end[target]), end) - 2)
            waiter = Point(self._writer.thread_track(thread), end - 1)
            self._next_id += 1
            self._writer.arrow("wait", self._next_id, source, waiter)


def export(timelines: Sequence[Timeline], stacks: Stacks, profile: Profile) -> bytes:
    writer = EventWriter(min((timeline.start for timeline in timelines), default=0))
    exporter = _Exporter(stacks, writer)
    for timeline in timelines:
        exporter.add(timeline)
    header = {
        "schemaVersion": 1,
        "deviceProperties": [],
        "distributedInfo": {
            "backend": "",
            "rank": profile.rank or 0,
            "world_size": profile.world_size or 1,
        },
        "syncprof": profile.gpu_mode,
    }
    # HolisticTraceAnalysis finds the rank by reading lines, with a space after the
    # colon.
    events = ",\n".join(map(json.dumps, writer.events))
    opening = json.dumps(header, indent=1).removesuffix("\n}")
    return f'{opening},\n"traceEvents": [\n{events}\n]}}\n'.encode()
