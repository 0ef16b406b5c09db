"""Timed CUDA events, put on the host's clock and paired into brackets, until they have been settled."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from syncprof.analysis.brackets import Brackets, Lane, Marker
from syncprof.collector.catalog import Catalog
from syncprof.collector.host_log import HostLog
from syncprof.model import timeline as tl
from syncprof.model.timeline import Timeline

LATE_ANCHOR_NS = 100_000  # an offset this far below an anchor's came from a busy GPU
RACED_SHARE, RACED_NS = 0.05, 5_000_000
REMEMBERED = 20_000  # markers that a later one may wait for
_WAITS = {
    "stream": tl.ON_STREAM,
    "device": tl.ON_DEVICE,
    "event": tl.ON_EVENT,
    "free": tl.ON_FREE,
    "profiler": tl.ON_PROFILER,
}


class DeviceClock:
    """Puts one device's events on the host's clock. No event is reached before it was recorded."""

    def __init__(self) -> None:
        self._time, self._offset = 0.0, -math.inf
        self._stretch: list[tuple[Marker, float]] = []  # since the last anchor

    def add(self, marker: Marker, elapsed_ms: float) -> None:
        self._time += elapsed_ms * 1e6
        if marker.tag == "anchor":
            if self._offset > marker.before - self._time - LATE_ANCHOR_NS:
                self.settle()
            self._offset = marker.before - self._time
        self._offset = max(self._offset, marker.before - self._time)
        self._stretch.append((marker, self._time))

    def settle(self) -> None:
        for marker, time in self._stretch:
            marker.reached = int(time + self._offset)
        self._stretch = []


class EventLog:
    def __init__(self, catalog: Catalog, host: HostLog) -> None:
        self._catalog, self._host = catalog, host
        self._brackets = Brackets(catalog.statement_of, catalog.sites)
        self._clocks: dict[int, DeviceClock] = defaultdict(DeviceClock)
        self._lanes: dict[int, Lane] = {}
        self._known: dict[int, Marker] = {}
        self._unread: list[list[Any]] = []
        self.complete_until = self.dropped = 0

    def __len__(self) -> int:
        return 4 * len(self._brackets)  # an object takes the memory of several rows

    @property
    def is_raced(self) -> bool:
        return self._brackets.raced_ns > max(
            RACED_SHARE * self._brackets.total_ns, RACED_NS
        )

    def add(self, markers: list[list[Any]], complete_until: int) -> None:
        self._unread += markers
        self.complete_until = complete_until

    def read(self) -> None:
        """Once the nodes that the markers name are known."""
        catalog, known, done = self._catalog, self._known, []
        for (
            elapsed,
            number,
            device,
            lane,
            since,
            before,
            after,
            thread,
            node,
            blamed,
            tag,
            caller,
            *rest,
        ) in self._unread:
            is_main, awaits, sync, allocations = rest
            if lane not in self._lanes:
                self._lanes[lane] = Lane(device, lane)
            stack, blamed = catalog.stack_of(node), catalog.stack_of(blamed)
            if caller >= 0:
                stack = blamed = catalog.stacks.graft(catalog.stack_of(caller), stack)
            marker = known[number] = Marker(
                self._lanes[lane],
                since,
                before,
                after,
                thread & 0xFFFFFFFF,
                stack,
                blamed,
                tag,
            )
            marker.is_main, marker.allocations = is_main, allocations
            marker.awaits = awaits and [
                known[other] for other in awaits if other in known
            ]
            if sync:
                marker.sync = (
                    _WAITS[sync[0]],
                    catalog.site_row(sync[1]),
                    [known[other] for other in sync[2] if other in known],
                )
            self._clocks[device].add(marker, elapsed)
            done += [marker] * (tag != "anchor")
        for clock in self._clocks.values():
            clock.settle()
        for marker in done:
            self._brackets.add(marker)
        self._unread = []
        if len(known) > 2 * REMEMBERED:
            newest = max(known)
            self._known = {
                n: marker
                for n, marker in known.items()
                if newest - n < (REMEMBERED if marker.tag == "record" else 100)
            }

    def settled_until(self, now: int) -> int:
        return (
            self.complete_until - 200_000_000
        )  # a marker speaks of the line before it

    def context_from(self, time: int) -> int:
        return time

    def forget_before(self, time: int) -> None:
        self._brackets.forget_before(time)

    def fill(
        self, timeline: Timeline, details: dict[str, Any], stretch_start: int
    ) -> None:
        self._host.name_autograd_threads(timeline)
        self._brackets.fill(timeline)
        timeline.sites = self._catalog.sites
