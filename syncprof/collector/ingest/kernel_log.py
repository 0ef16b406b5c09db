"""Activity records, from CUPTI or torch.profiler, until they have been settled."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from syncprof.analysis.waits.activity_names import call_kind, work_kind
from syncprof.analysis.waits.join import callers, join
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.line_log import LineLog
from syncprof.collector.ingest.rows import Rows
from syncprof.ipc import layout, messages
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Ranges, Timeline, Work

# The columns of every row.
KIND = 0
START = 1
END = 2
CORRELATION = 3
# The rest go by the kind of row. See ipc/layout.py.
DEVICE = 4
STREAM = 5
WORK_NAME = 6
WORK_NODE = 7
EVENT = 6
THREAD = 4
CALL_NAME = 5
CAPTURED_NODE = 5
CLONE = 4
ORIGINAL = 5
DROPPED = 4
IMPOSSIBLE = 5

CONTEXT_NS = 5_000_000  # before a timeline, so that no pair of calls is cut in two
LATE_NS = 30_000_000_000  # a launch still waits this long for its kernel's record
SITE_MARGIN_NS = 1000
MAX_CLONES = 8  # of a graph's node, one from the other
NO_STREAM = 0xFFFFFFFF
_READ_AT_ONCE = layout.COMPLETE_ROW, layout.CLONE_ROW, layout.CLOCK_STEP_ROW
_COUNTING_KERNELS = "DeviceReduce|flag_kernel"


class _UnseenWork(NamedTuple):
    """What was pending when a segment began."""

    start: int
    end: int
    device: int
    stream: int


def _columns(rows: Ints, kind: int) -> Ints:
    return rows[rows[:, KIND] == kind].T


class KernelLog:
    def __init__(self, catalog: Catalog, line_log: LineLog) -> None:
        self._catalog = catalog
        self._line_log = line_log
        self._rows = Rows(layout.DEVICE_WORDS)
        self._names = ["unnamed"]
        self.complete_until = 0
        self.dropped = 0  # by CUPTI
        self.impossible = 0  # records that the reader left out
        self.clock_steps: list[tuple[int, int]] = []  # until they are taken
        # An older driver never reports a full queue, whatever its CUPTI.
        self._has_seen_a_stall = False
        self._calls_until = 0  # the calls that waited for that work come a flush later
        self._correlation = 0
        self._unseen: _UnseenWork | None = None
        self._captured_by: dict[int, int] = {}  # graph node: the stack that captured it
        self._originals: dict[int, int] = {}  # graph node: the one that it is a copy of

    def __len__(self) -> int:
        return len(self._rows)

    # Taking records

    def add_names(self, content: bytes) -> None:
        self._names += content.decode(errors="replace").split("\0")[:-1]

    def add(self, content: bytes) -> None:
        rows = np.frombuffer(content, np.int64).reshape(-1, layout.DEVICE_WORDS).copy()
        for flush in rows[rows[:, KIND] == layout.COMPLETE_ROW].tolist():
            self._calls_until = self.complete_until
            self.complete_until = max(flush[START], self.complete_until)
            self.dropped += flush[DROPPED]
            self.impossible += flush[IMPOSSIBLE]
        steps = _columns(rows, layout.CLOCK_STEP_ROW)
        self.clock_steps += zip(steps[START].tolist(), steps[END].tolist())
        self._has_seen_a_stall |= bool((rows[:, KIND] == layout.STALL_ROW).any())
        clones = _columns(rows, layout.CLONE_ROW)
        self._originals.update(zip(clones[CLONE].tolist(), clones[ORIGINAL].tolist()))
        self._unwrap_correlations(rows)
        self._rows.add(rows[~np.isin(rows[:, KIND], _READ_AT_ONCE)])

    def _unwrap_correlations(self, rows: Ints) -> None:
        """Make correlation ids grow without end.

        CUPTI counts calls in 32 bits, which a busy job uses up in hours.
        """
        numbered = np.flatnonzero(rows[:, CORRELATION])
        if not len(numbered):
            return
        correlations = rows[numbered, CORRELATION]
        known = self._correlation or int(correlations[0])
        wraps = (known - correlations + 2**31) // 2**32
        rows[numbered, CORRELATION] = correlations + wraps * 2**32
        self._correlation = int(rows[numbered, CORRELATION].max())

    # How far they reach

    def _first_unmatched(self, since: int) -> int | None:
        """Return when the first launch was made whose work has no record."""
        rows = self._rows.all
        calls = _columns(rows, layout.CALL_ROW)
        calls = calls[:, calls[START] >= since]
        makes_work = np.array(
            [
                call_kind(name) == tl.LAUNCH and "Memset" not in name
                for name in self._names
            ]
        )
        is_launch = makes_work[np.minimum(calls[CALL_NAME], len(makes_work) - 1)]
        with_work = rows[rows[:, KIND] == layout.WORK_ROW, CORRELATION]
        unmatched = calls[START, is_launch & ~np.isin(calls[CORRELATION], with_work)]
        return int(unmatched.min()) if len(unmatched) else None

    def settled_until(self, now: int) -> int:
        return min(self._calls_until, self._first_unmatched(now - LATE_NS) or now)

    def reliable_until(self, end: int, began: int) -> int:
        return end

    def _needed_from(self, time: int) -> Mask:
        """Return the rows from `time` on, and the calls since the launch of what was
        pending then.
        """
        rows = self._rows.all
        is_recent = rows[:, END] >= time - CONTEXT_NS
        pending = rows[is_recent & (rows[:, KIND] == layout.WORK_ROW), CORRELATION]
        first_pending = pending[pending > 0].min(initial=2**62)
        is_about_call = ~np.isin(
            rows[:, KIND], (layout.WORK_ROW, layout.LOADING_ROW, layout.NODE_ROW)
        )
        return is_recent | (is_about_call & (rows[:, CORRELATION] >= first_pending))

    def _begun_by(self, time: int) -> Mask:
        """Return the rows up to that time, and those of the calls made by then."""
        rows = self._rows.all
        is_early = rows[:, START] <= time
        is_call = rows[:, KIND] == layout.CALL_ROW
        if is_early[is_call].all():
            return np.ones(len(rows), bool)
        last = rows[is_early & is_call, CORRELATION].max(initial=0)
        return is_early | (rows[:, CORRELATION] <= last)

    def context_from(self, time: int) -> int:
        rows = self._rows.all
        is_call = self._needed_from(time) & (rows[:, KIND] == layout.CALL_ROW)
        return int(rows[is_call, START].min(initial=time - CONTEXT_NS))

    def forget_before(self, time: int) -> None:
        self._rows.keep(self._needed_from(time))

    # Timelines

    def _names_and_kinds(
        self, timeline: Timeline, numbers: Ints, kind_of: Callable[[str], int]
    ) -> tuple[Ints, Ints]:
        distinct, inverse = np.unique(numbers, return_inverse=True)
        known = len(self._names)
        texts = [
            self._names[number if number < known else 0] for number in distinct.tolist()
        ]
        names = np.array([timeline.names.add(text) for text in texts], np.int64)
        kinds = np.array([kind_of(text) for text in texts], np.int64)
        return names[inverse], kinds[inverse]

    def _calls(self, timeline: Timeline, rows: Ints) -> Calls:
        columns = _columns(rows, layout.CALL_ROW)
        name, kind = self._names_and_kinds(timeline, columns[CALL_NAME], call_kind)
        calls = Calls.of(
            start=columns[START],
            end=columns[END],
            correlation=columns[CORRELATION],
            thread=columns[THREAD],
            name=name,
            kind=kind,
        )
        _add_sync_records(
            calls, _columns(rows, layout.SYNC_ROW), _columns(rows, layout.EVENT_ROW)
        )
        return calls

    def _work(self, timeline: Timeline, rows: Ints) -> Work:
        columns = _columns(rows, layout.WORK_ROW)
        name, kind = self._names_and_kinds(timeline, columns[WORK_NAME], work_kind)
        return Work.of(
            start=columns[START],
            end=columns[END],
            correlation=columns[CORRELATION],
            device=columns[DEVICE],
            stream=columns[STREAM],
            node=columns[WORK_NODE],
            name=name,
            kind=kind,
        )

    def fill(
        self, timeline: Timeline, began: messages.SegmentBegan, horizon: int
    ) -> None:
        rows = self._rows.all[
            self._needed_from(timeline.start) & self._begun_by(horizon)
        ]
        timeline.calls = self._calls(timeline, rows)
        timeline.work = self._work(timeline, rows)
        if self._has_seen_a_stall:
            stalls = _columns(rows, layout.STALL_ROW)
            timeline.stalls = Calls.of(
                start=stalls[START], end=stalls[END], correlation=stalls[CORRELATION]
            )
        loading = _columns(rows, layout.LOADING_ROW)
        loads = Ranges.of(
            start=loading[START], end=loading[END], name=timeline.names.add("loading")
        )
        timeline.overheads = Ranges.concatenate([timeline.overheads, loads])
        requests = _columns(rows, layout.BUFFER_ROW)
        held_up = Ranges.of(
            start=requests[START], end=requests[END], thread=requests[THREAD]
        )
        timeline.callbacks = Ranges.concatenate([timeline.callbacks, held_up])
        if began.was_busy:
            self._add_unseen_work(timeline, began.time)
        self._line_log.name_autograd_threads(timeline)
        threads = join(timeline, self._catalog.stacks)
        self._add_sites(timeline, threads)
        self._give_graphs_to_their_lines(timeline, _columns(rows, layout.NODE_ROW))

    def _add_unseen_work(self, timeline: Timeline, began: int) -> None:
        """Stand in for what was pending when recording began, so that waits for it go
        to no line.
        """
        if (
            self._unseen
            and self._unseen.start == began
            and self._unseen.end < timeline.start
        ):
            return
        self._unseen = _find_unseen_work(timeline, began)
        start, end, device, stream = self._unseen
        if timeline.start <= end:
            unseen = Work.of(
                start=[start],
                end=max(end, start),
                device=device,
                stream=stream,
                kind=tl.UNSEEN,
            )
            timeline.work = Work.concatenate([unseen, timeline.work])

    def _add_sites(self, timeline: Timeline, threads: Ints) -> None:
        """Give each wait the site that was last marked in its thread, unless an earlier
        wait has it.
        """
        waits = timeline.waits
        times, marking_threads, numbers = self._line_log.site_marks.all.T
        is_announced = waits.kind <= tl.ON_UPLOAD
        for thread, marks in tl.groups(marking_threads).items():
            own = np.flatnonzero((threads == thread) & is_announced)
            sites = np.array(
                [self._catalog.site_row(number) for number in numbers[marks].tolist()]
            )
            # The mark comes before the sync call, and for a copy, before or between its
            # two calls.
            deadline = np.maximum(
                waits.called[own], waits.returned[own] - SITE_MARGIN_NS
            )
            latest = np.searchsorted(times[marks], deadline, "right") - 1
            is_new = (latest >= 0) & (np.diff(latest, prepend=-1) > 0)
            waits.site[own[is_new]] = sites[latest[is_new]]
        timeline.sites = list(self._catalog.sites)
        for row in _sites_after_counts(timeline):
            timeline.sites[row] = timeline.sites[row]._replace(follows_count=True)

    def _give_graphs_to_their_lines(self, timeline: Timeline, nodes: Ints) -> None:
        """Put a replay's work under the replaying line, on the line that captured it."""
        stacks = self._catalog.stacks
        work = timeline.work
        _, capturing = callers(timeline, stacks, nodes[THREAD], nodes[START])
        self._captured_by.update(zip(nodes[CAPTURED_NODE].tolist(), capturing.tolist()))

        replayed = np.flatnonzero(work.node > 0)
        distinct, inverse = np.unique(work.node[replayed], return_inverse=True)
        captured = np.array(
            [self._capturing_stack(node) for node in distinct.tolist()], np.int64
        )
        for (replaying, captured_by), rows in tl.pair_groups(
            work.stack[replayed], captured[inverse]
        ):
            work.stack[replayed[rows]] = stacks.graft_rest(replaying, captured_by)

    def _capturing_stack(self, node: int) -> int:
        for _ in range(MAX_CLONES):
            node = self._originals.get(node, node)
        return self._captured_by.get(node, 0)


