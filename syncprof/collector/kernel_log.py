"""Activity records, from CUPTI or torch.profiler, until they have been settled."""

from __future__ import annotations

from typing import Any

import numpy as np

from syncprof.analysis.join import callers, join
from syncprof.analysis.records import call_kind, work_kind
from syncprof.analysis.streams import rows_by_correlation
from syncprof.collector.catalog import Catalog
from syncprof.collector.host_log import HostLog
from syncprof.collector.rows import Rows
from syncprof.ipc import layout
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Ranges, Timeline, Work

KIND, START, END, CORRELATION, A, B, C, D = range(layout.DEVICE_WORDS)
CONTEXT_NS = 5_000_000  # before a timeline, so that no pair of calls is cut in two
LATE_NS = 30_000_000_000  # a launch still waits this long for its kernel's record
NO_STREAM = 0xFFFFFFFF


class KernelLog:
    def __init__(self, catalog: Catalog, host: HostLog) -> None:
        self._catalog, self._host = catalog, host
        self._rows = Rows(layout.DEVICE_WORDS)
        self.names = ["unnamed"]
        self.complete_until = (
            0  # all work that was launched before this has its record here
        )
        self._calls_until = 0  # and so have the calls that waited for it, a flush later
        self.dropped = 0
        self._correlation = 0
        self._captured: dict[int, int] = {}  # graph node: the stack that captured it
        self._originals: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, content: bytes) -> None:
        rows = np.frombuffer(content, np.int64).reshape(-1, layout.DEVICE_WORDS).copy()
        for _, until, _, _, dropped, *_ in rows[
            rows[:, KIND] == layout.COMPLETE_ROW
        ].tolist():
            self._calls_until, self.complete_until = (
                self.complete_until,
                max(until, self.complete_until),
            )
            self.dropped += dropped
        self._originals.update(
            rows[rows[:, KIND] == layout.CLONE_ROW][:, [A, B]].tolist()
        )
        # CUPTI counts calls in 32 bits, which a busy job uses up in hours.
        numbered = np.flatnonzero(rows[:, CORRELATION])
        if len(numbered):
            known = self._correlation or int(rows[numbered[0], CORRELATION])
            rows[numbered, CORRELATION] += (
                (known - rows[numbered, CORRELATION] + 2**31) >> 32 << 32
            )
            self._correlation = int(rows[numbered, CORRELATION].max())
        self._rows.add(
            rows[~np.isin(rows[:, KIND], (layout.COMPLETE_ROW, layout.CLONE_ROW))]
        )

    def first_unmatched(self, since: int) -> int | None:
        """When the first launch was made whose work has no record."""
        rows = self._rows.all
        launches = np.array(
            [
                call_kind(name) == tl.LAUNCH and "Memset" not in name
                for name in self.names
            ]
        )
        calls = rows[(rows[:, KIND] == layout.CALL_ROW) & (rows[:, START] >= since)]
        is_unmatched = launches[np.minimum(calls[:, B], len(launches) - 1)]
        is_unmatched &= ~np.isin(
            calls[:, CORRELATION], rows[rows[:, KIND] == layout.WORK_ROW, CORRELATION]
        )
        return int(calls[is_unmatched, START].min()) if is_unmatched.any() else None

    def first_work(self) -> int | None:
        starts = self._rows.all[self._rows.all[:, KIND] == layout.WORK_ROW, START]
        return int(starts.min()) if len(starts) else None

    def settled_until(self, now: int) -> int:
        return min(self._calls_until, self.first_unmatched(now - LATE_NS) or now)

    def _needed_from(self, time: int) -> Mask:
        rows = self._rows.all
        is_needed = rows[:, END] >= time - CONTEXT_NS
        pending = rows[is_needed & (rows[:, KIND] == layout.WORK_ROW), CORRELATION]
        is_about_call = ~np.isin(
            rows[:, KIND], (layout.WORK_ROW, layout.LOADING_ROW, layout.NODE_ROW)
        )
        return is_needed | (
            is_about_call
            & (rows[:, CORRELATION] >= pending[pending > 0].min(initial=2**62))
        )

    def context_from(self, time: int) -> int:
        """The host's log is needed from then on, to say who launched what is pending at `time`."""
        rows = self._rows.all[self._needed_from(time)]
        return int(
            rows[rows[:, KIND] == layout.CALL_ROW, START].min(initial=time - CONTEXT_NS)
        )

    def forget_before(self, time: int) -> None:
        self._rows.keep(self._needed_from(time))

    def fill(
        self, timeline: Timeline, details: dict[str, Any], stretch_start: int
    ) -> None:
        rows = self._rows.all[self._needed_from(timeline.start)]
        by_kind = {kind: rows[own].T for kind, own in tl.groups(rows[:, KIND]).items()}

        def of(kind: int) -> Ints:
            return by_kind.get(kind, np.zeros((layout.DEVICE_WORDS, 0), np.int64))

        def named(numbers: Ints, kind_of: Any) -> dict[str, Ints]:
            distinct, inverse = np.unique(numbers, return_inverse=True)
            texts = [
                self.names[number] if number < len(self.names) else "unnamed"
                for number in distinct.tolist()
            ]
            return {
                "name": np.array(list(map(timeline.names.add, texts)), np.int64)[
                    inverse
                ],
                "kind": np.array(list(map(kind_of, texts)), np.int64)[inverse],
            }

        call, work, stall, loading = map(
            of, (layout.CALL_ROW, layout.WORK_ROW, layout.STALL_ROW, layout.LOADING_ROW)
        )
        timeline.calls = Calls.of(
            start=call[START],
            end=call[END],
            correlation=call[CORRELATION],
            thread=call[A],
            **named(call[B], call_kind),
        )
        timeline.work = Work.of(
            start=work[START],
            end=work[END],
            correlation=work[CORRELATION],
            device=work[A],
            stream=work[B],
            **named(work[C], work_kind),
        )
        timeline.work.node = work[D].copy()
        _add_sync_records(timeline.calls, of(layout.SYNC_ROW), of(layout.EVENT_ROW))
        if details.get("reports_stalls"):
            timeline.stalls = Calls.of(
                start=stall[START], end=stall[END], correlation=stall[CORRELATION]
            )
        loads = Ranges.of(
            start=loading[START], end=loading[END], name=timeline.names.add("loading")
        )
        timeline.chores = Ranges.concatenate([timeline.chores, loads])
        if details.get("was_busy") and timeline.start <= self._unseen_until(
            timeline, stretch_start
        ):
            self._add_unseen_work(timeline, stretch_start)
        self._host.name_autograd_threads(timeline)
        threads = join(timeline, self._catalog.stacks)
        self._add_sites(timeline, threads)
        self._give_graphs_to_their_lines(timeline, of(layout.NODE_ROW))

    _unseen: tuple[int, int, int, int] | None = (
        None  # the stretch's start, and the end, device and stream
    )

    def _unseen_until(self, timeline: Timeline, stretch_start: int) -> int:
        if (
            self._unseen
            and self._unseen[0] == stretch_start
            and self._unseen[1] < timeline.start
        ):
            return self._unseen[1]
        work, calls = (
            timeline.work.take(timeline.work.start >= stretch_start),
            timeline.calls,
        )
        syncs = calls.take(
            np.isin(calls.kind, (tl.STREAM_SYNC, tl.DEVICE_SYNC, tl.EVENT_SYNC))
            & (calls.start >= stretch_start)
        )
        end, device, stream = timeline.end, 0, 0
        if len(work):
            first = int(np.argmin(work.correlation))
            end, device, stream = (
                int(work.start[first]),
                int(work.device[first]),
                int(work.stream[first]),
            )
        if len(syncs) and syncs.end.min() < end:
            first = int(np.argmin(syncs.end))
            end, stream = (
                int(syncs.end[first]),
                int(syncs.stream[first]) if syncs.stream[first] != NONE else stream,
            )
        self._unseen = stretch_start, end, device, stream
        return end

    def _add_unseen_work(self, timeline: Timeline, stretch_start: int) -> None:
        """Stand in for what was pending when recording began, so that waits for it go outside."""
        assert self._unseen
        _, end, device, stream = self._unseen
        unseen = Work.of(
            start=[stretch_start],
            end=max(end, stretch_start),
            device=device,
            stream=stream,
            kind=tl.UNSEEN,
        )
        timeline.work = Work.concatenate([unseen, timeline.work])

    def _add_sites(self, timeline: Timeline, threads: Ints) -> None:
        waits, work, sightings = timeline.waits, timeline.work, self._host.sightings.all
        is_announced = waits.kind <= tl.ON_UPLOAD
        for thread, rows in tl.groups(sightings[:, 1]).items():
            own = np.flatnonzero((threads == thread) & is_announced)
            times, sites = (
                sightings[rows, 0],
                np.array(
                    list(map(self._catalog.site_row, sightings[rows, 2].tolist()))
                ),
            )
            # The callback comes before the sync call, and for a copy, before or between its two calls.
            latest = (
                np.searchsorted(
                    times,
                    np.maximum(waits.called[own], waits.returned[own] - 1000),
                    "right",
                )
                - 1
            )
            is_near = (latest >= 0) & (np.diff(latest, prepend=-1) > 0)
            waits.site[own[is_near]] = sites[latest[is_near]]
        timeline.sites = list(self._catalog.sites)
        # x[mask] and x[scalar] look alike, but only a mask is counted by a kernel just before the copy.
        counts = np.array(
            [
                "DeviceReduce" in text or "flag_kernel" in text
                for text in timeline.names.texts
            ]
            + [False]
        )
        reads = np.flatnonzero(
            (waits.kind == tl.ON_DOWNLOAD) & (waits.target > 0) & (waits.site != NONE)
        )
        counter = waits.target[reads] - 1
        counted = reads[
            counts[work.name[counter]] & (work.stack[counter] == waits.stack[reads])
        ]
        for index in np.unique(waits.site[counted]).tolist():
            timeline.sites[index] = timeline.sites[index]._replace(
                hints=timeline.sites[index].hints + ";counted"
            )

    def _give_graphs_to_their_lines(self, timeline: Timeline, nodes: Ints) -> None:
        """A replay's work goes under the replaying line, to the line that captured it."""
        stacks, work = self._catalog.stacks, timeline.work
        self._captured.update(
            zip(
                nodes[B].tolist(),
                callers(timeline, stacks, nodes[A], nodes[START])[1].tolist(),
            )
        )
        replayed = np.flatnonzero(work.node > 0)
        distinct, inverse = np.unique(work.node[replayed], return_inverse=True)
        captured = np.array(
            [
                self._captured.get(self._original_of(node), 0)
                for node in distinct.tolist()
            ],
            np.int64,
        )
        for pair, rows in tl.groups(
            work.stack[replayed] << 32 | captured[inverse]
        ).items():
            work.stack[replayed[rows]] = stacks.graft_rest(
                pair >> 32, pair & 0xFFFFFFFF
            )

    def _original_of(self, node: int) -> int:
        for _ in range(8):
            node = self._originals.get(node, node)
        return node


