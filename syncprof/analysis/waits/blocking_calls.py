"""Finds the runtime calls in which the host waited for the GPU, and the work that each
one needed.

A long call proves nothing by itself: a cold start takes seconds on an empty queue. A
call is a wait only beside pending work that it can have depended on.
"""

from __future__ import annotations

from typing import NamedTuple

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
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Names, Waits, Work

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
    """Measure how soon after the end of its work a waiting call returns, at best."""
    tails = (calls.end - work_end)[work_end - calls.start > HANDOVER_NS]
    tails = tails[(tails >= 0) & (tails < LONGEST_WAKE_NS)]
    return int(np.percentile(tails, 10)) if len(tails) >= 3 else None


def _woken(returned: Ints, work_end: Ints, wake_ns: int) -> Ints:
    """Return when each wait ended.

    What follows in the call is bookkeeping, unless it is long enough to hide unrecorded
    work.
    """
    is_prompt = returned - work_end < wake_ns + BOOKKEEPING_NS
    return np.where(is_prompt, np.minimum(returned, work_end + wake_ns), returned)


def _previous_in_thread(calls: Calls) -> Ints:
    previous = np.full(len(calls), NONE, np.int64)
    for rows in tl.groups(calls.thread).values():
        rows = rows[np.isin(calls.kind[rows], (tl.OTHER, tl.EVENT_RECORD), invert=True)]
        previous[rows[1:]] = rows[:-1]
    return previous


def _follows_stream_wait(
    streams: Streams, calls: Calls, last_work: Ints, all_calls: Calls
) -> tl.Mask:
    """Tell whether each call's stream may have been told to wait for another since its
    last work was launched.
    """
    told = all_calls.take(all_calls.kind == tl.STREAM_WAIT)
    found = np.zeros(len(calls), bool)
    since = np.append(streams.work.launched, np.iinfo(np.int64).min)[last_work]
    for stream, rows in tl.groups(told.stream).items():
        told_at = told.start[rows]
        is_between = np.searchsorted(told_at, since) < np.searchsorted(
            told_at, calls.start
        )
        may_be_same = (stream == NONE) | np.isin(calls.stream, (stream, NONE))
        found |= is_between & may_be_same
    return found


def _sync_targets(streams: Streams, syncs: Calls, all_calls: Calls) -> Ints:
    """Find the work that each sync waited for."""
    # Where the records name the awaited event, the sync waits for the stream that it
    # was recorded on.
    is_event = syncs.kind == tl.EVENT_SYNC
    records = np.where(is_event, rows_by_correlation(all_calls, syncs.awaited), NONE)
    is_named = tl.pick(all_calls.stream, records) != NONE
    behind_event = streams.behind_event(records, all_calls)
    target = np.where(is_named, behind_event, streams.drained_by(syncs))
    target_end = streams.end_of(target)

    # That stream may only have been waiting for another one.
    asked_at = syncs.take(np.arange(len(syncs)))
    asked_at.start[is_named] = all_calls.start[records[is_named]]
    asked_at.stream[is_named] = all_calls.stream[records[is_named]]
    explained_until = np.maximum(target_end, syncs.start)
    is_unexplained = syncs.end - explained_until > HANDOVER_NS
    is_unexplained &= _follows_stream_wait(streams, asked_at, target, all_calls)
    is_unexplained &= syncs.kind != tl.DEVICE_SYNC

    # Any other event may be anywhere.
    is_unknown = is_event & (~is_named | (target_end > syncs.end + EARLY_NS))
    rows = np.flatnonzero(is_unknown | is_unexplained)
    since = np.where(is_unknown, syncs.start, explained_until)
    inferred = streams.releaser(syncs.end[rows], since[rows], syncs.start[rows])
    is_replaced = (inferred != NONE) | is_unknown[rows]
    target[rows] = np.where(is_replaced, inferred, target[rows])
    return target


