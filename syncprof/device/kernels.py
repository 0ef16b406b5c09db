"""`kernels` mode: torch.profiler's CUDA activity records, joined to the line timeline."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from syncprof import timeline as tl
from syncprof.analysis.join import join
from syncprof.device import gpu_trace, kineto, torch_private
from syncprof.device.base import Host, Reading
from syncprof.device.sites import Sites
from syncprof.device.torch_private import Unavailable
from syncprof.device.windows import PATIENCE, Windows
from syncprof.timeline import NONE, Timeline, Work

POLL_NS = 50_000_000  # between looks at the allocator's count
NEW_PHASE_TICKS = 3  # fewer may be a line that runs once


class KernelsMode:
    boundary_ns = -1

    def __init__(self, host: Host, samples: bool, operators: bool, cuda: bool = True) -> None:
        self.name = "kernels" if cuda else "off"
        self._host, self._operators, self._cuda = host, operators, cuda
        self._windows = Windows(samples)
        self._sites, self._sightings = Sites(), array("q")
        sighted = host.guarded(self._sight_sync)
        self._callbacks = {f"{kind}Synchronization": sighted for kind in ("Stream", "Device", "Event")} if cuda else {}
        self._owner = threading.get_ident()
        self._marks: list[kineto.Mark] = []
        self._started_busy = self._is_verified = self.wants_drained_gpu = self.is_resting = False
        self._allocations_before = self._allocations = self._polled_at = self._ticks_on_new_lines = 0
        self._clock_offset = (0, 0)

    def _on_profiler_thread(self, job: Callable[[], Any]) -> Any:
        """The profiler must stop in the thread that started it, and sees only that one's operators."""
        return job() if self._operators else self._host.in_background(job)

    def _try_a_recording(self) -> None:
        """Better to fall back now than after a window of nothing. It needs a device that is in use."""
        if devices := self._devices():
            self._on_profiler_thread(torch_private.prepare_kineto(True, False))
            cuda = torch_private.torch().cuda
            with cuda.device(devices[0]):
                cuda.current_stream().query()
                cuda.Event().record()
            if not self._on_profiler_thread(torch_private.stop_kineto).events():
                raise kineto.NoRecords("CUPTI gave no records; it is missing, or another tool holds it")

    def start(self) -> None:
        if self._cuda and not self._is_verified:
            kineto.check_cupti()
            self._try_a_recording()
            self._is_verified = True
        self._owner = threading.get_ident()
        self._on_profiler_thread(torch_private.prepare_kineto(self._cuda, self._operators))
        self._marks, self._sightings = [], array("q")
        self._clock_offset = kineto.clock_offset()
        if self._cuda and torch_private.cuda_is_started():
            self._started_busy = not self._has_drained()
            self._allocations_before = self._allocations = self._count_allocations()
        try:
            if self._callbacks:
                gpu_trace.add_callbacks(self._callbacks)
        except Unavailable:
            self._callbacks = {}  # syncs are still found, but not their sites inside libraries
        self._windows.open(time.monotonic_ns())

    def _sight_sync(self, *_: object) -> None:
        self._sightings.extend((time.monotonic_ns(), threading.get_ident(), self._sites.here()))
        if self.wants_drained_gpu:
            self._host.after_sync()

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        """Lines are joined to records by time, afterwards."""

    def mark(self, tag: str) -> None:
        """The records name their streams."""

    def on_empty_cache(self, entering: bool) -> None:
        """The records show frees."""

    def _devices(self) -> list[int]:
        return torch_private.devices_with_context() if self._cuda and torch_private.cuda_is_started() else []

    def _count_allocations(self) -> int:
        return sum(map(torch_private.allocation_count, self._devices()))

    def _has_drained(self) -> bool:
        cuda = torch_private.torch().cuda
        return all(cuda.current_stream(n).query() and cuda.default_stream(n).query() for n in self._devices())

    @property
    def _records_at_least(self) -> int:
        """Most operators allocate once, and leave a call and a kernel."""
        return (self._allocations - self._allocations_before) * (2 + 4 * self._operators)

    def _look_for_new_lines(self, now: int) -> None:
        """A gap can be scaled only from the same lines, so a new phase, such as validation, needs a window."""
        stack = self._host.stack_of(self._host.recorder.current_node())
        is_new = stack != 0 and stack not in self._host.recorded_stacks
        self._ticks_on_new_lines = (self._ticks_on_new_lines + 1) * is_new
        if self._ticks_on_new_lines >= NEW_PHASE_TICKS and self._windows.hurry(now):
            self._ticks_on_new_lines = 0

    def is_due(self, now: int) -> bool:
        if self._operators and self._windows.is_open and threading.get_ident() != self._owner:
            return False
        if self._windows.is_open and now - self._polled_at > POLL_NS:
            self._polled_at, self._allocations = now, self._count_allocations()
        if not self._windows.is_open:
            self._look_for_new_lines(now)
        urge = self._windows.urge(now, self._records_at_least)
        self.wants_drained_gpu = urge >= 1
        return urge >= PATIENCE or (urge >= 1 and self._has_drained())

    def _drain(self) -> None:
        """Unfinished work has no record. These calls also tie the records' clock to ours."""
        for device in self._devices():
            before = time.monotonic_ns()
            torch_private.torch().cuda.synchronize(device)
            self._marks.append(kineto.Mark(before, time.monotonic_ns()))

    def cut(self, now: int, is_last: bool) -> tuple[int, Reading | None]:
        self.wants_drained_gpu = self.is_resting = False
        if not self._windows.is_open:
            if not is_last:
                self._drain()
            return now, None
        if self._callbacks:
            gpu_trace.remove_callbacks(self._callbacks)
        try:
            self._drain()
        except RuntimeError as error:  # a device-side assert, say: what finished before it is on record
            self._host.warn("gpu-failed", f"the GPU did not finish its work: {str(error).splitlines()[0]}")
        self.is_resting = self._windows.close(now, self._records_at_least) and not is_last
        drained_at, offsets = time.monotonic_ns(), (self._clock_offset, kineto.clock_offset())
        result: Future[Any] = Future()

        def stop() -> None:
            try:
                result.set_result(torch_private.stop_kineto())
            except RuntimeError as error:
                result.set_exception(error)

        # Stopping is most of the cost, and releases the GIL, so the program need not wait for it.
        stop() if self._operators else self._host.in_background(stop, False)
        marks, sightings, started_busy = self._marks, self._sightings, self._started_busy

        def read(timeline: Timeline) -> None:
            self._windows.learn(kineto.read(result.result(), timeline, offsets, marks))
            timeline.drained_at = drained_at
            if started_busy:
                _add_unseen_work(timeline)
            threads = join(timeline, self._host.stacks)
            self._add_sites(timeline, threads, np.array(sightings, np.int64).reshape(-1, 3))

        return now, read

    def carry_on(self) -> None:
        if not self.is_resting:
            self.start()

    def _add_sites(self, timeline: Timeline, threads: tl.Ints, sightings: tl.Ints) -> None:
        waits, work = timeline.waits, timeline.work
        is_announced = waits.kind <= tl.ON_UPLOAD
        for thread, rows in tl.groups(sightings[:, 1]).items():
            own = np.flatnonzero((threads == thread) & is_announced)
            times, sites = sightings[rows, 0], sightings[rows, 2]
            # The callback comes before the sync call, and for a copy, before or between its two calls.
            latest = np.searchsorted(times, np.maximum(waits.called[own], waits.returned[own] - 1000), "right") - 1
            is_near = (latest >= 0) & (np.diff(latest, prepend=-1) > 0)
            waits.site[own[is_near]] = sites[latest[is_near]]
        timeline.sites = self._sites.described()
        # x[mask] and x[scalar] look alike, but only a mask is counted by a kernel just before the copy.
        counts = np.array(["DeviceReduce" in text or "flag_kernel" in text for text in timeline.names.texts] + [False])
        reads = np.flatnonzero((waits.kind == tl.ON_DOWNLOAD) & (waits.target > 0) & (waits.site != NONE))
        counter = waits.target[reads] - 1
        counted = reads[counts[work.name[counter]] & (work.stack[counter] == waits.stack[reads])]
        for index in np.unique(waits.site[counted]).tolist():
            timeline.sites[index] = timeline.sites[index]._replace(hints=timeline.sites[index].hints + ";counted")


def _add_unseen_work(timeline: Timeline) -> None:
    """Stand in for what was pending when recording began, so that waits for it go outside."""
    work, calls = timeline.work, timeline.calls
    syncs = calls.take(np.isin(calls.kind, (tl.STREAM_SYNC, tl.DEVICE_SYNC, tl.EVENT_SYNC)))
    end, device, stream = timeline.drained_at, 0, 0
    if len(work):
        first = int(np.argmin(work.correlation))
        end, device, stream = int(work.start[first]), int(work.device[first]), int(work.stream[first])
    if len(syncs) and syncs.end.min() < end:
        first = int(np.argmin(syncs.end))
        end, device = int(syncs.end[first]), max(int(syncs.device[first]), 0)
        stream = int(syncs.stream[first]) if syncs.stream[first] != NONE else stream
    unseen = Work.of(start=[timeline.start], end=max(end, timeline.start), device=device, stream=stream, kind=tl.UNSEEN)
    timeline.work = Work.concatenate([unseen, work])
