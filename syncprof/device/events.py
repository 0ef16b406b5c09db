"""`events` mode: a CUDA event at each line boundary and before each sync, with no torch.profiler."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from threading import RLock, get_ident
from time import monotonic_ns
from typing import Any

from syncprof import timeline as tl
from syncprof.analysis.brackets import Brackets, Lane, Marker
from syncprof.device import gpu_trace, torch_private
from syncprof.device.base import Host, Reading
from syncprof.device.sites import Sites
from syncprof.device.torch_private import Unavailable
from syncprof.timeline import NONE, Timeline

FOLD_NS = 2_000_000_000
FOLD_MARKERS = 16_000
LATE_ANCHOR_NS = 100_000  # an offset this far below an anchor's came from a busy GPU
RACED_SHARE, RACED_NS = 0.05, 5_000_000
COUNTED_NS = 1_000_000  # on a line this long, asking the allocator for its count costs little
ANCHOR_NS = 50_000_000  # the two clocks drift apart by about 1 µs in this time


class DeviceClock:
    """Puts one device's events on the host's clock. No event is reached before it was recorded."""

    def __init__(self) -> None:
        self._last: Any = None
        self._time = 0.0
        self._offset = -math.inf
        self._stretch: list[tuple[Marker, float]] = []  # since the last anchor

    def add(self, marker: Marker, pool: list[Any]) -> None:
        if self._last is not None:
            # Milliseconds in float32: only neighbours can be subtracted without loss.
            self._time += self._last.elapsed_time(marker.event) * 1e6
            pool.append(self._last)
        self._last, marker.event = marker.event, None
        if marker.tag == "anchor" and self._offset > marker.before - self._time - LATE_ANCHOR_NS:
            self.settle()
        if marker.tag == "anchor":
            self._offset = marker.before - self._time
        self._offset = max(self._offset, marker.before - self._time)
        self._stretch.append((marker, self._time))

    def settle(self) -> None:
        for marker, time in self._stretch:
            marker.reached = int(time + self._offset)
        self._stretch = []


class EventsMode:
    name = "events"
    is_resting = wants_drained_gpu = False
    boundary_ns = 2500  # a quicker line cannot have launched anything

    def __init__(self, host: Host) -> None:
        self._host, self._cuda = host, torch_private.torch().cuda
        self._current_device = torch_private.current_device_reader()
        self._raw_stream = torch_private.raw_stream_reader()
        self._event_type = torch_private.plain_event_type()
        self._probes, self._stream_is_capturing = host.probes, self._cuda.is_current_stream_capturing
        self._sites = Sites()
        self._brackets = Brackets(host.stack_of, host.statement_of, self._sites.described)
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._devices: list[int] = []
        self._is_guessed = False  # the one device is only the current one, not yet seen in use
        self._pools: dict[int, list[Any]] = defaultdict(list)
        self._pending: deque[Marker] = deque()
        self._program_events: dict[int, Marker] = {}
        self._marked_until: dict[int, int] = {}
        self._recording: set[int] = set()  # threads inside a call of ours, which torch reports too
        self._order = RLock()
        self._anchors: dict[int, Lane] = {}
        self._clocks: dict[int, DeviceClock] = defaultdict(DeviceClock)
        self._allocations: dict[int, int] = defaultdict(int)
        self._freeing: list[Marker] = []
        self._anchor_at = self._fold_at = self._fold_count = self._started = self._reserved = 0
        callbacks: dict[str, Any] = {
            "StreamSynchronization": self._on_stream_sync,
            "DeviceSynchronization": self._on_device_sync,
            "EventSynchronization": self._on_event_sync,
            "EventRecord": self._on_event_record,
            "EventWait": self._on_event_wait,
        }
        if self._cuda.device_count() > 1:
            callbacks["MemoryAllocation"] = lambda _: self._use(self._current_device())
        self._callbacks = {name: self._unless_ours(callback) for name, callback in callbacks.items()}

    def _unless_ours(self, callback: Any) -> Any:
        guarded, recording = self._host.guarded(callback), self._recording

        def unless_ours(*arguments: int) -> None:
            if get_ident() not in recording:
                guarded(*arguments)

        return unless_ours

    def start(self) -> None:
        try:
            gpu_trace.add_callbacks(self._callbacks)
        except Unavailable as error:
            self._callbacks = {}
            self._host.warn("syncs-unseen", f"{error}, so waits stay on the lines where they happen")
        self._started = monotonic_ns()
        self.carry_on()
        if torch_private.cuda_is_started():
            for device in torch_private.devices_with_context():
                if self._cuda.memory_reserved(device):
                    self._use(device)
            self._mark_current(0, 0, "start", self._started)  # so that earlier work belongs to no line

    # Recording

    def _use(self, device: int) -> None:
        if self._is_guessed:
            self._devices, self._is_guessed = [], False
        if device not in self._devices:
            self._devices = [*self._devices, device]

    def _lane(self, device: int, address: int) -> Lane:
        lane = self._lanes.get((device, address))
        if lane is None:
            lane = next((lane for (_, other), lane in self._lanes.items() if address and other == address), None)
        if lane is None:
            is_current = address == self._raw_stream(device)
            stream = self._cuda.current_stream(device) if is_current else self._cuda.default_stream(device)
            if address and not is_current:
                stream = self._cuda.ExternalStream(address, device)
            lane = self._lanes[device, address] = Lane(device, len(self._lanes), stream)
        return lane

    def _record(self, lane: Lane, node: int, blamed: int, tag: str, since: int) -> Marker:
        thread, pool = get_ident(), self._pools[lane.device]
        event = pool.pop() if pool else self._event_type(enable_timing=True)
        self._recording.add(thread)
        try:
            with self._order:
                before = monotonic_ns()
                event.record(lane.stream)
                marker = Marker(event, lane, since, before, monotonic_ns(), thread, node, blamed, tag)
                if lane.awaits:
                    marker.awaits, lane.awaits = lane.awaits, []
                if since and before - since > COUNTED_NS:
                    marker.allocations = self._count_allocations(lane.device)
                self._pending.append(marker)
        finally:
            self._recording.discard(thread)
        return marker

    def _count_allocations(self, device: int) -> int:
        """Since the last count."""
        before, self._allocations[device] = self._allocations[device], torch_private.allocation_count(device)
        return self._allocations[device] - before

    def _mark_current(self, node: int, blamed: int, tag: str, since: int, *also: Lane) -> list[Marker]:
        """Close the brackets of each used device's current stream. A tensor's device need not be the current one."""
        if not torch_private.cuda_is_started() or self._host.is_capturing():
            return []
        current = self._current_device()
        if current not in self._devices and (self._is_guessed or not self._devices):
            if current in torch_private.devices_with_context():
                self._devices, self._is_guessed = [current], True
        lanes = [self._lane(device, self._raw_stream(device)) for device in self._devices]
        lanes += [lane for lane in also if lane not in lanes]
        thread, stack = get_ident(), NONE
        if caller := self._host.backward_caller():
            thread, stack = (
                caller[0],
                self._host.stacks.graft(self._host.stack_of(caller[1]), self._host.stack_of(node)),
            )
            node = blamed = node or caller[1]
        since = max(since, self._marked_until.get(thread, self._started))
        markers = [self._record(lane, node, blamed, tag, since) for lane in lanes]
        for marker in markers:
            marker.thread, marker.stack, marker.is_main = thread, stack, marker is markers[0]
            self._marked_until[thread] = marker.after
        if markers and markers[0].after > self._anchor_at:
            self._anchor()
        return markers

    def _mark_here(self, tag: str, *also: Lane) -> list[Marker]:
        node, since = self._host.recorder.current_node(), self._host.recorder.line_start()
        return self._mark_current(node, node, tag, since, *also)

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        blamed, devices = node if is_line else previous, self._devices
        # This runs for every line, so the usual case takes a short cut.
        if (
            len(devices) == 1
            and start < self._anchor_at
            and not (self._probes.is_capturing or self._probes.backward_callers)
        ):
            lane = self._lanes.get((devices[0], self._raw_stream(devices[0])))
            if lane and self._current_device() == devices[0] and not self._stream_is_capturing():
                thread = get_ident()
                since = max(start, self._marked_until.get(thread, self._started))
                self._marked_until[thread] = self._record(lane, previous, blamed, "", since).after
                return
        self._mark_current(previous, blamed, "", start)

    def mark(self, tag: str) -> None:
        self._mark_here(tag)

    def _named_lane(self, address: int) -> Lane:
        lane = self._lane(self._current_device(), address)
        self._use(lane.device)
        return lane

    def _announce(self, kind: int, markers: list[Marker], awaited: list[Marker]) -> None:
        if markers:
            markers[-1].sync = kind, self._sites.here(), awaited
        if self.is_due(monotonic_ns()):
            self._host.after_sync()

    def _on_stream_sync(self, address: int) -> None:
        lane = self._named_lane(address)
        markers = self._mark_here("sync", lane)
        self._announce(tl.ON_STREAM, markers, [marker for marker in markers if marker.lane is lane])

    def _on_device_sync(self, kind: int = tl.ON_DEVICE) -> list[Marker]:
        device = self._current_device()
        self._use(device)
        markers = self._mark_here("sync", *(lane for lane in self._lanes.values() if lane.device == device))
        self._announce(kind, markers, [marker for marker in markers if marker.lane.device == device])
        return markers

    def _on_event_sync(self, event: int) -> None:
        awaited = self._program_events.get(event)
        self._announce(tl.ON_EVENT, self._mark_here("sync"), [awaited] if awaited else [])

    def _on_event_record(self, event: int, address: int) -> None:
        lane = self._named_lane(address)
        for marker in self._mark_here("record", lane):
            if marker.lane is lane:
                self._program_events[event] = marker

    def _on_event_wait(self, event: int, address: int) -> None:
        # This comes after the wait was queued, so a marker now would count the wait as work.
        if event in self._program_events and not self._host.is_capturing():
            self._named_lane(address).awaits.append(self._program_events[event])

    def on_empty_cache(self, entering: bool) -> None:
        """It waits for the device only if it has something to free."""
        if entering:
            self._reserved = self._cuda.memory_reserved()
            self._freeing = self._on_device_sync(tl.ON_FREE) if self._reserved else []
        elif self._cuda.memory_reserved() >= self._reserved:
            for marker in self._freeing:
                marker.sync = None

    # Reading

    def is_due(self, now: int) -> bool:
        return now >= self._fold_at or len(self._pending) >= self._fold_count

    def carry_on(self) -> None:
        self._fold_at, self._fold_count = monotonic_ns() + FOLD_NS, len(self._pending) + FOLD_MARKERS

    def _finish(self) -> None:
        self._mark_here("end")
        self._anchor()
        if self._callbacks:
            gpu_trace.remove_callbacks(self._callbacks)
        for device in {lane.device for lane in self._lanes.values()}:
            self._cuda.synchronize(device)

    def _anchor(self) -> None:
        """An event on an idle stream is reached at once, which ties the device's clock to the host's."""
        self._anchor_at = monotonic_ns() + ANCHOR_NS
        for device in self._devices:
            if device not in self._anchors:
                self._anchors[device] = Lane(device, NONE, self._cuda.Stream(device, priority=-1))
            self._record(self._anchors[device], 0, 0, "anchor", 0)

    def _harvest(self) -> list[Marker]:
        """The markers that have been reached, up to the first that has not, with their times set."""
        done: list[Marker] = []
        while self._pending and self._pending[0].event.query():
            marker = self._pending.popleft()
            self._clocks[marker.lane.device].add(marker, self._pools[marker.lane.device])
            if marker.tag != "anchor":
                done.append(marker)
        for clock in self._clocks.values():
            clock.settle()
        return done

    def cut(self, now: int, is_last: bool) -> tuple[int, Reading | None]:
        if is_last:
            self._finish()
        drained_at = monotonic_ns() if is_last else 0
        done = self._harvest()
        waiting = next((marker for marker in list(self._pending) if marker.tag != "anchor"), None)
        end = min(waiting.before - 1, now) if waiting else now

        def read(timeline: Timeline) -> None:
            for marker in done:
                self._brackets.add(marker)
            self._brackets.fill(timeline)
            if self._brackets.raced_ns > max(RACED_SHARE * self._brackets.total_ns, RACED_NS):
                self._host.warn(
                    "stream-shared", "threads launch on one stream at once, so events may mix up their work"
                )
            timeline.sites, timeline.drained_at = self._sites.described(), drained_at
            while self._brackets.stalled_nodes:
                self._host.recorder.add_time(*self._brackets.stalled_nodes.popitem())

        return end, read


class SyncMode(EventsMode):
    """Waits for the GPU after every line: the old way, kept as a cross-check."""

    name = "sync"

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        markers = self._mark_current(previous, previous, "", start)
        if not markers:
            return
        markers[-1].sync = tl.ON_PROFILER, NONE, markers
        self._recording.add(get_ident())
        try:
            for device in self._devices:
                self._cuda.synchronize(device)
        finally:
            self._recording.discard(get_ident())
        self._host.recorder.add_time(previous, monotonic_ns() - markers[-1].after)
