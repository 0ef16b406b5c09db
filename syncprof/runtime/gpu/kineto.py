"""`kernels` mode through torch.profiler, in windows: for ROCm, no C compiler or an unknown CUPTI."""

from __future__ import annotations

import ctypes
import re
import threading
from array import array
from typing import Any

from syncprof.ipc import layout
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import GpuBackend, GpuContext, wait_until
from syncprof.runtime.gpu.background import Background
from syncprof.runtime.gpu.cupti import Held, check_no_profiler_is_prepared
from syncprof.runtime.gpu.sites import Sightings
from syncprof.runtime.gpu.windows import PATIENCE, Windows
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
    """torch only logs a line when another tool holds CUPTI, so ask CUPTI itself before relying on it."""
    if torch_internals.torch().version.hip:
        return
    try:
        # Where torch has not loaded it globally, it is found by the name that it was loaded under.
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
        raise Held(
            f"CUPTI refused (error {status}); another tool, such as nsys, may hold it"
        )
    cupti.cuptiActivityDisable(runtime_calls)


def _clock_offset() -> int:
    """What to add to the records' wall clock to reach the recorder's."""
    readings = [(monotonic_ns(), time_ns(), monotonic_ns()) for _ in range(5)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


def _rows(events: list[Any], offset: int) -> tuple[bytes, list[str]]:
    """As cupti.c writes them."""
    rows, known = array("q"), dict[str, tuple[int, int]]()
    # A record holds a native thread id, or a pthread id cut to 32 bits.
    threads = {
        thread.native_id: (thread.ident or 0) & 0xFFFFFFFF
        for thread in threading.enumerate()
    }
    for event in events:
        name = event.name()
        if name not in known:
            is_work = (
                "CPU" not in str(event.device_type())
                and not getattr(event, "is_user_annotation", bool)()
            )
            kinds = (kind for pattern, kind in _ROW_KINDS if re.match(pattern, name))
            known[name] = next(kinds, layout.WORK_ROW * is_work), len(known) + 1
        (kind, number), start = known[name], event.start_ns()
        if not kind or start <= 0:
            continue
        head = (
            kind,
            start + offset,
            start + offset + event.duration_ns(),
            event.correlation_id(),
        )
        resource = event.device_resource_id() & 0xFFFFFFFF
        if kind == layout.CALL_ROW:
            rows.extend((*head, threads.get(resource, resource), number, 0, 0))
        elif kind == layout.SYNC_ROW:
            awaited = "Event" in name and _AWAITED.search(
                getattr(event, "metadata_json", str)()
            )
            rows.extend(
                (
                    *head,
                    event.device_index(),
                    resource,
                    int(awaited[2]) if awaited else -1,
                    0,
                )
            )
            if awaited:  # only before CUPTI 12.9
                rows.extend(
                    (
                        layout.EVENT_ROW,
                        *head[1:3],
                        int(awaited[2]),
                        -1,
                        int(awaited[1]),
                        int(awaited[2]),
                        0,
                    )
                )
        else:
            rows.extend((*head, event.device_index(), resource, number, 0))
    return rows.tobytes(), list(known)


class Kineto(GpuBackend):
    name, holds_cupti = "kineto", True

    def __init__(self, context: GpuContext, may_rest: bool, may_cut: bool) -> None:
        super().__init__(context)
        self._windows, self._may_cut = Windows(may_rest), may_cut
        self._sightings, self._thread = (
            Sightings(context, self._after_sync),
            Background(),
        )
        self._is_open = self._wants_cut = False

    def start(self) -> None:
        check_no_profiler_is_prepared()
        _check_cupti()
        self._open()
        self._sightings.start()

    def _open(self) -> None:
        self._thread.run(torch_internals.start_kineto)
        self._is_open = True
        self._begin_stretch(is_window=True)
        self._windows.open(monotonic_ns())

    def _close(self) -> None:
        had_device = bool(torch_internals.devices_with_context())
        details = {"has_tail": not torch_internals.has_drained()}
        now, self._is_open, self._wants_cut = monotonic_ns(), False, False
        events = self._thread.run(torch_internals.stop_kineto).events()
        if had_device and not events:
            raise Held(
                "torch.profiler gave no records; CUPTI is missing, or another tool holds it"
            )
        self._send("device_rows", *_rows(events, _clock_offset()), details)
        self._end_stretch(now)
        self._windows.close(now, len(events), monotonic_ns() - now)

    def _after_sync(self) -> None:
        """The GPU will have drained by the next line, which makes it a good place for a cut."""
        if self._wants_cut:
            self._context.tracer.recorder.deadline = 0

    def tick(self, now: int) -> None:
        if self._context.activities.backward_callers:
            return
        urge = self._windows.urge(now) if self._is_open and self._may_cut else 0
        self._wants_cut = urge >= 1
        is_due = urge >= PATIENCE or (urge >= 1 and torch_internals.has_drained())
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
        self._sightings.stop()
        if self._is_open:
            self._is_open = False
            self._thread.run(torch_internals.stop_kineto)
            self._send("void")
        self._thread.end()
