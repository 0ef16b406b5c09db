"""Exports timelines as a Chrome trace, in the dialect that torch.profiler's readers expect."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from syncprof.analysis.line_slices import line_slices
from syncprof.model import timeline as tl
from syncprof.model.stacks import CONTINUED, Location, Stacks, line_label
from syncprof.model.timeline import NONE, Calls, Timeline
from syncprof.profile import Profile

HOST = 1000  # a process id above every device's
# They cross line boundaries, so they cannot nest under lines.
SIDE_TRACKS = {
    "ranges": 1000,
    "phases": 2000,
}
STEP_TRACK = 999
MAX_CALLS = 100_000
_CATEGORIES = {
    tl.UPLOAD: "gpu_memcpy",
    tl.DOWNLOAD: "gpu_memcpy",
    tl.DEVICE_COPY: "gpu_memcpy",
    tl.MEMSET: "gpu_memset",
}
_SYNC_NAMES = {
    tl.STREAM_SYNC: "Stream Sync", tl.DEVICE_SYNC: "Context Sync", tl.EVENT_SYNC: "Event Sync",
    tl.STREAM_WAIT: "Stream Wait Event",
}  # fmt: skip
Event = dict[str, Any]


def _rows(table: tl.Table, *columns: str) -> Iterator[Any]:
    return zip(*(getattr(table, column).tolist() for column in columns))


def _calls_for_brackets(timeline: Timeline, first_id: int) -> tuple[Calls, tl.Ints]:
    """`events` mode sees no runtime calls, so each bracket and each sync gets one that stands for it."""
    work = timeline.work
    waits = timeline.waits.take(timeline.waits.kind != tl.ON_QUEUE)
    launched = np.minimum(work.launched, work.start)
    for thread, rows in tl.groups(work.thread).items():
        spans = timeline.lines.get(thread)
        if spans:
            # A bracket closes just after its line has ended.
            late = rows[spans.at(launched[rows]) != work.stack[rows]]
            launched[late] = (
                spans.times[
                    np.maximum(
                        np.searchsorted(spans.times, launched[late], "right") - 1, 0
                    )
                ]
                - 1
            )
    ids = first_id + np.arange(len(work) + len(waits))
    names = (
        timeline.names.add("cudaLaunchKernel"),
        timeline.names.add("cudaStreamSynchronize"),
    )
    launches = Calls.of(
        start=launched, end=launched, thread=work.thread, kind=tl.LAUNCH, name=names[0]
    )
    syncs = Calls.of(
        start=waits.called,
        end=waits.returned,
        thread=waits.thread,
        kind=tl.STREAM_SYNC,
        name=names[1],
    )
    syncs.device, syncs.stream = (
        tl.pick(column, waits.target) for column in (work.device, work.stream)
    )
    calls = Calls.concatenate([launches, syncs])
    calls.correlation = ids
    return calls, ids[: len(work)]


class _Exporter:
    def __init__(self, stacks: Stacks, origin: int) -> None:
        self._stacks = stacks
        self._origin = origin
        self.events: list[Event] = []
        self._threads: dict[int, int] = {}
        self._tracks: set[tuple[int, int]] = set()
        self._next_id = 1 << 30
        # Lines that the last timeline ended on.
        self._unfinished: set[tuple[int, Location]] = set()

    def _time(self, nanoseconds: int) -> float:
        return (nanoseconds - self._origin) / 1000

    def _track(self, process: int, track: int, name: str) -> None:
        if (process, track) in self._tracks:
            return
        common = {"ph": "M", "ts": 0, "pid": process, "tid": track}
        if all(process != known for known, _ in self._tracks):
            label = "CPU" if process == HOST else f"GPU {process}"
            self.events.append(
                {**common, "name": "process_name", "args": {"name": label}}
            )
            self.events.append(
                {**common, "name": "process_labels", "args": {"labels": label}}
            )
            self.events.append(
                {
                    **common,
                    "name": "process_sort_index",
                    "args": {"sort_index": process % HOST + (process != HOST)},
                }
            )
        self._tracks.add((process, track))
        self.events.append({**common, "name": "thread_name", "args": {"name": name}})

    def _thread(self, thread: int) -> int:
        number = self._threads.setdefault(thread, len(self._threads) + 1)
        self._track(HOST, number, f"thread {number}")
        return number

    def _slice(
        self,
        category: str,
        name: str,
        track: tuple[int, int],
        start: int,
        end: int,
        **args: Any,
    ) -> None:
        times = {"ts": self._time(start), "dur": (end - start) / 1000}
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": track[0],
                "tid": track[1],
                **times,
                "args": args,
            }
        )

    def _arrow(
        self, category: str, number: int, *ends: tuple[tuple[int, int], int]
    ) -> None:
        for phase, ((process, track), time) in zip("sf", ends):
            event = {
                "ph": phase,
                "id": number,
                "pid": process,
                "tid": track,
                "ts": self._time(time),
            }
            self.events.append(
                {
                    **event,
                    "cat": category,
                    "name": category,
                    **({"bp": "e"} if phase == "f" else {}),
                }
            )

    def add(self, timeline: Timeline) -> None:
        calls = timeline.calls
        correlations = timeline.work.correlation
        end = timeline.end
        if not len(calls) and len(timeline.work):
            calls, correlations = _calls_for_brackets(timeline, self._next_id)
            self._next_id += len(calls)
        if len(calls) > MAX_CALLS:
            end = int(np.sort(calls.start)[MAX_CALLS])
            calls = calls.take(calls.start < end)
        self._add_host(timeline, end)
        launchers = self._add_calls(timeline, calls)
        self._add_work(timeline, correlations, launchers, end)

    def _add_host(self, timeline: Timeline, end: int) -> None:
        resumed = self._unfinished
        self._unfinished = set()
        for thread, spans in timeline.lines.items():
            track = HOST, self._thread(thread)
            found = sorted(
                line_slices(spans, self._stacks, timeline.start, end),
                key=lambda item: (item[2], item[0]),
            )
            for _, location, start, stop in found:
                label = line_label(location) if location.line else location.scope.name
                if start == found[0][2] and (thread, location) in resumed:
                    label += CONTINUED
                if stop == end:
                    self._unfinished.add((thread, location))
                self._slice("user_annotation", label, track, start, stop)
        for start, stop, thread in _rows(timeline.callbacks, "start", "end", "thread"):
            if thread in timeline.lines and stop <= end:
                self._slice(
                    "syncprof", "syncprof", (HOST, self._thread(thread)), start, stop
                )
        for table, offset in SIDE_TRACKS.items():
            for start, stop, thread, name in _rows(
                getattr(timeline, table), "start", "end", "thread", "name"
            ):
                if start < end and stop > timeline.start:
                    owner = self._thread(thread)
                    self._track(HOST, owner + offset, f"{table} of thread {owner}")
                    times = max(start, timeline.start), min(stop, end)
                    self._slice(
                        "user_annotation",
                        timeline.names[name],
                        (HOST, owner + offset),
                        *times,
                        **{f"{table} of": owner},
                    )
        edges = timeline.step_edges.tolist()
        for number, (start, stop) in enumerate(
            zip(edges, edges[1:]), timeline.first_step
        ):
            if timeline.start <= start and stop <= end:
                self._track(HOST, STEP_TRACK, "steps")
                self._slice(
                    "user_annotation",
                    f"ProfilerStep#{number}",
                    (HOST, STEP_TRACK),
                    start,
                    stop,
                )

    def _add_calls(
        self, timeline: Timeline, calls: Calls
    ) -> dict[int, tuple[tuple[int, int], int]]:
        launchers = {}
        columns = (
            "start",
            "end",
            "thread",
            "kind",
            "name",
            "correlation",
            "device",
            "stream",
        )
        for start, end, thread, kind, name, correlation, device, stream in _rows(
            calls, *columns
        ):
            track = (HOST, self._thread(thread))
            ids = {"External id": correlation, "correlation": correlation}
            self._slice("cuda_runtime", timeline.names[name], track, start, end, **ids)
            launchers[correlation] = track, start
            if kind in _SYNC_NAMES and device != NONE:
                self._track(device, 10_000 + track[1], f"syncs of thread {track[1]}")
                self._slice(
                    "cuda_sync",
                    _SYNC_NAMES[kind],
                    (device, 10_000 + track[1]),
                    start,
                    end,
                    device=device,
                    stream=stream,
                    **ids,
                )
        return launchers

    def _add_work(
        self,
        timeline: Timeline,
        correlations: tl.Ints,
        launchers: dict[int, Any],
        until: int,
    ) -> None:
        work = timeline.work
        is_shown = (
            (work.kind != tl.UNSEEN)
            & (work.launched >= timeline.start)
            & (work.launched < until)
        )
        columns = _rows(
            work.take(is_shown), "start", "end", "device", "stream", "kind", "name"
        )
        for (start, end, device, stream, kind, name), correlation in zip(
            columns, correlations[is_shown].tolist()
        ):
            self._track(device, stream, f"stream {stream}")
            args = {
                "External id": correlation,
                "correlation": correlation,
                "device": device,
                "stream": stream,
            }
            self._slice(
                _CATEGORIES.get(kind, "kernel"),
                timeline.names[name] or "GPU work",
                (device, stream),
                start,
                end,
                **args,
            )
            if correlation in launchers:
                self._arrow(
                    "ac2g",
                    correlation,
                    launchers[correlation],
                    ((device, stream), start),
                )
        waits = timeline.waits.take(
            (timeline.waits.end > timeline.waits.start)
            & (timeline.waits.target != NONE)
        )
        for end, thread, target in _rows(waits, "end", "thread", "target"):
            if is_shown[target] and end <= until:
                self._next_id += 1
                source = (
                    (int(work.device[target]), int(work.stream[target])),
                    min(int(work.end[target]), end) - 2,
                )
                self._arrow(
                    "wait",
                    self._next_id,
                    source,
                    ((HOST, self._thread(thread)), end - 1),
                )


def export(timelines: Sequence[Timeline], stacks: Stacks, profile: Profile) -> bytes:
    exporter = _Exporter(
        stacks, min((timeline.start for timeline in timelines), default=0)
    )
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
    # HolisticTraceAnalysis finds the rank by reading lines, with a space after the colon.
    events = ",\n".join(map(json.dumps, exporter.events))
    return f'{json.dumps(header, indent=1)[:-2]},\n"traceEvents": [\n{events}\n]}}\n'.encode()
