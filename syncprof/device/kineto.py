"""Reads the raw results of torch's profiler into timeline columns, on the recorder's clock."""

from __future__ import annotations

import ctypes
import json
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from syncprof import timeline as tl
from syncprof.analysis.join import rows_by_correlation
from syncprof.analysis.records import SYNC_RECORDS, call_kind, is_runtime_call, work_kind
from syncprof.device import torch_private
from syncprof.device.torch_private import Unavailable
from syncprof.timeline import NONE, Calls, Ints, Operators, Ranges, Timeline, Work

_BACKWARD = "autograd::engine::evaluate_function"
_OVERHEAD = ("Activity Buffer", "Buffer Flush", "Runtime Triggered", "Lazy Function", "Command Buffer", "Resource")


class Mark(NamedTuple):
    """Our clock before and after a device sync of our own."""

    before: int
    after: int


class NoRecords(Unavailable):
    """CUPTI did not record even our own calls."""


def clock_offset() -> tuple[int, int]:
    """A moment on the records' wall clock, and what to add to reach the recorder's clock."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(5)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall, (before + after) // 2 - wall


def check_cupti() -> None:
    """torch only logs a line when another tool holds CUPTI, so ask CUPTI itself before relying on it."""
    if torch_private.torch().version.hip:
        return
    try:
        # Where torch has not loaded it globally, it is found by the name that it was loaded under.
        cupti = ctypes.CDLL(None)
        if not hasattr(cupti, "cuptiActivityEnable"):
            cupti = ctypes.CDLL(f"libcupti.so.{torch_private.torch().version.cuda.split('.')[0]}")
        runtime_calls = 5  # CUPTI_ACTIVITY_KIND_RUNTIME
        status = cupti.cuptiActivityEnable(runtime_calls)
    except (OSError, AttributeError):
        return  # linked some other way: an empty first window will tell
    if status:
        raise Unavailable(f"CUPTI refused (error {status}); another tool, such as nsys, may hold it")
    cupti.cuptiActivityDisable(runtime_calls)


def _column(events: list[Any], getter: str) -> Ints:
    if not events:
        return np.zeros(0, np.int64)
    return np.fromiter(map(getattr(type(events[0]), getter), events), np.int64, len(events))


def _python_threads(raw: Ints, known: set[int]) -> Ints:
    """Records hold a native thread id, or a pthread id cut to 32 bits."""
    idents = {ident & 0xFFFFFFFF: ident for ident in known}
    for thread in threading.enumerate():
        if thread.ident and thread.native_id:
            idents[thread.ident & 0xFFFFFFFF] = idents[thread.native_id] = thread.ident
    values, inverse = np.unique(raw & 0xFFFFFFFF, return_inverse=True)
    return np.array([idents.get(value, value) for value in values.tolist()], np.int64)[inverse]


def _correction(calls: Calls, marks: list[Mark]) -> int:
    """How far the records must move for our own syncs to lie where we made them."""
    own = calls.take(calls.kind == tl.DEVICE_SYNC)
    if not marks or len(own) < len(marks):
        return 0
    rows = np.argsort(own.start)[-len(marks) :]
    least = max(mark.before - int(start) for mark, start in zip(marks, own.start[rows]))
    most = min(mark.after - int(end) for mark, end in zip(marks, own.end[rows]))
    return 0 if least > most or least <= 0 <= most else least if least > 0 else most


def _add_sync_records(calls: Calls, events: list[Any], correlation: Ints, device: Ints, stream: Ints) -> None:
    rows = rows_by_correlation(calls, correlation)
    found = rows != NONE
    calls.device[rows[found]] = device[found]
    calls.stream[rows[found]] = np.where(stream[found] & 0xFFFFFFFF == 0xFFFFFFFF, NONE, stream[found])
    named = []
    for index in np.flatnonzero(found & np.isin(calls.kind[rows], (tl.STREAM_WAIT, tl.EVENT_SYNC))).tolist():
        text = events[index].metadata_json() if hasattr(events[index], "metadata_json") else ""
        fields = json.loads(f"{{{text}}}") if "wait_on_stream" in text else {}
        if fields.get("wait_on_stream", NONE) == NONE:
            break  # from CUPTI 12.9 none of them says
        named.append((rows[index], fields.get("wait_on_cuda_event_record_corr_id", NONE), fields["wait_on_stream"]))
    if named:
        waiters, records, streams = np.array(named, np.int64).T
        calls.awaited[waiters] = records
        record_rows = rows_by_correlation(calls, records)
        calls.stream[record_rows[record_rows != NONE]] = streams[record_rows != NONE]


def read(result: Any, timeline: Timeline, offsets: tuple[tuple[int, int], ...], marks: list[Mark]) -> int:
    """Fill in the timeline's calls, work and operators. Returns the number of records."""
    events = result.events()
    names = timeline.names
    name = np.array([names.add(event.name()) for event in events], np.int64)
    wall = _column(events, "start_ns")
    (first_wall, first_offset), (last_wall, last_offset) = offsets
    drift = (last_offset - first_offset) / max(last_wall - first_wall, 1)
    start = wall + first_offset + ((wall - first_wall) * drift).astype(np.int64)
    end = start + _column(events, "duration_ns")
    correlation, resource = _column(events, "correlation_id"), _column(events, "device_resource_id")

    def where(test: Any) -> tl.Mask:
        return np.array([bool(test(text)) for text in names.texts] + [False])[name]

    # Asking each record for its type costs more than all of its other fields, so ask once a name.
    examples = dict(zip(name.tolist(), events))
    is_call, on_device = where(is_runtime_call), np.zeros(len(names.texts) + 1, bool)
    is_annotation = on_device.copy()
    for number, event in examples.items():
        on_device[number] = "CPU" not in str(event.device_type())
        is_annotation[number] = getattr(event, "is_user_annotation", bool)() or names[number] in SYNC_RECORDS
    is_annotation[timeline.ranges.name] = True
    is_call &= ~on_device[name]
    is_work = on_device[name] & ~is_annotation[name] & (wall > 0) & ~where(lambda text: text.startswith(_OVERHEAD))
    thread = _python_threads(resource, set(timeline.lines) | set(timeline.phases.thread.tolist()))

    def picked(mask: tl.Mask) -> list[Any]:
        return [events[row] for row in np.flatnonzero(mask).tolist()]

    calls = Calls.of(start=start[is_call], end=end[is_call], thread=thread[is_call], name=name[is_call])
    calls.correlation = correlation[is_call]
    calls.kind = np.array([call_kind(text) for text in names.texts], np.int64)[calls.name]
    if marks and not len(calls):
        raise NoRecords("CUPTI gave no records; it is missing, or another tool holds it")
    is_sync = where(SYNC_RECORDS.__contains__)
    sync_events = picked(is_sync)
    _add_sync_records(calls, sync_events, correlation[is_sync], _column(sync_events, "device_index"), resource[is_sync])
    shift = _correction(calls, marks)
    calls.start += shift
    calls.end += shift
    timeline.calls = calls.take((calls.start >= timeline.start) & (calls.start < timeline.end))

    work = Work.of(start=start[is_work] + shift, end=end[is_work] + shift, stream=resource[is_work], name=name[is_work])
    work.correlation, work.device = correlation[is_work], _column(picked(is_work), "device_index")
    work.kind = np.array([work_kind(text) for text in names.texts], np.int64)[work.name]
    timeline.work = work

    is_operator = (
        ~on_device[name] & ~is_call & ~is_annotation[name] & where(lambda text: not text.startswith(_OVERHEAD))
    )
    timeline.operators = Operators.of(
        start=start[is_operator] + shift,
        end=end[is_operator] + shift,
        thread=thread[is_operator],
        name=name[is_operator],
        sequence=_column(picked(is_operator), "sequence_nr"),
        is_backward=where(lambda text: text.startswith(_BACKWARD))[is_operator],
    )
    _mark_autograd_threads(timeline)
    return len(events)


def _mark_autograd_threads(timeline: Timeline) -> None:
    """A thread that calls CUDA, that Python did not start, and that never calls backward() itself."""
    started = {thread.ident for thread in threading.enumerate() if "Dummy" not in type(thread).__name__}
    backward = timeline.phases.take(timeline.phases.name == timeline.names.ids.get("backward", NONE))
    calls, during = timeline.calls, tl.Coverage(backward.start, backward.end)
    serving = []
    for thread, rows in tl.groups(np.concatenate([calls.thread, timeline.operators.thread])).items():
        times = np.concatenate([calls.start, timeline.operators.start])[rows]
        # A Python thread may have ended by now, but it would have worked outside backward() too.
        if thread not in started and during.within(times, times + 1).mean() > 0.9:
            serving.append((timeline.start, timeline.end, thread, timeline.names.add("autograd")))
    timeline.phases = Ranges.concatenate([timeline.phases, Ranges.from_rows(serving)])
