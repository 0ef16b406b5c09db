"""Finds the runtime calls in which the host waited for the GPU, and the work that each one needed.

A long call proves nothing by itself: a cold start takes seconds on an empty queue. A call is a
wait only beside pending work that it can have depended on.
"""

from __future__ import annotations

import numpy as np

from syncprof import timeline as tl
from syncprof.analysis.streams import EARLY_NS, HANDOVER_NS, Streams
from syncprof.timeline import NONE, Calls, Ints, Names, Waits, Work

WAKE_NS = 50_000  # from the end of the work to the return of a call that did nothing else
FULL_QUEUE = 900  # commands; NVIDIA blocks at about 1,022, and not every command is on record
DEEP_QUEUE = 400  # enough to believe a long stall, since events and waits take slots too
LONG_STALL_NS = 100_000
SAME_OPERATION_NS = 200_000  # between a blocking copy's two calls
USUAL_WAKE_NS, BOOKKEEPING_NS = 10_000, 150_000
PROMPT_COPY_NS = 300_000  # a copy that waited for its stream starts within microseconds of it


def _waits(calls: Calls, start: Ints, end: Ints, kind: Ints | int, target: Ints) -> Waits:
    end = np.maximum(start, end)
    return Waits.of(
        start=start, end=end, called=calls.start, returned=calls.end, thread=calls.thread, kind=kind, target=target
    )


def _woken(returned: Ints, work_end: Ints) -> Ints:
    """When a wait ended. What follows in the call is bookkeeping, unless it is long enough to hide unrecorded work."""
    return np.where(returned - work_end < BOOKKEEPING_NS, np.minimum(returned, work_end + USUAL_WAKE_NS), returned)


def _previous_in_thread(calls: Calls) -> Ints:
    previous = np.full(len(calls), NONE, np.int64)
    for rows in tl.groups(calls.thread).values():
        rows = rows[np.isin(calls.kind[rows], (tl.OTHER, tl.EVENT_RECORD), invert=True)]
        previous[rows[1:]] = rows[:-1]
    return previous


def _sync_targets(streams: Streams, syncs: Calls, all_calls: Calls) -> Ints:
    target = streams.drained_by(syncs)
    # The stream may only have been waiting for another one, and an event may be anywhere.
    is_event = syncs.kind == tl.EVENT_SYNC
    unexplained = syncs.end - np.maximum(streams.end_of(target), syncs.start) > HANDOVER_NS
    waits_for_streams = bool((all_calls.kind == tl.STREAM_WAIT).any())
    asked = np.flatnonzero(is_event | (unexplained & waits_for_streams & (syncs.kind == tl.STREAM_SYNC)))
    since = np.where(is_event, syncs.start, np.maximum(streams.end_of(target), syncs.start))[asked]
    inferred = streams.releaser(syncs.end[asked], since, syncs.start[asked])
    target[asked] = np.where((inferred != NONE) | is_event[asked], inferred, target[asked])
    order = np.argsort(all_calls.correlation)
    named = np.flatnonzero(is_event & np.isin(syncs.awaited, all_calls.correlation) & (syncs.awaited != NONE))
    records = order[np.searchsorted(all_calls.correlation[order], syncs.awaited[named])]
    exact = streams.behind_event(records, all_calls)
    is_better = (exact != NONE) & (syncs.end[named] - streams.end_of(exact) < HANDOVER_NS)
    target[named[is_better]] = exact[is_better]
    return target


def _blocking_copies(work: Work, streams: Streams, copies: Calls, own: Ints, names: Names) -> Waits:
    """One row a copy call; those that did not block have no length."""
    before = work.after[own]
    # A call that stayed busy long after its stream had drained was not held up by it, but by page faults, say.
    backlog, delay = streams.end_of(before) - copies.start, work.start[own] - streams.end_of(before)
    pending = (backlog > 0) & (delay < np.maximum(backlog, PROMPT_COPY_NS))
    pageable = np.array(["Pinned" not in text for text in [*names.texts, ""]])[work.name[own]]
    is_whole_call = np.array(["Async" not in text for text in [*names.texts, ""]])[copies.name]
    can_block = (pageable & (work.kind[own] != tl.DEVICE_COPY)) | is_whole_call
    # A staged upload returns before its copy ends, but not before the stream reaches it.
    reached = np.where(pending, streams.end_of(before), work.start[own]) <= copies.end + EARLY_NS
    outlasted = (work.end[own] <= copies.end + EARLY_NS) | (copies.end - copies.start > WAKE_NS)
    start = np.where(pending, copies.start, np.clip(work.start[own], copies.start, copies.end))
    end = np.where(can_block & reached & outlasted, np.minimum(copies.end, work.end[own] + USUAL_WAKE_NS), start)
    direction = np.where(work.kind[own] == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)
    return _waits(copies, start, end, np.where(is_whole_call, direction, tl.ON_PAGEABLE), own)