class WindowLog(KernelLog):
    """One window of torch.profiler, whose records all come as it ends."""

    _has_unfinished_work = False

    def add_window(self, window: messages.ProfilerWindow) -> None:
        self._names += window.names
        self.add(window.rows)
        self._has_unfinished_work = window.has_unfinished_work

    def first_work(self) -> int | None:
        starts = _columns(self._rows.all, layout.WORK_ROW)[START]
        return int(starts.min()) if len(starts) else None

    def settled_until(self, now: int) -> int:
        return 0

    def reliable_until(self, end: int, began: int) -> int:
        if self._has_unfinished_work:
            return min(end, self._first_unmatched(began) or end)
        return end


def _find_unseen_work(timeline: Timeline, began: int) -> _UnseenWork:
    """Find the work that was pending when recording began.

    It has ended by the time that the first known work starts, or the first sync
    returns.
    """
    unseen = _UnseenWork(began, timeline.end, device=0, stream=0)
    work = timeline.work.take(timeline.work.start >= began)
    if len(work):
        first = np.argmin(work.correlation)
        unseen = _UnseenWork(
            began,
            int(work.start[first]),
            int(work.device[first]),
            int(work.stream[first]),
        )
    calls = timeline.calls
    syncs = calls.take(np.isin(calls.kind, tl.SYNC_CALLS) & (calls.start >= began))
    if len(syncs) and syncs.end.min() < unseen.end:
        first = np.argmin(syncs.end)
        unseen = unseen._replace(end=int(syncs.end[first]))
        if syncs.stream[first] != NONE:
            unseen = unseen._replace(stream=int(syncs.stream[first]))
    return unseen


