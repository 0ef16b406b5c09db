"""Gives each moment of a wait to the work that it depended on at that moment.

stream 7   [ a ]              [ c  ]
stream 9      [      b       ]            c waited for b
stream 11  [        unrelated          ]
host         |-- wait for c --------|     goes to b, then c; a and unrelated get none
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from syncprof.model.timeline import NONE, Ints, Waits, Work, expand, groups, pick


class Shares(NamedTuple):
    """Wait `wait` spent `duration` on work `work`, or on nothing where that is NONE."""

    wait: Ints
    work: Ints
    duration: Ints


def share_waits(work: Work, waits: Waits) -> Shares:
    """Divide each wait among the work that was pending.

    The shares of each wait add up to its length exactly.
    """
    rows = np.arange(len(work))
    streams = groups(work.stream_keys)
    # Where records overlap on a stream, the earlier one keeps the moment.
    starts = work.start.copy()
    ends = work.end.copy()
    stream_of = np.zeros(len(work), np.int64)
    begins_run = work.after != rows - 1
    for key, own in streams.items():
        ends[own] = np.maximum.accumulate(ends[own])
        starts[own[1:]] = np.maximum(starts[own[1:]], ends[own[:-1]])
        stream_of[own] = key
        begins_run[own[0]] = True
    run_head = np.maximum.accumulate(np.where(begins_run, rows, 0))

    # All waits walk back together, one unbroken run of a stream at a time.
    parts = []
    wait = np.flatnonzero((waits.target != NONE) & (waits.end > waits.start))
    last = waits.target[wait]
    limit = waits.end[wait]
    for _ in range(len(work)):
        if not len(wait):
            break
        first = np.zeros(len(wait), np.int64)
        for key, chosen in groups(stream_of[last]).items():
            own = streams[key]
            ended = np.searchsorted(
                ends[own[0] : own[-1] + 1], waits.start[wait[chosen]], side="right"
            )
            first[chosen] = own[0] + ended
        head = run_head[last]
        owner, member = expand(np.maximum(first, head), last)
        overlap = np.minimum(ends[member], limit[owner]) - np.maximum(
            starts[member], waits.start[wait[owner]]
        )
        parts.append(np.stack([wait[owner], member, overlap])[:, overlap > 0])
        limit = np.minimum(limit, starts[head])
        last = work.after[head]
        goes_on = (last != NONE) & (limit > waits.start[wait])
        wait = wait[goes_on]
        last = last[goes_on]
        limit = limit[goes_on]

    shares = np.concatenate([np.zeros((3, 0), np.int64), *parts], axis=1)
    rest = waits.length
    np.subtract.at(rest, shares[0], shares[2])
    unexplained = np.stack([np.arange(len(waits)), np.full(len(waits), NONE), rest])
    unexplained = unexplained[:, rest > 0]
    return Shares(*np.concatenate([shares, unexplained], axis=1))


def causing_stacks(shares: Shares, work: Work, waits: Waits) -> Ints:
    """Return the stack behind each share.

    A moment with no work behind it stays on the waiting line.
    """
    launchers = pick(work.stack, shares.work)
    return np.where(shares.work != NONE, launchers, waits.stack[shares.wait])