def _queue_stalls(work: Work, streams: Streams, calls: Calls, own: Ints, eligible: tl.Mask) -> Waits:
    """Launches that were slow while the queue was full, and returned as it made room."""
    duration = calls.end - calls.start
    is_command = (own != NONE) | np.isin(calls.kind, (tl.EVENT_RECORD, tl.STREAM_WAIT))
    events = calls.start[is_command & (own == NONE)]
    depth = np.zeros(len(calls), np.int64)
    freed = np.full(len(calls), NONE, np.int64)
    own_device = np.append(work.device, NONE)[own]
    for device, on_device in tl.groups(work.device).items():
        rows = np.flatnonzero(is_command & eligible & np.isin(own_device, (device, NONE)))
        oldest, pending = calls.start[rows].copy(), np.zeros(len(rows), np.int64)
        latest, on_own_stream = freed[rows].copy(), freed[rows].copy()
        for stream_rows in (r for r in streams.rows.values() if work.device[r[0]] == work.device[on_device[0]]):
            last = streams.last_launched(stream_rows, calls.start[rows])
            done = streams.last_ended(stream_rows, calls.end[rows])
            waiting = np.maximum(last - np.maximum(done, stream_rows[0] - 1), 0) * (last != NONE)
            pending += waiting
            oldest = np.minimum(oldest, np.where(waiting > 0, work.launched[last - waiting + (waiting > 0)], oldest))
            latest = streams.later(latest, done)
            is_own = (own[rows] >= stream_rows[0]) & (own[rows] <= stream_rows[-1])
            on_own_stream = np.where(is_own, done, on_own_stream)
        pending += np.searchsorted(events, calls.start[rows]) - np.searchsorted(events, oldest)
        deeper = pending > depth[rows]
        depth[rows[deeper]] = pending[deeper]
        freed[rows[deeper]] = np.where(streams.end_of(on_own_stream) > calls.start[rows], on_own_stream, latest)[deeper]
    usual = np.zeros(len(calls), np.int64)
    for rows in tl.groups(np.where(is_command, calls.name, NONE)).values():
        unhindered = duration[rows[depth[rows] < DEEP_QUEUE]]
        usual[rows] = np.median(unhindered) if len(unhindered) >= 5 else min(duration[rows].min(), HANDOVER_NS)
    excess = duration - usual
    made_room = streams.end_of(freed) > calls.start + usual // 2
    on_cue = calls.end - streams.end_of(freed) < WAKE_NS
    is_stall = (depth >= FULL_QUEUE) & (excess > np.maximum(usual // 2, 2000))
    is_stall |= (depth >= DEEP_QUEUE) & (excess > LONG_STALL_NS) & on_cue
    rows = np.flatnonzero(is_stall & made_room)
    start, returned, last = calls.start[rows] + usual[rows] // 2, calls.end[rows], freed[rows]
    # One retirement makes room. Short work that ended while the call was returning had no part in it.
    first = streams.first_ended(last, start)
    target = np.where(returned - streams.end_of(first) < 2 * WAKE_NS, first, last)
    return _waits(calls.take(rows), start, _woken(returned, streams.end_of(target)), tl.ON_QUEUE, target)


def find_waits(work: Work, streams: Streams, calls: Calls, call_rows: Ints, names: Names) -> Waits:
    own = np.full(len(calls), NONE, np.int64)  # each call's last piece of work
    own[call_rows[call_rows != NONE]] = np.flatnonzero(call_rows != NONE)
    copy_rows = np.flatnonzero((calls.kind == tl.COPY) & (own != NONE))
    copies = _blocking_copies(work, streams, calls.take(copy_rows), own[copy_rows], names)

    sync_rows = np.flatnonzero(np.isin(calls.kind, (tl.STREAM_SYNC, tl.DEVICE_SYNC, tl.EVENT_SYNC)))
    syncs = calls.take(sync_rows)
    # .item(), .cpu() and blocking uploads are a copy and a sync. Either can hold the wait.
    copy_row = _previous_in_thread(calls)[sync_rows]
    copied = np.append(work.kind, NONE)[np.where(copy_row != NONE, own[copy_row], NONE)]
    paired = (syncs.kind == tl.STREAM_SYNC) & np.isin(copied, (tl.UPLOAD, tl.DOWNLOAD))
    paired &= (calls.kind[copy_row] == tl.COPY) & (syncs.start - calls.end[copy_row] < SAME_OPERATION_NS)
    syncs.stream[paired & (syncs.stream == NONE)] = work.stream[own[copy_row[paired & (syncs.stream == NONE)]]]
    target = _sync_targets(streams, syncs, calls)
    kind = np.select([syncs.kind == tl.DEVICE_SYNC, syncs.kind == tl.EVENT_SYNC], [tl.ON_DEVICE, tl.ON_EVENT])
    kind[paired] = np.where(copied[paired] == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)
    waited = streams.end_of(target) > syncs.start
    found = _waits(
        syncs, syncs.start, np.where(waited, _woken(syncs.end, streams.end_of(target)), syncs.start), kind, target
    )
    first_half = np.searchsorted(copy_rows, copy_row[paired])
    blocked_in_copy = copies.end[first_half] > copies.start[first_half]
    found.called[paired] = copies.called[first_half]
    merged, halves = np.flatnonzero(paired)[blocked_in_copy], first_half[blocked_in_copy]
    found.start[merged] = copies.start[halves]
    found.end[merged] = np.where(waited[merged], found.end[merged], copies.end[halves])

    is_blocking = (copies.end - copies.start > HANDOVER_NS) | (copies.kind != tl.ON_PAGEABLE)
    is_blocking |= (copies.end > copies.start) & (work.kind[copies.target] == tl.DOWNLOAD)
    is_blocking &= (copies.end > copies.start) | (work.kind[copies.target] != tl.DEVICE_COPY)
    eligible = np.ones(len(calls), bool)
    eligible[copy_rows[is_blocking | (copies.end > copies.start)]] = False
    is_blocking[first_half] = False

    frees = calls.take(calls.kind == tl.FREE)
    target = streams.drained_by(frees)
    end = np.minimum(frees.end, streams.end_of(target) + USUAL_WAKE_NS)
    frees_waits = _waits(frees, frees.start, end, tl.ON_FREE, target).take(streams.end_of(target) > frees.start)

    parts = [found, copies.take(is_blocking), frees_waits, _queue_stalls(work, streams, calls, own, eligible)]
    waits = Waits.concatenate(parts)
    return waits.take(np.argsort(waits.called, kind="stable"))