def _add_sync_records(calls: Calls, syncs: Ints, events: Ints) -> None:
    rows = rows_by_correlation(calls, syncs[CORRELATION])
    syncs, rows = syncs[:, rows != NONE], rows[rows != NONE]
    calls.device[rows], calls.stream[rows] = (
        syncs[A],
        np.where(syncs[B] == NO_STREAM, NONE, syncs[B]),
    )
    recorders = rows_by_correlation(calls, events[CORRELATION])
    calls.stream[recorders[recorders != NONE]] = events[B, recorders != NONE]
    is_waiter = np.isin(calls.kind[rows], (tl.STREAM_WAIT, tl.EVENT_SYNC))
    if len(events[C]) and is_waiter.any():
        # An event may be recorded again and again. A wait is for the last time before it.
        both = np.concatenate(
            [events[[C, CORRELATION]], syncs[[C, CORRELATION]][:, is_waiter]], axis=1
        )
        order = np.lexsort(both[::-1])
        latest = order[
            np.maximum.accumulate(
                np.where(order < len(events[C]), np.arange(len(order)), 0)
            )
        ]
        is_found = (
            (order >= len(events[C]))
            & (latest < len(events[C]))
            & (both[0, latest] == both[0, order])
        )
        calls.awaited[rows[is_waiter][order[is_found] - len(events[C])]] = both[
            1, latest[is_found]
        ]