def _copy_waits(
    work: Work, streams: Streams, copies: Calls, own: Ints, names: Names, wake_ns: int
) -> Waits:
    """Return a row for each copy call. Those that did not block have no length."""
    drained_at = streams.end_of(work.after[own])
    backlog = drained_at - copies.start
    delay = work.start[own] - drained_at
    # A call that stayed busy long after its stream had drained was held up by something
    # else, such as page faults.
    was_pending = (backlog > 0) & (delay < np.maximum(backlog, PROMPT_COPY_NS))

    is_pageable = ~names.matching("Pinned")[work.name[own]]
    is_synchronous = ~names.matching("Async")[copies.name]
    can_block = (is_pageable & (work.kind[own] != tl.DEVICE_COPY)) | is_synchronous
    # A staged upload returns before its copy ends, but not before the stream reaches
    # it.
    reached_at = np.where(was_pending, drained_at, work.start[own])
    was_reached = reached_at <= copies.end + EARLY_NS
    has_outlasted = (work.end[own] <= copies.end + EARLY_NS) | (
        copies.length > STAGED_NS
    )

    copy_start = np.clip(work.start[own], copies.start, copies.end)
    start = np.where(was_pending, copies.start, copy_start)
    woken_at = np.minimum(copies.end, work.end[own] + wake_ns)
    end = np.where(can_block & was_reached & has_outlasted, woken_at, start)
    kind = np.where(is_synchronous, _direction(work.kind[own]), tl.ON_PAGEABLE)
    return _waits(copies, start, end, kind, own)


def _direction(work_kind: Ints) -> Ints:
    return np.where(work_kind == tl.UPLOAD, tl.ON_UPLOAD, tl.ON_DOWNLOAD)


class _Syncs(NamedTuple):
    """.item(), .cpu() and blocking uploads are a copy and a sync.

    Either of the pair can hold the wait.
    """

    calls: Calls
    kind: Ints
    target: Ints
    has_waited: Mask
    is_paired: Mask
    copy_row: Ints  # of the call before it


def _find_syncs(work: Work, streams: Streams, calls: Calls, own: Ints) -> _Syncs:
    rows = np.flatnonzero(np.isin(calls.kind, tl.SYNC_CALLS))
    syncs = calls.take(rows)
    copy_row = _previous_in_thread(calls)[rows]
    copy = tl.pick(own, copy_row)
    copy_kind = tl.pick(work.kind, copy)
    is_paired = (syncs.kind == tl.STREAM_SYNC) & (calls.kind[copy_row] == tl.COPY)
    is_paired &= np.isin(copy_kind, (tl.UPLOAD, tl.DOWNLOAD))
    is_paired &= syncs.start - calls.end[copy_row] < SAME_OPERATION_NS
    lacks_stream = is_paired & (syncs.stream == NONE)
    syncs.stream[lacks_stream] = work.stream[copy[lacks_stream]]

    kind = np.full(len(syncs), tl.ON_STREAM, np.int64)
    kind[syncs.kind == tl.DEVICE_SYNC] = tl.ON_DEVICE
    kind[syncs.kind == tl.EVENT_SYNC] = tl.ON_EVENT
    kind[is_paired] = _direction(copy_kind[is_paired])
    target = _sync_targets(streams, syncs, calls)
    has_waited = streams.end_of(target) > syncs.start
    return _Syncs(syncs, kind, target, has_waited, is_paired, copy_row)


def _wake_of_syncs(
    streams: Streams, calls: Calls, own: Ints, syncs: _Syncs
) -> int | None:
    # A copy to or from pageable memory waits in its copy call, and then its sync has
    # nothing to show.
    copy_rows = syncs.copy_row[syncs.is_paired & ~syncs.has_waited]
    waiting = Calls.concatenate(
        [syncs.calls.take(syncs.has_waited), calls.take(copy_rows)]
    )
    awaited = np.concatenate([syncs.target[syncs.has_waited], own[copy_rows]])
    return _measure_wake(waiting, streams.end_of(awaited))


