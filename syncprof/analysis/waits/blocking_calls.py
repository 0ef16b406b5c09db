"""Finds the runtime calls in which the host waited for the GPU, and the work that each one needed.

A long call proves nothing by itself: a cold start takes seconds on an empty queue. A call is a
wait only beside pending work that it can have depended on.
"""

from __future__ import annotations

import numpy as np

from syncprof.analysis.constants import (
    EARLY_NS,
    HANDOVER_NS,
    LONGEST_WAKE_NS,
    WAKE_NS,
)
from syncprof.analysis.waits import stalls
from syncprof.analysis.waits.streams import Streams, rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Names, Waits, Work

SAME_OPERATION_NS = 200_000  # between a blocking copy's two calls
BOOKKEEPING_NS = 150_000  # the most that a call does once it has woken
STAGED_NS = 50_000  # a copy call that is longer than this did more than queue the copy
# A copy that waited for its stream starts within microseconds of it.
PROMPT_COPY_NS = 300_000


def _waits(
    calls: Calls, start: Ints, end: Ints, kind: Ints | int, target: Ints
) -> Waits:
    end = np.maximum(start, end)
    return Waits.of(
        start=start,
        end=end,
        called=calls.start,
        returned=calls.end,
        thread=calls.thread,
        kind=kind,
        target=target,
    )


def _measure_wake(calls: Calls, work_end: Ints) -> int | None:
    """From the end of the work to the return of the promptest calls that waited for it."""
    tails = (calls.end - work_end)[work_end - calls.start > HANDOVER_NS]
    tails = tails[(tails >= 0) & (tails < LONGEST_WAKE_NS)]
    return int(np.percentile(tails, 10)) if len(tails) >= 3 else None


def _woken(returned: Ints, work_end: Ints, wake_ns: int) -> Ints:
    """When a wait ended. What follows in the call is bookkeeping, unless it is long enough to hide unrecorded work."""
    return np.where(
        returned - work_end < wake_ns + BOOKKEEPING_NS,
        np.minimum(returned, work_end + wake_ns),
        returned,
    )


def _previous_in_thread(calls: Calls) -> Ints:
    previous = np.full(len(calls), NONE, np.int64)
    for rows in tl.groups(calls.thread).values():
        rows = rows[np.isin(calls.kind[rows], (tl.OTHER, tl.EVENT_RECORD), invert=True)]
        previous[rows[1:]] = rows[:-1]
    return previous


def _follows_stream_wait(
    streams: Streams, calls: Calls, last_work: Ints, all_calls: Calls
) -> tl.Mask:
    """Whether each call's stream may have been told to wait for another since its last work was launched."""
    told = all_calls.take(all_calls.kind == tl.STREAM_WAIT)
    found = np.zeros(len(calls), bool)
    since = np.append(streams.work.launched, np.iinfo(np.int64).min)[last_work]
    for stream, rows in tl.groups(told.stream).items():
        is_between = np.searchsorted(told.start[rows], since) < np.searchsorted(
            told.start[rows], calls.start
        )
        found |= is_between & ((stream == NONE) | np.isin(calls.stream, (stream, NONE)))
    return found


def _sync_targets(streams: Streams, syncs: Calls, all_calls: Calls) -> Ints:
    # Where the records name the awaited event, that sync waits for the stream on which it was recorded.
    is_event = syncs.kind == tl.EVENT_SYNC
    records = np.where(is_event, rows_by_correlation(all_calls, syncs.awaited), NONE)
    is_named = tl.pick(all_calls.stream, records) != NONE
    target = np.where(
        is_named, streams.behind_event(records, all_calls), streams.drained_by(syncs)
    )
    asked_at = syncs.take(np.arange(len(syncs)))
    asked_at.start[is_named] = all_calls.start[records[is_named]]
    asked_at.stream[is_named] = all_calls.stream[records[is_named]]
    # That stream may only have been waiting for another one, and any other event may be anywhere.
    unexplained = (
        syncs.end - np.maximum(streams.end_of(target), syncs.start) > HANDOVER_NS
    )
    unexplained &= _follows_stream_wait(streams, asked_at, target, all_calls) & (
        syncs.kind != tl.DEVICE_SYNC
    )
    is_unknown = is_event & (
        ~is_named | (streams.end_of(target) > syncs.end + EARLY_NS)
    )
    asked = np.flatnonzero(is_unknown | unexplained)
    since = np.where(
        is_unknown, syncs.start, np.maximum(streams.end_of(target), syncs.start)
    )[asked]
    inferred = streams.releaser(syncs.end[asked], since, syncs.start[asked])
    target[asked] = np.where(
        (inferred != NONE) | is_unknown[asked], inferred, target[asked]
    )
    return target


