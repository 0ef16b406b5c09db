"""`kernels` mode through torch.profiler, in windows: for ROCm, no C compiler or an
unknown CUPTI.
"""

from __future__ import annotations

import ctypes
import re
import sys
import threading
from array import array
from typing import Any

from syncprof.ipc import backends, layout
from syncprof.ipc.messages import ProfilerWindow, SegmentVoided
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import (
    CuptiHeld,
    GpuBackend,
    GpuContext,
    Needs,
    check_no_profiler_is_prepared,
    wait_until,
)
from syncprof.runtime.gpu.background import Background
from syncprof.runtime.gpu.sites import SyncSiteMarker
from syncprof.runtime.gpu.windows import MAX_AGE, Windows
from syncprof.unpatched import monotonic_ns, time_ns

_ROW_KINDS = (
    (r"(cuda|cu|hip)[A-Z]\w+$|INVALID$", layout.CALL_ROW),
    (r"(Stream|Context|Event|Unknown) Sync$|Stream Wait Event$", layout.SYNC_ROW),
    (r"Runtime Triggered|Lazy Function", layout.LOADING_ROW),
    (r"Activity Buffer|Buffer Flush|Command Buffer|Resource", 0),
)
_AWAITED = re.compile(
    r'"wait_on_stream": (\d+).*"wait_on_cuda_event_record_corr_id": (\d+)', re.DOTALL
)


def _check_cupti() -> None:
    """Raise Unavailable if another tool holds CUPTI.

    torch only logs a line when another tool holds CUPTI, so ask CUPTI itself before
    relying on it.
    """
    if torch_internals.torch().version.hip or sys.platform != "linux":
        return
    try:
        # Where torch has not loaded it globally, it is found by the name that it was
        # loaded under.
        cupti = ctypes.CDLL(None)
        if not hasattr(cupti, "cuptiActivityEnable"):
            cupti = ctypes.CDLL(
                f"libcupti.so.{torch_internals.torch().version.cuda.split('.')[0]}"
            )
        runtime_calls = 5  # CUPTI_ACTIVITY_KIND_RUNTIME
        status = cupti.cuptiActivityEnable(runtime_calls)
    except (OSError, AttributeError):
        return  # linked some other way: an empty first window will tell
    if status:
        raise CuptiHeld(
            f"CUPTI refused with error {status}; another tool, such as nsys, may hold it"
        )
    cupti.cuptiActivityDisable(runtime_calls)


def _clock_offset() -> int:
    """Return what to add to the records' wall clock to reach the recorder's."""
    readings = [(monotonic_ns(), time_ns(), monotonic_ns()) for _ in range(5)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


def _row_kind(event: Any) -> int:
    """Return 0 for a record that is of no use."""
    for pattern, kind in _ROW_KINDS:
        if re.match(pattern, event.name()):
            return kind
    is_annotation = hasattr(event, "is_user_annotation") and event.is_user_annotation()
    if is_annotation or "CPU" in str(event.device_type()):
        return 0
    return layout.WORK_ROW


def _sync_rows(event: Any, start: int, end: int, stream: int) -> list[int]:
    """Return the sync's row, and the awaited event's.

    Only CUPTI before 12.9 names that.
    """
    sync = [layout.SYNC_ROW, start, end, event.correlation_id(), event.device_index()]
    awaited = None
    if "Event" in event.name() and hasattr(event, "metadata_json"):
        awaited = _AWAITED.search(event.metadata_json())
    if not awaited:
        return [*sync, stream, -1, 0]
    event_stream = int(awaited[1])
    correlation = int(awaited[2])
    recorded = [
        layout.EVENT_ROW,
        start,
        end,
        correlation,
        -1,
        event_stream,
        correlation,
        0,
    ]
    return [*sync, stream, correlation, 0, *recorded]


def _rows(events: list[Any], offset: int) -> tuple[bytes, list[str]]:
    """Turn torch.profiler's events into rows and names, as the C extension writes them."""
    rows = array("q")
    known: dict[str, tuple[int, int]] = {}  # each name's kind of row, and its number
    # A record holds a native thread id, or a pthread id cut to 32 bits.
    threads = {
        thread.native_id: (thread.ident or 0) & 0xFFFFFFFF
        for thread in threading.enumerate()
    }
    for event in events:
        name = event.name()
        if name not in known:
            known[name] = _row_kind(event), len(known) + 1
        kind, number = known[name]
        start = event.start_ns()
        if not kind or start <= 0:
            continue
        start += offset
        end = start + event.duration_ns()
        resource = event.device_resource_id() & 0xFFFFFFFF
        if kind == layout.SYNC_ROW:
            rows.extend(_sync_rows(event, start, end, resource))
            continue
        rows.extend((kind, start, end, event.correlation_id()))
        if kind == layout.CALL_ROW:
            rows.extend((threads.get(resource, resource), number, 0, 0))
        else:
            rows.extend((event.device_index(), resource, number, 0))
    return rows.tobytes(), list(known)


class Kineto(GpuBackend):
    spec = backends.KINETO

    def __init__(self, context: GpuContext, needs: Needs) -> None:
        super().__init__(context, needs)
        self._windows = Windows(may_rest=needs.may_skip_time)
        self._may_cut = not needs.is_gate
        self._site_marker = SyncSiteMarker(context, self._after_sync)
        self._thread = Background()
        self._is_open = False
        self._wants_cut = False

    def start(self) -> None:
        check_no_profiler_is_prepared()
        _check_cupti()
        self._open()
        self._site_marker.start()

    def _open(self) -> None:
        self._thread.run(torch_internals.start_kineto)
        self._is_open = True
        self._begin_segment()
        self._windows.open(monotonic_ns())

    def _close(self) -> None:
        had_device = bool(torch_internals.devices_with_context())
        has_unfinished_work = not torch_internals.has_drained()
        now = monotonic_ns()
        self._is_open = False
        self._wants_cut = False
        events = self._thread.run(torch_internals.stop_kineto).events()
        if had_device and not events:
            raise CuptiHeld(
                "torch.profiler gave no records; CUPTI is missing, or another tool holds it"
            )
        rows, names = _rows(events, _clock_offset())
        self._send(ProfilerWindow(rows, names, has_unfinished_work))
        self._end_segment(now)
        self._windows.close(now, len(events), monotonic_ns() - now)

    def _after_sync(self) -> None:
        """Note a sync.

        The GPU will have drained by the next line, which makes it a good place for a
        cut.
        """
        if self._wants_cut:
            self._context.tracer.recorder.deadline = 0

    def tick(self, now: int) -> None:
        if self._context.activities.backward_callers:
            return
        age = self._windows.age(now) if self._is_open and self._may_cut else 0
        self._wants_cut = age >= 1
        is_due = age >= MAX_AGE or (age >= 1 and torch_internals.has_drained())
        if is_due or (not self._is_open and now >= self._windows.next_start):
            with self._context.pause():
                if is_due:
                    self._close()
                if monotonic_ns() >= self._windows.next_start:
                    self._open()

    def catch_up(self, timeout_s: float) -> None:
        if self._is_open:
            wait_until(torch_internals.has_drained, timeout_s)
            self._close()
        self._windows.next_start = 0

    def resume(self) -> None:
        if not self._is_open:
            self._open()

    def stop(self) -> None:
        self._site_marker.stop()
        if self._is_open:
            self._is_open = False
            self._thread.run(torch_internals.stop_kineto)
            self._send(SegmentVoided())
        self._thread.end()
