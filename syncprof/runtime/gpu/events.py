"""`events` mode: a CUDA event at each line boundary and before each sync, with no CUPTI."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from typing import Any, NamedTuple

from syncprof.runtime import torch_internals
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import GpuBackend, GpuContext, wait_until
from syncprof.runtime.gpu.gpu_trace import muted
from syncprof.runtime.gpu.sites import Sites
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import RLock, get_ident, monotonic_ns

COUNTED_NS = (
    1_000_000  # on a line this long, asking the allocator for its count costs little
)
ANCHOR_NS = 50_000_000  # the two clocks drift apart by about 1 µs in this time
HARVEST_NS = 1_000_000  # the longest that one tick reads events for
MAX_PROGRAM_EVENTS = 10_000

# A marker is a list, since there are many. analysis/brackets.py explains it.
Marker = list[Any]
(
    ELAPSED,
    NUMBER,
    DEVICE,
    LANE,
    SINCE,
    BEFORE,
    AFTER,
    THREAD,
    NODE,
    BLAMED,
    TAG,
    CALLER,
    IS_MAIN,
    AWAITS,
    SYNC,
    ALLOCATIONS,
) = range(16)
EVENT = ELAPSED  # until it has been read


class Lane(NamedTuple):
    """A stream."""

    device: int
    number: int
    stream: Any
    awaits: list[int]  # the markers that it was told to wait for since its own last one


class Events(GpuBackend):
    name = "events"
    boundary_ns = 2500  # a quicker line cannot have launched anything

    def __init__(self, context: GpuContext) -> None:
        super().__init__(context)
        self._cuda, self._activities = torch_internals.torch().cuda, context.activities
        self._position = context.tracer.recorder.position
        self._current_device = torch_internals.current_device_reader()
        self._raw_stream = torch_internals.raw_stream_reader()
        self._event_type = torch_internals.plain_event_type()
        self._stream_is_capturing = torch_internals.capture_reader()
        self._sites, self._numbers = Sites(context), itertools.count()
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._devices: list[int] = []
        self._is_guessed = (
            False  # the one device is only the current one, not yet seen in use
        )
        self._pools: dict[int, list[Any]] = defaultdict(list)
        self._pending: deque[Marker] = deque()
        self._last_read: dict[int, Any] = {}
        self._program_events: dict[int, int] = {}
        self._marked_until: dict[int, int] = {}
        self._order = RLock()
        self._anchors: dict[int, Lane] = {}
        self._allocations: dict[int, int] = defaultdict(int)
        self._freeing: list[Marker] = []
        self._anchor_at = self._started = self._reserved = 0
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
        self._begin_stretch()
        self._started = monotonic_ns()
        for device in torch_internals.devices_with_context():
            if not torch_internals.has_native_allocator() or self._cuda.memory_reserved(
                device
            ):
                self._use(device)
        self._mark_current(
            0, 0, "start", self._started
        )  # so that earlier work belongs to no line

    # Recording

    def _use(self, device: int) -> None:
        if self._is_guessed:
            self._devices, self._is_guessed = [], False
        if device not in self._devices:
            self._devices = [*self._devices, device]

    def _lane(self, device: int, address: int) -> Lane:
        lane = self._lanes.get((device, address))
        if lane is None:
            lane = next(
                (
                    lane
                    for (_, other), lane in self._lanes.items()
                    if address and other == address
                ),
                None,
            )
        if lane is None:
            is_current = address == self._raw_stream(device)
            stream = (
                self._cuda.current_stream(device)
                if is_current
                else self._cuda.default_stream(device)
            )
            if address and not is_current:
                stream = self._cuda.ExternalStream(address, device)
            lane = self._lanes[device, address] = Lane(
                device, len(self._lanes), stream, []
            )
        return lane

    def _record(
        self, lane: Lane, node: int, blamed: int, tag: str, since: int, thread: int
    ) -> Marker:
        device, number, stream, awaits = lane
        pool = self._pools[device]
        event = pool.pop() if pool else self._event_type(enable_timing=True)
        with self._order:
            before = monotonic_ns()
            muted(event.record, stream)
            after = monotonic_ns()
            marker = [
                event,
                next(self._numbers),
                device,
                number,
                since,
                before,
                after,
                thread,
                node,
                blamed,
                tag,
                -1,
                True,
                None,
                None,
                0,
            ]
            self._pending.append(marker)
        if awaits:
            marker[AWAITS] = awaits[:]
            awaits.clear()
        if since and before - since > COUNTED_NS:
            known, self._allocations[device] = (
                self._allocations[device],
                torch_internals.allocation_count(device),
            )
            marker[ALLOCATIONS] = self._allocations[device] - known
        self._marked_until[thread] = after
        return marker

    def _mark_current(
        self, node: int, blamed: int, tag: str, since: int, *also: Lane
    ) -> list[Marker]:
        """Close the brackets of each used device's current stream. A tensor's device need not be the current one."""
        devices, activities, thread = self._devices, self._activities, get_ident()
        if (
            activities.is_capturing
            or not (devices or torch_internals.cuda_is_started())
            or self._stream_is_capturing()
        ):
            return []
        current = self._current_device()
        # This runs for every line, so the usual case takes a short cut.
        if (
            devices == [current]
            and since < self._anchor_at
            and not activities.backward_caller()
        ):
            lane = self._lanes.get((current, self._raw_stream(current)))
            if lane and (not also or also == (lane,)):
                return [
                    self._record(
                        lane,
                        node,
                        blamed,
                        tag,
                        max(since, self._marked_until.get(thread, self._started)),
                        thread,
                    )
                ]
        if current not in devices and (self._is_guessed or not devices):
            if current in torch_internals.devices_with_context():
                self._devices, self._is_guessed = [current], True
        lanes = [
            self._lane(device, self._raw_stream(device)) for device in self._devices
        ]
        lanes += [lane for lane in also if lane not in lanes]
        thread, caller = activities.backward_caller() or (thread, -1)
        since = max(since, self._marked_until.get(thread, self._started))
        markers = [
            self._record(lane, node, blamed, tag, since, thread) for lane in lanes
        ]
        for marker in markers:
            marker[CALLER], marker[IS_MAIN] = caller, marker is markers[0]
        if markers and markers[0][AFTER] > self._anchor_at:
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
            markers[-1][SYNC] = kind, site, [marker[NUMBER] for marker in awaited]

    def _on_stream_sync(self, address: int) -> None:
        lane, site = self._named_lane(address), self._sites.here()
        markers = self._mark_here("sync", lane)
        self._announce(
            "stream",
            site,
            markers,
            [marker for marker in markers if marker[LANE] == lane.number],
        )

    def _on_device_sync(self, kind: str = "device") -> list[Marker]:
        device, site = self._current_device(), self._sites.here()
        self._use(device)
        markers = self._mark_here(
            "sync", *(lane for lane in self._lanes.values() if lane.device == device)
        )
        self._announce(
            kind,
            site,
            markers,
            [marker for marker in markers if marker[DEVICE] == device],
        )
        return markers

    def _on_event_sync(self, event: int) -> None:
        site, awaited = self._sites.here(), self._program_events.get(event)
        if markers := self._mark_here("sync"):
            markers[-1][SYNC] = "event", site, [] if awaited is None else [awaited]

    def _on_event_record(self, event: int, address: int) -> None:
        lane = self._named_lane(address)
        for marker in self._mark_here("record", lane):
            if marker[LANE] == lane.number:
                self._program_events.pop(event, None)
                self._program_events[event] = marker[NUMBER]
        if len(self._program_events) > MAX_PROGRAM_EVENTS:
            del self._program_events[next(iter(self._program_events))]

    def _on_event_wait(self, event: int, address: int) -> None:
        # This comes after the wait was queued, so a marker now would count the wait as work.
        if event in self._program_events and not self._activities.forbids_cuda_calls():
            self._named_lane(address).awaits.append(self._program_events[event])

    def on_empty_cache(self, entering: bool) -> None:
        """It waits for the device only if it has something to free."""
        reserved = (
            self._cuda.memory_reserved()
            if torch_internals.has_native_allocator()
            else 0
        )
        if entering:
            self._reserved, self._freeing = (
                reserved,
                self._on_device_sync("free") if reserved else [],
            )
        elif reserved >= self._reserved:
            for marker in self._freeing:
                marker[SYNC] = None

    def _anchor(self) -> None:
        """An event on an idle stream is reached at once, which ties the device's clock to the host's."""
        self._anchor_at = monotonic_ns() + ANCHOR_NS
        for device in self._devices:
            if device not in self._anchors:
                self._anchors[device] = Lane(
                    device, -1, self._cuda.Stream(device, priority=-1), []
                )
            self._record(self._anchors[device], 0, 0, "anchor", 0, 0)

    # Reading

    def _harvest(self, deadline: int) -> bool:
        """Send the markers that have been reached, up to the first that has not. Says whether none is left."""
        done, pending, last_read, now = (
            [],
            self._pending,
            self._last_read,
            monotonic_ns(),
        )
        while pending and pending[0][EVENT].query():
            marker = pending.popleft()
            event, device = marker[EVENT], marker[DEVICE]
            last, last_read[device] = last_read.get(device), event
            # Milliseconds in float32: only neighbours can be subtracted without loss.
            marker[ELAPSED] = 0.0 if last is None else last.elapsed_time(event)
            if last is not None:
                self._pools[device].append(last)
            done.append(marker)
            if not len(done) % 32 and monotonic_ns() > deadline:
                self._context.tracer.recorder.deadline = monotonic_ns() + HARVEST_NS
                break
        if self._context.client.is_backed_up:
            self._send(
                "dropped", done[0][SINCE] or done[0][BEFORE], now
            ) if done else None
        else:
            self._send("markers", done, pending[0][BEFORE] if pending else now)
        return not pending

    def tick(self, now: int) -> None:
        self._harvest(now + HARVEST_NS)

    def catch_up(self, timeout_s: float) -> None:
        self._mark_here("end")
        self._anchor()
        wait_until(lambda: self._harvest(2**62), timeout_s)

    def stop(self) -> None:
        if self._callbacks:
            gpu_trace.remove_callbacks(self._callbacks)
        self._end_stretch()


class Synchronizing(Events):
    """`sync` mode waits for the GPU after every line: the old way, kept as a cross-check."""

    name = "sync"

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        if markers := self._mark_current(previous, previous, "", start):
            for device in self._devices:
                muted(self._cuda.synchronize, device)
            markers[-1][SYNC] = "profiler", 0, [marker[NUMBER] for marker in markers]
