"""Pairs the waits on conditions and joins with the threads that ended them."""

from __future__ import annotations

import numpy as np

from syncprof.model.timeline import Ranges, ThreadWaits


def of_joins(joins: Ranges) -> ThreadWaits:
    """The name of each join is the thread that it waits for."""
    return ThreadWaits(
        joins.start, joins.end, joins.thread, joins.name, joins.end.copy()
    )


def of_conditions(waits: Ranges, notices: Ranges) -> ThreadWaits:
    """The name of each wait and notice is its condition.

    A wait that timed out is left out.
    """
    if not len(waits) or not len(notices):
        return ThreadWaits.of()
    # Sort both together, so that each wait's end comes after the notices of its
    # condition before it.
    conditions = np.concatenate([notices.name, waits.name])
    order = np.lexsort((np.concatenate([notices.start, waits.end]), conditions))
    is_notice = order < len(notices)
    latest = np.maximum.accumulate(np.where(is_notice, np.arange(len(order)), 0))
    has_notice = ~is_notice & is_notice[latest]
    waits = waits.take(order[has_notice] - len(notices))
    notices = notices.take(order[latest[has_notice]])
    is_pair = (notices.name == waits.name) & (notices.start >= waits.start)
    is_pair &= notices.thread != waits.thread
    found = ThreadWaits(
        waits.start, waits.end, waits.thread, notices.thread, notices.start
    )
    return found.take(is_pair)
