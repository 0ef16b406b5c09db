"""Joins activity records to the line timeline: who launched each piece of work, and
what held it up.
"""

from __future__ import annotations

import numpy as np

from syncprof.analysis.constants import MAX_SKEW_NS
from syncprof.analysis.waits import graphs
from syncprof.analysis.waits.blocking_calls import find_waits
from syncprof.analysis.waits.streams import Streams, rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Timeline, Work

HELD_UP_NS = 10_000  # work that starts this late had something else to wait for


def _distinct_calls(calls: Calls) -> Calls:
    """Sort by start, and leave out the driver call that some tools record inside each
    runtime call.
    """
    calls = calls.take(np.lexsort((-calls.end, calls.start)))
    _, first = np.unique(calls.correlation, return_index=True)
    keep = calls.correlation <= 0
    keep[first] = True
    return calls.take(keep)


def _skew(work: Work, launches: Calls, syncs: Calls) -> int:
    """Return how far one device's times must move so that no effect comes before its
    cause.
    """
    lead = work.start - launches.start
    early = lead[(lead < 0) & (lead > -MAX_SKEW_NS)]
    if len(early):
        quick_launch = np.median(np.sort(launches.length)[: len(work) // 2 + 1])
        return int(quick_launch - early.min())
    overrun = 0
    for stream, rows in tl.groups(work.stream).items():
        own = syncs.take((syncs.stream == stream) | (syncs.kind == tl.DEVICE_SYNC))
        order = rows[np.argsort(launches.end[rows])]
        last = np.searchsorted(launches.end[order], own.start) - 1
        late = (work.end[order[last]] - own.end)[last >= 0]
        overrun = max(overrun, int(late[late < MAX_SKEW_NS].max(initial=0)))
    return -min(overrun, max(int(lead.min()), 0))


def _correct_skew(work: Work, calls: Calls, call_rows: Ints) -> None:
    syncs = calls.take(np.isin(calls.kind, (tl.STREAM_SYNC, tl.DEVICE_SYNC)))
    devices = tl.groups(work.device)
    # A record that names no device still tells by its stream, or because there is only
    # one.
    is_placed = (syncs.kind == tl.STREAM_SYNC) | (len(devices) == 1)
    is_placed &= syncs.device == NONE
    for device, rows in devices.items():
        known = rows[call_rows[rows] != NONE]
        if len(known):
            shift = _skew(
                work.take(known),
                calls.take(call_rows[known]),
                syncs.take((syncs.device == device) | is_placed),
            )
            work.start[rows] += shift
            work.end[rows] += shift


def _launch_times(work: Work, calls: Calls, call_rows: Ints, start: int) -> Ints:
    """Return when the work was launched.

    Without a record, that was right after the work before it.
    """
    is_known = call_rows != NONE
    launched = tl.pick(calls.start, call_rows, default=start)
    for rows in tl.groups(work.stream_keys).values():
        if not is_known[rows].any():
            # There is nothing to go by, so it was never seen pending.
            launched[rows] = np.maximum(work.start[rows], start)
        latest_so_far = np.maximum.accumulate(launched[rows])
        launched[rows] = np.where(is_known[rows], launched[rows], latest_so_far)
    return launched


def _link_named_events(work: Work, streams: Streams, calls: Calls, ready: Ints) -> None:
    """Link work to the events that it awaited.

    Before CUPTI 12.9, the records name the awaited event, which beats any inference.
    """
    is_named = (calls.awaited != NONE) & (calls.stream != NONE)
    waits = calls.take(is_named & (calls.kind == tl.STREAM_WAIT))
    causes = streams.behind_event(rows_by_correlation(calls, waits.awaited), calls)
    waiters = streams.first_launched(waits.stream, waits.start)
    for row, cause in zip(waiters.tolist(), causes.tolist()):
        if NONE in (row, cause):
            continue
        delay = work.start[row] - work.end[cause]
        if delay >= 0 and work.stream[row] != work.stream[cause]:
            work.awaits[row] = cause
        if work.end[cause] > ready[row] and 0 <= delay < 2 * HELD_UP_NS:
            work.after[row] = cause


def _link(
    work: Work, streams: Streams, calls: Calls, call_rows: Ints, is_replayed: Mask
) -> None:
    """Set `after`: the work before it on its stream, or the one on another stream that
    it awaited.
    """
    rows = np.arange(len(work))
    work.after[:] = np.where(streams.is_first, NONE, rows - 1)
    if len(streams.rows) < 2:
        return
    issued = np.where(call_rows != NONE, tl.pick(calls.end, call_rows), work.launched)
    stream_free = np.where(streams.is_first, 0, work.end[rows - 1])
    ready = np.maximum(np.minimum(issued, work.start), stream_free)
    held = rows[work.start - ready > HELD_UP_NS]
    # A graph's node may also wait for another of the same launch.
    asked_at = work.launched[held] + is_replayed[held]
    cause = streams.releaser(work.start[held], ready[held], asked_at)
    work.after[held[cause != NONE]] = cause[cause != NONE]
    _link_named_events(work, streams, calls, ready)


def callers(
    timeline: Timeline, stacks: Stacks, threads: Ints, times: Ints
) -> tuple[Ints, Ints]:
    """Find the thread and stack behind each moment.

    Autograd's threads answer to whoever called backward().
    """
    own = tl.look_up(timeline.lines, threads, times)
    phases = timeline.phases
    threads = threads.copy()
    backward = timeline.named(phases, "backward")
    serving = timeline.named(phases, "autograd")
    rows = np.flatnonzero(tl.enclosing(serving, threads, times) != NONE)
    if not len(rows) or not len(backward):
        return threads, own
    backward = backward.take(np.argsort(backward.start))
    latest = np.searchsorted(backward.start, times[rows], side="right") - 1
    for _ in range(len(np.unique(backward.thread)) - 1):
        # An earlier call in another thread may still be on.
        latest -= (latest > 0) & (backward.end[latest] < times[rows])
    inside = (latest >= 0) & (times[rows] <= backward.end[latest])
    inside &= backward.thread[latest] != threads[rows]
    rows = rows[inside]
    latest = latest[inside]
    threads[rows] = backward.thread[latest]
    pairs = tl.look_up(timeline.lines, threads[rows], times[rows]) << 32 | own[rows]
    for pair, chosen in tl.groups(pairs).items():
        own[rows[chosen]] = stacks.graft(pair >> 32, pair & 0xFFFFFFFF)
    return threads, own


def _lost_launches(timeline: Timeline, call_rows: Ints) -> Calls:
    """Find launches whose work is not on record, though it should be."""
    calls = timeline.calls
    names = timeline.names
    is_lost = calls.kind == tl.LAUNCH
    is_lost[call_rows[call_rows != NONE]] = False
    # An empty memset leaves no record, and nor does a launch into a graph that is being
    # captured.
    is_lost &= ~names.matching("Memset")[calls.name]
    captures_begun = np.cumsum(names.matching("BeginCapture")[calls.name])
    captures_ended = np.cumsum(names.matching("EndCapture")[calls.name])
    is_lost &= captures_begun <= captures_ended
    captures = tl.Coverage.of(timeline.named(timeline.overheads, "capture"))
    return calls.take(is_lost & ~captures.holds(calls.start))


def join(timeline: Timeline, stacks: Stacks) -> Ints:
    """Complete the timeline's work and find its waits.

    Return the thread that really made each wait.
    """
    calls = _distinct_calls(timeline.calls)
    timeline.calls = calls
    work = timeline.work
    work = work.take(np.lexsort((work.start, work.stream, work.device)))
    timeline.work = work
    graphs.repair_correlations(work, calls, timeline.names)
    call_rows = rows_by_correlation(calls, work.correlation)
    _correct_skew(work, calls, call_rows)
    work.launched = _launch_times(work, calls, call_rows, timeline.start)
    timeline.lost = _lost_launches(timeline, call_rows)

    is_replayed = graphs.is_replayed(calls, call_rows, timeline.names)
    streams = Streams(work, calls, call_rows, is_replayed)
    _link(work, streams, calls, call_rows, is_replayed)
    waits = find_waits(work, streams, calls, call_rows, timeline.names, timeline.stalls)
    timeline.waits = waits
    calling_threads = waits.thread
    work.thread, work.stack = callers(
        timeline, stacks, tl.pick(calls.thread, call_rows), work.launched
    )
    waits.thread, waits.stack = callers(timeline, stacks, calling_threads, waits.called)
    return calling_threads