def _sync_waits(
    streams: Streams, syncs: _Syncs, paired_copies: Waits, wake_ns: int
) -> Waits:
    """Return a wait for each sync, which covers its copy too."""
    calls = syncs.calls
    woken_at = _woken(calls.end, streams.end_of(syncs.target), wake_ns)
    end = np.where(syncs.has_waited, woken_at, calls.start)
    waits = _waits(calls, calls.start, end, syncs.kind, syncs.target)
    waits.called[syncs.is_paired] = paired_copies.called

    blocked_in_copy = paired_copies.end > paired_copies.start
    rows = np.flatnonzero(syncs.is_paired)[blocked_in_copy]
    copies = paired_copies.take(blocked_in_copy)
    waits.start[rows] = copies.start
    waits.end[rows] = np.where(syncs.has_waited[rows], waits.end[rows], copies.end)
    return waits


def _is_sync(work: Work, copies: Waits) -> Mask:
    """Tell which copy calls count as syncs."""
    has_length = copies.end > copies.start
    kind = work.kind[copies.target]
    is_sync = (copies.length > HANDOVER_NS) | (copies.kind != tl.ON_PAGEABLE)
    is_sync |= has_length & (kind == tl.DOWNLOAD)
    return is_sync & (has_length | (kind != tl.DEVICE_COPY))


def _free_waits(streams: Streams, calls: Calls, wake_ns: int) -> Waits:
    frees = calls.take(calls.kind == tl.FREE)
    target = streams.drained_by(frees)
    drained_at = streams.end_of(target)
    end = np.minimum(frees.end, drained_at + wake_ns)
    waits = _waits(frees, frees.start, end, tl.ON_FREE, target)
    return waits.take(drained_at > frees.start)


def _queue_waits(
    streams: Streams, held: stalls.Stalls, measured_wake: int | None
) -> Waits:
    target, wake_ns = stalls.targets(streams, held, measured_wake)
    if wake_ns is None:
        wake_ns = WAKE_NS
    end = _woken(held.calls.end, streams.end_of(target), wake_ns)
    waits = _waits(held.calls, held.calls.start, end, tl.ON_QUEUE, target)
    waits.called = held.called
    return waits


def find_waits(
    work: Work,
    streams: Streams,
    calls: Calls,
    call_rows: Ints,
    names: Names,
    stall_records: Calls | None,
) -> Waits:
    """Find the waits in syncs, copies, frees and launches.

    `call_rows` has the call of each piece of work.
    """
    own = np.full(len(calls), NONE, np.int64)  # each call's last piece of work
    own[call_rows[call_rows != NONE]] = np.flatnonzero(call_rows != NONE)
    syncs = _find_syncs(work, streams, calls, own)
    measured_wake = _wake_of_syncs(streams, calls, own, syncs)
    wake_ns = WAKE_NS if measured_wake is None else measured_wake

    copy_rows = np.flatnonzero((calls.kind == tl.COPY) & (own != NONE))
    copies = _copy_waits(
        work, streams, calls.take(copy_rows), own[copy_rows], names, wake_ns
    )
    is_sync = _is_sync(work, copies)
    paired = np.searchsorted(copy_rows, syncs.copy_row[syncs.is_paired])
    is_lone_sync = is_sync.copy()
    is_lone_sync[paired] = False

    # A copy's wait is not counted again as a stall.
    may_stall = np.ones(len(calls), bool)
    may_stall[copy_rows[is_sync | (copies.end > copies.start)]] = False
    if stall_records is None:
        held = stalls.inferred(work, streams, calls, own, may_stall)
    else:
        is_counted = np.isin(stall_records.correlation, calls.correlation[~may_stall])
        held = stalls.reported(streams, calls, own, stall_records.take(~is_counted))

    waits = Waits.concatenate(
        [
            _sync_waits(streams, syncs, copies.take(paired), wake_ns),
            copies.take(is_lone_sync),
            _free_waits(streams, calls, wake_ns),
            _queue_waits(streams, held, measured_wake),
        ]
    )
    return waits.take(np.argsort(waits.called, kind="stable"))
