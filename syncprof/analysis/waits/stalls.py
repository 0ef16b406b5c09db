"""Launches that waited because the GPU's queue was full: as the source reports them, or inferred from timing."""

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
    """On each call's own stream if anything ended there meanwhile, and otherwise on any."""
    first, last = np.full((2, len(calls)), NONE, np.int64)
    is_settled = np.zeros(len(calls), bool)
    for rows in streams.rows.values():
        earliest = np.maximum(streams.last_ended(rows, calls.start) + 1, rows[0])
        latest = streams.last_ended(rows, calls.end + HANDOVER_NS // 10)
        has_ended = latest >= earliest
        is_own = (own >= rows[0]) & (own <= rows[-1])
        is_better = (
            has_ended
            & ~is_settled
            & (is_own | (streams.end_of(latest) > streams.end_of(last)))
        )
        first = np.where(is_better, earliest, first)
        last = np.where(is_better, latest, last)
        is_settled |= has_ended & is_own
    return first, last


def _stalls(streams: Streams, held: Calls, called: Ints, own: Ints) -> Stalls:
    first, last = _retirements(streams, held, own)
    return Stalls(
        held.take(first != NONE),
        *(column[first != NONE] for column in (called, first, last)),
    )


def reported(streams: Streams, calls: Calls, own: Ints, records: Calls) -> Stalls:
    rows = rows_by_correlation(calls, records.correlation)
    held = calls.take(rows[rows != NONE])
    records = records.take(rows != NONE)
    rows = rows[rows != NONE]
    held.start = records.start
    held.end = records.end
    return _stalls(streams, held, records.start, own[rows])


def _depths(
    work: Work, streams: Streams, calls: Calls, own: Ints, is_command: Mask
) -> Ints:
    """The commands that were outstanding as each call began."""
    events = calls.start[is_command & (own == NONE)]
    depth = np.zeros(len(calls), np.int64)
    own_device = tl.pick(work.device, own)
    for device in tl.groups(work.device):
        rows = np.flatnonzero(is_command & np.isin(own_device, (device, NONE)))
        oldest = calls.start[rows].copy()
        pending = np.zeros(len(rows), np.int64)
        for stream_rows in (
            r for r in streams.rows.values() if work.device[r[0]] == device
        ):
            last = streams.last_launched(stream_rows, calls.start[rows])
            done = streams.last_ended(stream_rows, calls.start[rows])
            waiting = np.maximum(last - np.maximum(done, stream_rows[0] - 1), 0) * (
                last != NONE
            )
            pending += waiting
            oldest = np.minimum(
                oldest,
                np.where(
                    waiting > 0, work.launched[last - waiting + (waiting > 0)], oldest
                ),
            )
        pending += np.searchsorted(events, calls.start[rows]) - np.searchsorted(
            events, oldest
        )
        depth[rows] = np.maximum(depth[rows], pending)
    return depth


def inferred(
    work: Work, streams: Streams, calls: Calls, own: Ints, eligible: Mask
) -> Stalls:
    """Launches that were slow while the queue was full, and during which it made room."""
    is_command = (own != NONE) | np.isin(calls.kind, (tl.EVENT_RECORD, tl.STREAM_WAIT))
    depth = _depths(work, streams, calls, own, is_command) * eligible
    duration = calls.length
    deepest = int(depth.max(initial=0))
    usual = np.zeros(len(calls), np.int64)
    for rows in tl.groups(np.where(is_command, calls.name, NONE)).values():
        unhindered = duration[rows[depth[rows] < min(DEEP_QUEUE, NEARLY * deepest)]]
        usual[rows] = (
            np.median(unhindered)
            if len(unhindered) >= 5
            else min(duration[rows].min(), HANDOVER_NS)
        )
    rows = np.flatnonzero(
        (depth >= SHALLOWEST_QUEUE) & (duration - usual > np.maximum(usual // 2, 2000))
    )
    slow = calls.take(rows)
    slow.start = slow.start + usual[rows] // 2
    _, last = _retirements(streams, slow, own[rows])
    is_long = (duration - usual)[rows] > LONG_STALL_NS
    is_at_top = depth[rows] >= deepest - 2
    # The device's limit shows as a depth that is never passed, and at which the calls are slow.
    at_limit = int((is_at_top & (last != NONE)).sum())
    has_limit = (
        at_limit >= 3
        and 2 * at_limit >= (depth >= deepest).sum()
        and (is_at_top & is_long).any()
    )
    is_stall = depth[rows] >= NEARLY * (
        min(deepest, QUEUE_DEPTH) if has_limit else QUEUE_DEPTH
    )
    is_stall |= (
        (depth[rows] >= DEEP_QUEUE)
        & is_long
        & (slow.end - streams.end_of(last) < ON_CUE_NS)
    )
    return _stalls(
        streams, slow.take(is_stall), calls.start[rows[is_stall]], own[rows[is_stall]]
    )


def targets(
    streams: Streams, stalls: Stalls, wake_ns: int | None
) -> tuple[Ints, int | None]:
    """The work that each stall waited for, and the time that a call takes to wake, if these tell.

    One retirement makes room, and work that ends while a late call is waking has no part in it. But
    that is believed only if the calls do return a steady time after the first retirement.
    """
    if not len(stalls.first):
        return stalls.first, wake_ns
    tails = stalls.calls.end - streams.end_of(stalls.first)
    prompt, usual = np.percentile(tails, (10, 50))
    if usual - prompt < ON_CUE_NS and prompt < (
        LONGEST_WAKE_NS if wake_ns is None else 2 * wake_ns + ON_CUE_NS
    ):
        return stalls.first, max(int(prompt), 0)
    return np.where(tails < 2 * ON_CUE_NS, stalls.first, stalls.last), wake_ns
