"""Which source recorded the GPU when, and the gaps in which none did or records were dropped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from syncprof.collector.catalog import Catalog
from syncprof.collector.event_log import EventLog
from syncprof.collector.host_log import HostLog
from syncprof.collector.kernel_log import KernelLog
from syncprof.collector.session_state import FOREVER
from syncprof.model import timeline as tl
from syncprof.model.timeline import Timeline

_MODES = {"cupti": "kernels", "kineto": "kernels", "events": "events", "sync": "sync"}


@dataclass
class Stretch:
    source: str
    log: KernelLog | EventLog
    details: dict[str, Any]
    began: int
    start: int  # of the part that can be believed
    end: int = FOREVER


class Stretches:
    """Each `on_` method takes the message of that name."""

    def __init__(self, catalog: Catalog, host: HostLog) -> None:
        self._catalog, self._host = catalog, host
        self.cupti = KernelLog(catalog, host)
        self._all: list[Stretch] = []
        self._gaps: list[
            tuple[int, int, bool]
        ] = []  # start, end, and whether lines are missing too
        self._windows = 0
        self.cuda_since = FOREVER
        self.was_raced = False
        self.sources: set[str] = set()

    @property
    def open(self) -> Stretch | None:
        return self._all[-1] if self._all and self._all[-1].end == FOREVER else None

    def _logs(self) -> list[KernelLog | EventLog]:
        return list({id(stretch.log): stretch.log for stretch in self._all}.values())

    def __len__(self) -> int:
        return sum(map(len, self._logs()))

    def on_cuda(self, time: int) -> None:
        self.cuda_since = min(self.cuda_since, time)

    def on_stretch(self, time: int, source: str, details: dict[str, Any]) -> None:
        if stretch := self.open:
            # A window of torch.profiler gives up its unfinished tail, and events know nothing past the last one read.
            if isinstance(stretch.log, EventLog):
                stretch.end = min(time, stretch.log.complete_until)
            elif stretch.details.get("has_tail"):
                stretch.end = min(
                    time, stretch.log.first_unmatched(stretch.began) or time
                )
            else:
                stretch.end = time
        if source:
            log = (
                self.cupti
                if source == "cupti"
                else (KernelLog if source == "kineto" else EventLog)(
                    self._catalog, self._host
                )
            )
            self._all.append(Stretch(source, log, details, time, time))
            self.sources.add(source)

    def on_void(self) -> None:
        if self.open:
            self._all.pop()

    def on_device_rows(
        self, rows: bytes, names: list[str], details: dict[str, Any]
    ) -> None:
        if (stretch := self.open) and isinstance(stretch.log, KernelLog):
            stretch.log.names += names
            stretch.log.add(rows)
            stretch.details |= details
            # A later window must not be taken as typical while it waits for work that it did not see launched.
            if self._windows and stretch.details.get("was_busy"):
                stretch.start = max(
                    stretch.log.first_work() or stretch.start, stretch.start
                )
            self._windows += 1

    def on_markers(self, markers: list[list[Any]], complete_until: int) -> None:
        if (stretch := self.open) and isinstance(stretch.log, EventLog):
            stretch.log.add(markers, complete_until)

    def add_gap(self, start: int, end: int, lacks_lines: bool = False) -> None:
        self._gaps.append((start, end, lacks_lines))

    def read(self) -> None:
        for log in self._logs():
            if isinstance(log, EventLog):
                log.read()
                self.was_raced |= log.is_raced

    def settled_until(self, now: int) -> int:
        """No record of the time before this is still to come."""
        stretch = self.open
        if stretch is None:
            return now
        return (
            stretch.start
            if stretch.source == "kineto"
            else max(min(stretch.log.settled_until(now), now), stretch.start)
        )

    def _pieces(
        self, start: int, end: int, trusts_open: bool
    ) -> Iterator[tuple[int, int, Stretch | None, bool]]:
        reach = {
            id(s): s.end
            if s.end != FOREVER or trusts_open
            else max(s.log.complete_until, s.start)
            for s in self._all
        }
        cuts = {
            start,
            end,
            self.cuda_since,
            *reach.values(),
            *(s.start for s in self._all),
            *(t for gap in self._gaps for t in gap[:2]),
        }
        times = sorted(time for time in cuts if start <= time <= end)
        for first, last in zip(times, times[1:]):
            gaps = [
                lacks_lines
                for since, until, lacks_lines in self._gaps
                if since <= first < until
            ]
            stretch = next(
                (s for s in self._all if s.start <= first < reach[id(s)] and not gaps),
                None,
            )
            yield first, last, stretch, any(gaps)

    def timelines(
        self, start: int, end: int, now: int, trusts_open: bool = False
    ) -> Iterator[Timeline]:
        """Joined, one for each way in which that time was recorded. This changes nothing."""
        for first, last, stretch, lacks_lines in self._pieces(start, end, trusts_open):
            mode = (
                _MODES[stretch.source]
                if stretch
                else tl.UNUSED
                if first < self.cuda_since
                else tl.UNRECORDED
            )
            timeline = Timeline(first, last, mode=mode)
            self._host.fill(
                timeline,
                stretch.log.context_from(first) if stretch else first,
                now if stretch else last,
            )
            if lacks_lines:
                timeline.lines = {}
            if stretch:
                stretch.log.fill(timeline, stretch.details, stretch.began)
            else:
                self._host.name_autograd_threads(timeline)
            self._host.add_samples(timeline)
            yield timeline

    def forget_before(self, time: int) -> int:
        """Returns from when the host's log is still needed."""
        self._all = [stretch for stretch in self._all if stretch.end > time]
        self._gaps = [gap for gap in self._gaps if gap[1] > time]
        for log in {id(log): log for log in (self.cupti, *self._logs())}.values():
            log.forget_before(time)
        return min((log.context_from(time) for log in self._logs()), default=time)
