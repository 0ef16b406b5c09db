"""Launches that waited because the GPU's queue was full: as the source reports them, or
inferred from timing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from syncprof.analysis.constants import (
    DEEP_QUEUE,
    HANDOVER_NS,
    LONGEST_WAKE_NS,
    QUEUE_DEPTH,
    SHALLOWEST_QUEUE,
)
from syncprof.analysis.waits.streams import Streams, rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Work

MIN_EXCESS_NS = 2000  # over a call's usual length
LONG_STALL_NS = 100_000
# A call that returns this soon after some work may have waited for it.
ON_CUE_NS = 50_000
NEARLY = 0.88  # of a queue's depth; not every command is on record


class Stalls(NamedTuple):
    calls: Calls  # from when it was held up to when it went on
    called: Ints
    first: Ints  # the first work to end meanwhile, and the last
    last: Ints


def _retirements(streams: Streams, calls: Calls, own: Ints) -> tuple[Ints, Ints]:
    """Find the first and last work that ended during each call: on its own stream, or
    else on any.
    """
    first = np.full(len(calls), NONE, np.int64)
    last = first.copy()
    is_settled = np.zeros(len(calls), bool)
    for rows in streams.rows.values():
        earliest = np.maximum(streams.last_ended(rows, calls.start) + 1, rows[0])
        latest = streams.last_ended(rows, calls.end + HANDOVER_NS // 10)
        has_ended = latest >= earliest
        is_own = (own >= rows[0]) & (own <= rows[-1])
        is_later = streams.end_of(latest) > streams.end_of(last)
        is_better = has_ended & ~is_settled & (is_own | is_later)
        first = np.where(is_better, earliest, first)
        last = np.where(is_better, latest, last)
        is_settled |= has_ended & is_own
    return first, last


def _stalls(streams: Streams, held: Calls, called: Ints, own: Ints) -> Stalls:
    first, last = _retirements(streams, held, own)
    keep = first != NONE
    return Stalls(held.take(keep), called[keep], first[keep], last[keep])


def reported(streams: Streams, calls: Calls, own: Ints, records: Calls) -> Stalls:
    rows = rows_by_correlation(calls, records.correlation)
    held = calls.take(rows[rows != NONE])
    records = records.take(rows != NONE)
    rows = rows[rows != NONE]
    held.start = records.start
    held.end = records.end
    return _stalls(streams, held, records.start, own[rows])


def _outstanding(
    work: Work, streams: Streams, device: int, times: Ints, events: Ints
) -> Ints:
    """Count the commands in a device's queue at each time.

    `events` are the times of those that are no work.
    """
    count = np.zeros(len(times), np.int64)
    oldest_launch = times.copy()
    for (stream_device, _), rows in streams.rows.items():
        if stream_device != device:
            continue
        last = streams.last_launched(rows, times)
        last_done = np.maximum(streams.last_ended(rows, times), rows[0] - 1)
        is_busy = last > last_done
        count[is_busy] += (last - last_done)[is_busy]
        launched = work.launched[last_done[is_busy] + 1]
        oldest_launch[is_busy] = np.minimum(oldest_launch[is_busy], launched)
    return (
        count + np.searchsorted(events, times) - np.searchsorted(events, oldest_launch)
    )


def _depths(
    work: Work, streams: Streams, calls: Calls, own: Ints, is_command: Mask
) -> Ints:
    """Count the commands that were outstanding as each call began."""
    events = calls.start[is_command & (own == NONE)]
    depth = np.zeros(len(calls), np.int64)
    own_device = tl.pick(work.device, own)
    for device in tl.groups(work.device):
        rows = np.flatnonzero(is_command & np.isin(own_device, (device, NONE)))
        outstanding = _outstanding(work, streams, device, calls.start[rows], events)
        depth[rows] = np.maximum(depth[rows], outstanding)
    return depth


def _usual_lengths(calls: Calls, is_command: Mask, is_unhindered: Mask) -> Ints:
    """Return how long a call of each one's name takes while the queue has room."""
    length = calls.length
    usual = np.zeros(len(calls), np.int64)
    for rows in tl.groups(np.where(is_command, calls.name, NONE)).values():
        unhindered = length[rows[is_unhindered[rows]]]
        if len(unhindered) >= 5:
            usual[rows] = np.median(unhindered)
        else:
            usual[rows] = min(length[rows].min(), HANDOVER_NS)
    return usual


def inferred(
    work: Work, streams: Streams, calls: Calls, own: Ints, may_stall: Mask
) -> Stalls:
    """Find launches that were slow while the queue was full, and during which it made
    room.
    """
    is_command = (own != NONE) | np.isin(calls.kind, (tl.EVENT_RECORD, tl.STREAM_WAIT))
    depth = np.where(may_stall, _depths(work, streams, calls, own, is_command), 0)
    deepest = int(depth.max(initial=0))
    usual = _usual_lengths(calls, is_command, depth < min(DEEP_QUEUE, NEARLY * deepest))
    excess = calls.length - usual
    is_slow = excess > np.maximum(usual // 2, MIN_EXCESS_NS)

    rows = np.flatnonzero(is_slow & (depth >= SHALLOWEST_QUEUE))
    slow = calls.take(rows)
    slow.start = slow.start + usual[rows] // 2
    _, last = _retirements(streams, slow, own[rows])
    is_long = excess[rows] > LONG_STALL_NS

    # The device's limit shows as a depth that is never passed, and at which the calls
    # are slow.
    is_at_top = depth[rows] >= deepest - 2
    slow_at_top = int((is_at_top & (last != NONE)).sum())
    is_often_slow = slow_at_top >= 3 and 2 * slow_at_top >= (depth >= deepest).sum()
    limit = QUEUE_DEPTH
    if is_often_slow and (is_at_top & is_long).any():
        limit = min(deepest, QUEUE_DEPTH)

    is_on_cue = slow.end - streams.end_of(last) < ON_CUE_NS
    is_stall = depth[rows] >= NEARLY * limit
    is_stall |= (depth[rows] >= DEEP_QUEUE) & is_long & is_on_cue
    stalled = rows[is_stall]
    return _stalls(streams, slow.take(is_stall), calls.start[stalled], own[stalled])


def targets(
    streams: Streams, stalls: Stalls, wake_ns: int | None
) -> tuple[Ints, int | None]:
    """Find the work that each stall waited for, and the time that a call takes to wake,
    if these tell.

    One retirement makes room, and work that ends while a late call is waking has no
    part in it. But that is believed only if the calls do return a steady time after the
    first retirement.
    """
    if not len(stalls.first):
        return stalls.first, wake_ns
    tails = stalls.calls.end - streams.end_of(stalls.first)
    prompt, usual = np.percentile(tails, (10, 50))
    longest_wake = LONGEST_WAKE_NS if wake_ns is None else 2 * wake_ns + ON_CUE_NS
    if usual - prompt < ON_CUE_NS and prompt < longest_wake:
        return stalls.first, max(int(prompt), 0)
    return np.where(tails < 2 * ON_CUE_NS, stalls.first, stalls.last), wake_ns
