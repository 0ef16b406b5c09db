"""Which backend recorded the GPU when, and the gaps in which none did or records were
dropped.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.event_log import EventLog
from syncprof.collector.ingest.kernel_log import KernelLog, WindowLog
from syncprof.collector.ingest.line_log import LineLog
from syncprof.collector.ingest.session_state import FOREVER
from syncprof.ipc import messages
from syncprof.ipc.backends import BACKENDS, Backend, Records
from syncprof.model import timeline as tl
from syncprof.model.timeline import Timeline


class GpuLog(Protocol):
    """A backend's records, until they have been settled."""

    complete_until: int  # all work that was launched before this has its record

    def __len__(self) -> int: ...

    def settled_until(self, now: int) -> int:
        """Return the time before which no record is still to come."""

    def reliable_until(self, end: int, began: int) -> int:
        """Return how far its records can be believed, once its segment has ended."""

    def context_from(self, time: int) -> int:
        """Return from when the line log is needed, to say who launched what is pending
        at `time`.
        """

    def fill(
        self, timeline: Timeline, began: messages.SegmentBegan, horizon: int
    ) -> None:
        """Add the work and the waits of the calls that began before `horizon`."""

    def forget_before(self, time: int) -> None: ...


@dataclass(eq=False)
class GpuSegment:
    backend: Backend
    log: GpuLog
    began: messages.SegmentBegan
    start: int  # of the part that can be believed
    end: int = FOREVER


class _Gap(NamedTuple):
    start: int
    end: int
    lacks_lines: bool


class GpuSegments:
    def __init__(self, catalog: Catalog, line_log: LineLog) -> None:
        self._line_log = line_log
        self.cupti = KernelLog(catalog, line_log)  # all its segments share one ring
        self._log_makers: dict[Records, Callable[[], GpuLog]] = {
            Records.RING: lambda: self.cupti,
            Records.WINDOWS: lambda: WindowLog(catalog, line_log),
            Records.MARKERS: lambda: EventLog(catalog, line_log),
        }
        self._segments: list[GpuSegment] = []
        self._gaps: list[_Gap] = []
        self._has_had_window = False
        self.cuda_since = FOREVER
        self.dropped_ns = 0
        self.was_raced = False
        self.has_clock_stepped = False
        self._segment_counts: Counter[str] = Counter()  # by backend

    @property
    def backend_names(self) -> list[str]:
        return sorted(name for name, count in self._segment_counts.items() if count)

    @property
    def open(self) -> GpuSegment | None:
        if self._segments and self._segments[-1].end == FOREVER:
            return self._segments[-1]
        return None

    def _logs(self) -> list[GpuLog]:
        return list(dict.fromkeys(segment.log for segment in self._segments))

    def __len__(self) -> int:
        return sum(map(len, self._logs()))

    # Messages

    def note_cuda_start(self, message: messages.CudaStarted) -> None:
        self.cuda_since = min(self.cuda_since, message.time)

    def begin(self, message: messages.SegmentBegan) -> None:
        self.end(message)
        backend = BACKENDS[message.backend]
        log = self._log_makers[backend.records]()
        self._segments.append(GpuSegment(backend, log, message, message.time))
        self._segment_counts[backend.name] += 1

    def end(self, message: messages.SegmentEnded | messages.SegmentBegan) -> None:
        segment = self.open
        if segment:
            segment.end = segment.log.reliable_until(message.time, segment.began.time)

    def void(self, message: messages.SegmentVoided) -> None:
        if self.open:
            voided = self._segments.pop()
            self._segment_counts[voided.backend.name] -= 1

    def add_window(self, window: messages.ProfilerWindow) -> None:
        segment = self.open
        if not segment or not isinstance(segment.log, WindowLog):
            return
        segment.log.add_window(window)
        # A later window is not typical while it waits for work that it did not see
        # launched.
        if self._has_had_window and segment.began.was_busy:
            segment.start = max(segment.log.first_work() or 0, segment.start)
        self._has_had_window = True

    def add_markers(self, message: messages.EventMarkers) -> None:
        segment = self.open
        if segment and isinstance(segment.log, EventLog):
            segment.log.add(message)

    def add_dropped(self, message: messages.RecordsDropped) -> None:
        self.add_gap(message.start, message.end, lacks_lines=False)

    def add_gap(self, start: int, end: int, *, lacks_lines: bool) -> None:
        self._gaps.append(_Gap(start, end, lacks_lines))
        self.dropped_ns += end - start

    def read(self) -> None:
        """Read the new markers, now that the nodes that they name are known."""
        while self.cupti.clock_steps:
            self._gaps.append(_Gap(*self.cupti.clock_steps.pop(), lacks_lines=False))
            self.has_clock_stepped = True
        for log in self._logs():
            if isinstance(log, EventLog):
                log.read()
                self.was_raced |= log.is_raced

    # Timelines

    def settled_until(self, now: int) -> int:
        """Return the time before which no record is still to come."""
        segment = self.open
        if segment is None:
            return now
        return max(min(segment.log.settled_until(now), now), segment.start)

    def _timeline(
        self,
        start: int,
        end: int,
        segment: GpuSegment | None,
        horizon: int,
        *,
        lacks_lines: bool,
    ) -> Timeline:
        if segment:
            timeline = Timeline(start, end, mode=segment.backend.mode)
            self._line_log.fill(timeline, segment.log.context_from(start), horizon)
            segment.log.fill(timeline, segment.began, horizon)
        else:
            mode = tl.UNUSED if start < self.cuda_since else tl.UNRECORDED
            timeline = Timeline(start, end, mode=mode)
            self._line_log.fill(timeline, start, end)
            if lacks_lines:
                timeline.lines = {}
                timeline.tracing = {}
            self._line_log.name_autograd_threads(timeline)
        self._line_log.samples.fill(timeline)
        return timeline

    def timelines(
        self, start: int, end: int, horizon: int, *, trusts_open: bool
    ) -> Iterator[Timeline]:
        """Yield one timeline for each way in which that time was recorded.

        With `trusts_open`, the open segment's records are known to reach `end`.
        """
        reach = {segment: segment.end for segment in self._segments}
        if self.open and not trusts_open:
            reach[self.open] = max(self.open.log.complete_until, self.open.start)
        cuts = {start, end, self.cuda_since}
        for segment in self._segments:
            cuts |= {segment.start, reach[segment]}
        for gap in self._gaps:
            cuts |= {gap.start, gap.end}

        times = sorted(time for time in cuts if start <= time <= end)
        for first, last in itertools.pairwise(times):
            gaps = [gap for gap in self._gaps if gap.start <= first < gap.end]
            covering = [
                each for each in self._segments if each.start <= first < reach[each]
            ]
            recorded_by = covering[0] if covering and not gaps else None
            lacks_lines = any(gap.lacks_lines for gap in gaps)
            yield self._timeline(
                first, last, recorded_by, horizon, lacks_lines=lacks_lines
            )

    def forget_before(self, time: int) -> int:
        """Drop what has been settled. Return from when the line log is still needed."""
        self._segments = [segment for segment in self._segments if segment.end > time]
        self._gaps = [gap for gap in self._gaps if gap.end > time]
        for log in dict.fromkeys([self.cupti, *self._logs()]):
            log.forget_before(time)
        return min((log.context_from(time) for log in self._logs()), default=time)
