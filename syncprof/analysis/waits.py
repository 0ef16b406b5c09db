"""Finds the runtime calls in which the host waited for the GPU, and the work that each one needed.

A long call proves nothing by itself: a cold start takes seconds on an empty queue. A call is a
wait only beside pending work that it can have depended on.
"""

from __future__ import annotations

import numpy as np

from syncprof.analysis import stalls
from syncprof.analysis.assumptions import EARLY_NS, HANDOVER_NS, LONGEST_WAKE_NS, WAKE_NS
from syncprof.analysis.streams import Streams
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Names, Waits, Work

SAME_OPERATION_NS = 200_000  # between a blocking copy's two calls
BOOKKEEPING_NS = 150_000  # the most that a call does once it has woken
STAGED_NS = 50_000  # a copy call that is longer than this did more than queue the copy
PROMPT_COPY_NS = 300_000  # a copy that waited for its stream starts within microseconds of it


def _waits(calls: Calls, start: Ints, end: Ints, kind: Ints | int, target: Ints) -> Waits:
    end = np.maximum(start, end)
    return Waits.of(
        start=start, end=end, called=calls.start, returned=calls.end, thread=calls.thread, kind=kind, target=target
    )


def _measure_wake(returned: Ints, work_end: Ints) -> int | None:
    """From the end of the work to the return of the promptest calls that waited for it."""
    tails = returned - work_end
    tails = tails[(tails >= 0) & (tails < LONGEST_WAKE_NS)]
    return int(np.percentile(tails, 10)) if len(tails) >= 3 else None


def _woken(returned: Ints, work_end: Ints, wake_ns: int) -> Ints:
    """When a wait ended. What follows in the call is bookkeeping, unless it is long enough to hide unrecorded work."""
    return np.where(returned - work_end < wake_ns + BOOKKEEPING_NS, np.minimum(returned, work_end + wake_ns), returned)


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


def _blocking_copies(work: Work, streams: Streams, copies: Calls, own: Ints, names: Names, wake_ns: int) -> Waits:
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
    outlasted = (work.end[own] <= copies.end + EARLY_NS) | (copies.end - copies.start > STAGED_NS)
    start = np.where(pending, copies.start, np.clip(work.start[own], copies.start, copies.end))
    end = np.where(can_block & reached & outlasted, np.minimum(copies.end, work.end[own] + wake_ns), start)
    direction = np.where(work.kind[own] == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)
    return _waits(copies, start, end, np.where(is_whole_call, direction, tl.ON_PAGEABLE), own)


def find_waits(work: Work, streams: Streams, calls: Calls, call_rows: Ints, names: Names, stall_records: Calls | None) -> Waits:
    own = np.full(len(calls), NONE, np.int64)  # each call's last piece of work
    own[call_rows[call_rows != NONE]] = np.flatnonzero(call_rows != NONE)
    copy_rows = np.flatnonzero((calls.kind == tl.COPY) & (own != NONE))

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
    # A download to pageable memory waits in its copy call, and then its sync has nothing to show.
    downloads = calls.take(copy_row[paired & ~waited])
    awaited_ends = np.concatenate([streams.end_of(target)[waited], streams.end_of(own[copy_row[paired & ~waited]])])
    measured_wake = _measure_wake(np.concatenate([syncs.end[waited], downloads.end]), awaited_ends)
    wake_ns = WAKE_NS if measured_wake is None else measured_wake
    copies = _blocking_copies(work, streams, calls.take(copy_rows), own[copy_rows], names, wake_ns)
    end = np.where(waited, _woken(syncs.end, streams.end_of(target), wake_ns), syncs.start)
    found = _waits(syncs, syncs.start, end, kind, target)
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
    end = np.minimum(frees.end, streams.end_of(target) + wake_ns)
    frees_waits = _waits(frees, frees.start, end, tl.ON_FREE, target).take(streams.end_of(target) > frees.start)

    if stall_records is None:
        held = stalls.inferred(work, streams, calls, own, eligible)
    else:
        is_counted = np.isin(stall_records.correlation, calls.correlation[~eligible])
        held = stalls.reported(streams, calls, own, stall_records.take(~is_counted))
    target, stall_wake = stalls.targets(streams, held, measured_wake)
    end = _woken(held.calls.end, streams.end_of(target), wake_ns if stall_wake is None else stall_wake)
    queue_waits = _waits(held.calls, held.calls.start, end, tl.ON_QUEUE, target)
    queue_waits.called = held.called

    waits = Waits.concatenate([found, copies.take(is_blocking), frees_waits, queue_waits])
    return waits.take(np.argsort(waits.called, kind="stable"))
