"""`events` mode: a CUDA event at each line boundary and before each sync, with no
CUPTI.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from typing import Any, NamedTuple

from syncprof.ipc import backends
from syncprof.ipc.messages import (
    AnnouncedSync,
    EventMarker,
    EventMarkers,
    RecordsDropped,
)
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import GpuBackend, GpuContext, Needs, wait_until
from syncprof.runtime.gpu.gpu_trace import muted
from syncprof.runtime.gpu.sites import Sites
from syncprof.runtime.torch_internals import Unavailable
from syncprof.runtime.tracing.kinds import NEVER
from syncprof.unpatched import RLock, get_ident, monotonic_ns

# On a line this long, asking the allocator for its count costs little.
COUNTED_NS = 1_000_000
ANCHOR_NS = 50_000_000  # the two clocks drift apart by about 1 µs in this time
HARVEST_NS = 1_000_000  # the longest that one tick reads events for
MAX_PROGRAM_EVENTS = 10_000
HARVEST_BATCH = 32  # markers between two readings of the clock
NO_CALLER = -1


class Marker:
    """An event that has not been read yet. EventMarker explains the fields."""

    __slots__ = (
        "event",
        "number",
        "lane",
        "since",
        "before",
        "after",
        "thread",
        "node",
        "blamed",
        "tag",
        "caller",
        "is_main",
        "awaits",
        "sync",
        "allocations",
    )
    number: int
    before: int
    after: int

    def __init__(
        self,
        event: Any,
        lane: Lane,
        since: int,
        thread: int,
        node: int,
        blamed: int,
        tag: str,
    ) -> None:
        self.event = event
        self.lane = lane
        self.since = since
        self.thread = thread
        self.node = node
        self.blamed = blamed
        self.tag = tag
        self.caller = NO_CALLER
        self.is_main = True
        self.awaits: list[int] | None = None
        self.sync: AnnouncedSync | None = None
        self.allocations = 0

    def as_message(self, elapsed_ms: float) -> EventMarker:
        return EventMarker(
            elapsed_ms,
            self.number,
            self.lane.device,
            self.lane.number,
            self.since,
            self.before,
            self.after,
            self.thread,
            self.node,
            self.blamed,
            self.tag,
            self.caller,
            self.is_main,
            self.awaits,
            self.sync,
            self.allocations,
        )


class Lane(NamedTuple):
    """A stream."""

    device: int
    number: int
    stream: Any
    awaits: list[int]  # the markers that it was told to wait for since its own last one


class Events(GpuBackend):
    spec = backends.EVENTS
    boundary_ns = 2500  # a quicker line cannot have launched anything

    def __init__(self, context: GpuContext, needs: Needs) -> None:
        super().__init__(context, needs)
        self._cuda = torch_internals.torch().cuda
        self._activities = context.activities
        self._position = context.tracer.recorder.position
        self._current_device = torch_internals.current_device_reader()
        self._raw_stream = torch_internals.raw_stream_reader()
        self._event_type = torch_internals.plain_event_type()
        self._stream_is_capturing = torch_internals.capture_reader()
        self._sites = Sites(context)
        self._numbers = itertools.count()
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._devices: list[int] = []
        # The one device is only the current one, not yet seen in use.
        self._is_guessed = False
        self._pools: dict[int, list[Any]] = defaultdict(list)
        self._pending: deque[Marker] = deque()
        self._last_read: dict[int, Any] = {}
        self._program_events: dict[int, int] = {}
        self._marked_until: dict[int, int] = {}
        self._order = RLock()
        self._anchors: dict[int, Lane] = {}
        self._allocations: dict[int, int] = defaultdict(int)
        self._freeing: list[Marker] = []
        self._anchor_at = 0
        self._started = 0
        self._reserved = 0
        callbacks: dict[str, Any] = {
            "StreamSynchronization": self._on_stream_sync,
            "DeviceSynchronization": self._on_device_sync,
            "EventSynchronization": self._on_event_sync,
            "EventRecord": self._on_event_record,
            "EventWait": self._on_event_wait,
        }
        if self._cuda.device_count() > 1:
            callbacks["MemoryAllocation"] = lambda _: self._use(self._current_device())
        self._callbacks = {
            name: context.guard(callback) for name, callback in callbacks.items()
        }

    def start(self) -> None:
        try:
            gpu_trace.add_callbacks(self._callbacks)
        except Unavailable as error:
            self._callbacks = {}
            self._context.warn(
                "syncs-unseen", f"{error}, so waits stay on the lines where they happen"
            )
        self._begin_segment()
        self._started = monotonic_ns()
        for device in torch_internals.devices_with_context():
            if not torch_internals.has_native_allocator() or self._cuda.memory_reserved(
                device
            ):
                self._use(device)
        # So that earlier work belongs to no line.
        self._mark_current(0, 0, "start", self._started)

    # Recording

    def _use(self, device: int) -> None:
        if self._is_guessed:
            self._devices = []
            self._is_guessed = False
        if device not in self._devices:
            self._devices = [*self._devices, device]

    def _lane(self, device: int, address: int) -> Lane:
        if (device, address) in self._lanes:
            return self._lanes[device, address]
        # Any stream but a default one may have been met under its own device.
        for (_, known_address), lane in self._lanes.items():
            if address and known_address == address:
                return lane
        if address == self._raw_stream(device):
            stream = self._cuda.current_stream(device)
        elif address:
            stream = self._cuda.ExternalStream(address, device)
        else:
            stream = self._cuda.default_stream(device)
        self._lanes[device, address] = Lane(device, len(self._lanes), stream, [])
        return self._lanes[device, address]

    def _record(
        self, lane: Lane, node: int, blamed: int, tag: str, since: int, thread: int
    ) -> Marker:
        pool = self._pools[lane.device]
        event = pool.pop() if pool else self._event_type(enable_timing=True)
        marker = Marker(event, lane, since, thread, node, blamed, tag)
        with self._order:
            marker.before = monotonic_ns()
            muted(event.record, lane.stream)
            marker.after = monotonic_ns()
            marker.number = next(self._numbers)
            self._pending.append(marker)
        if lane.awaits:
            marker.awaits = lane.awaits.copy()
            lane.awaits.clear()
        if since and marker.before - since > COUNTED_NS:
            count = torch_internals.allocation_count(lane.device)
            marker.allocations = count - self._allocations[lane.device]
            self._allocations[lane.device] = count
        self._marked_until[thread] = marker.after
        return marker

    def _may_record(self) -> bool:
        if self._activities.is_capturing:
            return False
        if not self._devices and not torch_internals.cuda_is_started():
            return False
        return not self._stream_is_capturing()

    def _mark_current(
        self, node: int, blamed: int, tag: str, since: int, *also: Lane
    ) -> list[Marker]:
        """Put a marker on the current stream of each device in use, and on `also`.

        A tensor's device need not be the current one.
        """
        if not self._may_record():
            return []
        devices = self._devices
        current = self._current_device()
        caller = self._activities.backward_caller()
        thread, caller_node = caller or (get_ident(), NO_CALLER)
        is_usual = devices == [current] and since < self._anchor_at and not caller
        since = max(since, self._marked_until.get(thread, self._started))

        # This runs for every line, so the usual case takes a short cut.
        if is_usual:
            lane = self._lanes.get((current, self._raw_stream(current)))
            if lane and (not also or also == (lane,)):
                return [self._record(lane, node, blamed, tag, since, thread)]

        if current not in devices and (self._is_guessed or not devices):
            if current in torch_internals.devices_with_context():
                self._devices = [current]
                self._is_guessed = True
        lanes = [
            self._lane(device, self._raw_stream(device)) for device in self._devices
        ]
        lanes += [lane for lane in also if lane not in lanes]
        markers = [
            self._record(lane, node, blamed, tag, since, thread) for lane in lanes
        ]
        for marker in markers:
            marker.caller = caller_node
            marker.is_main = marker is markers[0]
        if markers and markers[0].after > self._anchor_at:
            self._anchor()
        return markers

    def _mark_here(self, tag: str, *also: Lane) -> list[Marker]:
        node, since = self._position()
        return self._mark_current(node, node, tag, since, *also)

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        # After a mark, little of the line may be left.
        if monotonic_ns() - self._marked_until.get(get_ident(), 0) > self.boundary_ns:
            self._mark_current(previous, node if is_line else previous, "", start)

    def mark(self, tag: str) -> None:
        self._mark_here(tag)

    def _named_lane(self, address: int) -> Lane:
        lane = self._lane(self._current_device(), address)
        self._use(lane.device)
        return lane

    def _announce(
        self, kind: str, site: int, markers: list[Marker], awaited: list[Marker]
    ) -> None:
        if markers:
            markers[-1].sync = AnnouncedSync(
                kind, site, [each.number for each in awaited]
            )

    def _on_stream_sync(self, address: int) -> None:
        lane = self._named_lane(address)
        site = self._sites.here()
        markers = self._mark_here("sync", lane)
        self._announce(
            "stream",
            site,
            markers,
            [marker for marker in markers if marker.lane.number == lane.number],
        )

    def _on_device_sync(self, kind: str = "device") -> list[Marker]:
        device = self._current_device()
        site = self._sites.here()
        self._use(device)
        markers = self._mark_here(
            "sync", *(lane for lane in self._lanes.values() if lane.device == device)
        )
        self._announce(
            kind,
            site,
            markers,
            [marker for marker in markers if marker.lane.device == device],
        )
        return markers

    def _on_event_sync(self, event: int) -> None:
        site = self._sites.here()
        awaited = self._program_events.get(event)
        markers = self._mark_here("sync")
        if markers:
            markers[-1].sync = AnnouncedSync(
                "event", site, [] if awaited is None else [awaited]
            )

    def _on_event_record(self, event: int, address: int) -> None:
        lane = self._named_lane(address)
        for marker in self._mark_here("record", lane):
            if marker.lane.number == lane.number:
                self._program_events.pop(event, None)
                self._program_events[event] = marker.number
        if len(self._program_events) > MAX_PROGRAM_EVENTS:
            del self._program_events[next(iter(self._program_events))]

    def _on_event_wait(self, event: int, address: int) -> None:
        # This comes after the wait was queued, so a marker now would count the wait as
        # work.
        if event in self._program_events and not self._activities.forbids_cuda_calls():
            self._named_lane(address).awaits.append(self._program_events[event])

    def on_empty_cache(self, entering: bool) -> None:
        """Announce its wait for the device, and take that back if it freed nothing."""
        reserved = 0
        if torch_internals.has_native_allocator():
            reserved = self._cuda.memory_reserved()
        if entering:
            self._reserved = reserved
            self._freeing = self._on_device_sync("free") if reserved else []
        elif reserved >= self._reserved:
            for marker in self._freeing:
                marker.sync = None

    def _anchor(self) -> None:
        """Tie the device's clock to the host's, by an event on an idle stream, which is
        reached at once.
        """
        self._anchor_at = monotonic_ns() + ANCHOR_NS
        for device in self._devices:
            if device not in self._anchors:
                self._anchors[device] = Lane(
                    device, -1, self._cuda.Stream(device, priority=-1), []
                )
            self._record(self._anchors[device], 0, 0, "anchor", 0, 0)

    # Reading

    def _read(self, marker: Marker) -> EventMarker:
        """Read the times of markers.

        Times are milliseconds in float32, so only neighbours are subtracted without
        loss.
        """
        device = marker.lane.device
        previous = self._last_read.get(device)
        self._last_read[device] = marker.event
        if previous is None:
            return marker.as_message(0.0)
        elapsed_ms = previous.elapsed_time(marker.event)
        self._pools[device].append(previous)
        return marker.as_message(elapsed_ms)

    def _harvest(self, deadline: int) -> bool:
        """Send the markers up to the first that has not been reached.

        Return whether that was all.
        """
        now = monotonic_ns()
        pending = self._pending
        reached = []
        while pending and pending[0].event.query():
            reached.append(self._read(pending.popleft()))
            if len(reached) % HARVEST_BATCH == 0 and monotonic_ns() > deadline:
                self._context.tracer.recorder.deadline = monotonic_ns() + HARVEST_NS
                break
        if not self._context.client.is_backed_up:
            self._send(EventMarkers(reached, pending[0].before if pending else now))
        elif reached:
            self._send(RecordsDropped(reached[0].since or reached[0].before, now))
        return not pending

    def tick(self, now: int) -> None:
        self._harvest(now + HARVEST_NS)

    def catch_up(self, timeout_s: float) -> None:
        self._mark_here("end")
        self._anchor()
        wait_until(lambda: self._harvest(NEVER), timeout_s)

    def stop(self) -> None:
        if self._callbacks:
            gpu_trace.remove_callbacks(self._callbacks)
        self._end_segment()


class Synchronizing(Events):
    """`sync` mode waits for the GPU after every line: the old way, kept as a
    cross-check.
    """

    spec = backends.SYNC

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        markers = self._mark_current(previous, previous, "", start)
        if markers:
            for device in self._devices:
                muted(self._cuda.synchronize, device)
            self._announce("profiler", 0, markers, markers)