def _blocking_copies(
    work: Work, streams: Streams, copies: Calls, own: Ints, names: Names, wake_ns: int
) -> Waits:
    """One row a copy call; those that did not block have no length."""
    before = work.after[own]
    # A call that stayed busy long after its stream had drained was not held up by it, but by page faults, say.
    backlog = streams.end_of(before) - copies.start
    delay = work.start[own] - streams.end_of(before)
    pending = (backlog > 0) & (delay < np.maximum(backlog, PROMPT_COPY_NS))
    pageable = np.array(["Pinned" not in text for text in [*names.texts, ""]])[
        work.name[own]
    ]
    is_whole_call = np.array(["Async" not in text for text in [*names.texts, ""]])[
        copies.name
    ]
    can_block = (pageable & (work.kind[own] != tl.DEVICE_COPY)) | is_whole_call
    # A staged upload returns before its copy ends, but not before the stream reaches it.
    reached = (
        np.where(pending, streams.end_of(before), work.start[own])
        <= copies.end + EARLY_NS
    )
    outlasted = (work.end[own] <= copies.end + EARLY_NS) | (copies.length > STAGED_NS)
    start = np.where(
        pending, copies.start, np.clip(work.start[own], copies.start, copies.end)
    )
    end = np.where(
        can_block & reached & outlasted,
        np.minimum(copies.end, work.end[own] + wake_ns),
        start,
    )
    direction = np.where(work.kind[own] == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)
    return _waits(
        copies, start, end, np.where(is_whole_call, direction, tl.ON_PAGEABLE), own
    )


def find_waits(
    work: Work,
    streams: Streams,
    calls: Calls,
    call_rows: Ints,
    names: Names,
    stall_records: Calls | None,
) -> Waits:
    own = np.full(len(calls), NONE, np.int64)  # each call's last piece of work
    own[call_rows[call_rows != NONE]] = np.flatnonzero(call_rows != NONE)
    copy_rows = np.flatnonzero((calls.kind == tl.COPY) & (own != NONE))

    sync_rows = np.flatnonzero(
        np.isin(calls.kind, (tl.STREAM_SYNC, tl.DEVICE_SYNC, tl.EVENT_SYNC))
    )
    syncs = calls.take(sync_rows)
    # .item(), .cpu() and blocking uploads are a copy and a sync. Either can hold the wait.
    copy_row = _previous_in_thread(calls)[sync_rows]
    copied = np.append(work.kind, NONE)[np.where(copy_row != NONE, own[copy_row], NONE)]
    paired = (syncs.kind == tl.STREAM_SYNC) & np.isin(copied, (tl.UPLOAD, tl.DOWNLOAD))
    paired &= (calls.kind[copy_row] == tl.COPY) & (
        syncs.start - calls.end[copy_row] < SAME_OPERATION_NS
    )
    syncs.stream[paired & (syncs.stream == NONE)] = work.stream[
        own[copy_row[paired & (syncs.stream == NONE)]]
    ]
    target = _sync_targets(streams, syncs, calls)
    kind = np.select(
        [syncs.kind == tl.DEVICE_SYNC, syncs.kind == tl.EVENT_SYNC],
        [tl.ON_DEVICE, tl.ON_EVENT],
    )
    kind[paired] = np.where(copied[paired] == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)
    waited = streams.end_of(target) > syncs.start
    # A copy to or from pageable memory waits in its copy call, and then its sync has nothing to show.
    halves = copy_row[paired & ~waited]
    sleepers = Calls.concatenate([syncs.take(waited), calls.take(halves)])
    measured_wake = _measure_wake(
        sleepers, streams.end_of(np.concatenate([target[waited], own[halves]]))
    )
    wake_ns = WAKE_NS if measured_wake is None else measured_wake
    copies = _blocking_copies(
        work, streams, calls.take(copy_rows), own[copy_rows], names, wake_ns
    )
    end = np.where(
        waited, _woken(syncs.end, streams.end_of(target), wake_ns), syncs.start
    )
    found = _waits(syncs, syncs.start, end, kind, target)
    first_half = np.searchsorted(copy_rows, copy_row[paired])
    blocked_in_copy = copies.end[first_half] > copies.start[first_half]
    found.called[paired] = copies.called[first_half]
    merged = np.flatnonzero(paired)[blocked_in_copy]
    halves = first_half[blocked_in_copy]
    found.start[merged] = copies.start[halves]
    found.end[merged] = np.where(waited[merged], found.end[merged], copies.end[halves])

    is_blocking = (copies.length > HANDOVER_NS) | (copies.kind != tl.ON_PAGEABLE)
    is_blocking |= (copies.end > copies.start) & (
        work.kind[copies.target] == tl.DOWNLOAD
    )
    is_blocking &= (copies.end > copies.start) | (
        work.kind[copies.target] != tl.DEVICE_COPY
    )
    eligible = np.ones(len(calls), bool)
    eligible[copy_rows[is_blocking | (copies.end > copies.start)]] = False
    is_blocking[first_half] = False

    frees = calls.take(calls.kind == tl.FREE)
    target = streams.drained_by(frees)
    end = np.minimum(frees.end, streams.end_of(target) + wake_ns)
    frees_waits = _waits(frees, frees.start, end, tl.ON_FREE, target).take(
        streams.end_of(target) > frees.start
    )

    if stall_records is None:
        held = stalls.inferred(work, streams, calls, own, eligible)
    else:
        is_counted = np.isin(stall_records.correlation, calls.correlation[~eligible])
        held = stalls.reported(streams, calls, own, stall_records.take(~is_counted))
    target, stall_wake = stalls.targets(streams, held, measured_wake)
    end = _woken(
        held.calls.end,
        streams.end_of(target),
        wake_ns if stall_wake is None else stall_wake,
    )
    queue_waits = _waits(held.calls, held.calls.start, end, tl.ON_QUEUE, target)
    queue_waits.called = held.called

    waits = Waits.concatenate(
        [found, copies.take(is_blocking), frees_waits, queue_waits]
    )
    return waits.take(np.argsort(waits.called, kind="stable"))