def _sites_after_counts(timeline: Timeline) -> list[int]:
    """Find the sites that index with a mask.

    x[mask] and x[scalar] look alike, but only a mask is counted by a kernel just before
    the copy.
    """
    waits = timeline.waits
    work = timeline.work
    reads = waits.take(
        (waits.kind == tl.ON_DOWNLOAD) & (waits.target > 0) & (waits.site != NONE)
    )
    before = reads.target - 1
    is_count = timeline.names.matching(_COUNTING_KERNELS)[work.name[before]]
    return np.unique(
        reads.site[is_count & (work.stack[before] == reads.stack)]
    ).tolist()


def _last_recordings(events: Ints, waiters: Ints) -> Ints:
    """Return the correlation of the call that last recorded each waiter's event before
    it, or NONE.
    """
    event_count = len(events[EVENT])
    ids = np.concatenate([events[EVENT], waiters[EVENT]])
    correlations = np.concatenate([events[CORRELATION], waiters[CORRELATION]])
    order = np.lexsort((correlations, ids))
    is_event = order < event_count
    latest = order[np.maximum.accumulate(np.where(is_event, np.arange(len(order)), 0))]
    is_found = ~is_event & (latest < event_count) & (ids[latest] == ids[order])
    recordings = np.full(len(waiters[EVENT]), NONE, np.int64)
    recordings[order[is_found] - event_count] = correlations[latest[is_found]]
    return recordings


def _add_sync_records(calls: Calls, syncs: Ints, events: Ints) -> None:
    """Give the calls their device, stream and awaited event."""
    rows = rows_by_correlation(calls, syncs[CORRELATION])
    syncs = syncs[:, rows != NONE]
    rows = rows[rows != NONE]
    calls.device[rows] = syncs[DEVICE]
    calls.stream[rows] = np.where(syncs[STREAM] == NO_STREAM, NONE, syncs[STREAM])

    recorders = rows_by_correlation(calls, events[CORRELATION])
    calls.stream[recorders[recorders != NONE]] = events[STREAM, recorders != NONE]
    is_waiter = np.isin(calls.kind[rows], (tl.STREAM_WAIT, tl.EVENT_SYNC))
    if len(events[EVENT]) and is_waiter.any():
        calls.awaited[rows[is_waiter]] = _last_recordings(events, syncs[:, is_waiter])
