"""Finds loops that wait for the GPU by asking again and again whether it is done."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from syncprof.analysis.constants import EARLY_NS
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Ints, Timeline, Waits

MIN_QUERIES = 3


def _runs_of_queries(timeline: Timeline) -> Iterator[tuple[int, Ints, Ints, Ints]]:
    """Yield each thread with the first, the last but one and the last call of its runs
    of queries from one line.
    """
    calls = timeline.calls
    is_query = timeline.names.matching("(Event|Stream)Query")[calls.name]
    for thread in np.unique(calls.thread[is_query]).tolist():
        rows = np.flatnonzero(
            (calls.thread == thread) & (is_query | (calls.kind != tl.OTHER))
        )
        stacks = tl.look_up(timeline.lines, calls.thread[rows], calls.start[rows])
        place = np.where(is_query[rows], stacks, NONE)
        firsts = np.flatnonzero(np.diff(place, prepend=NONE - 1))
        lasts = np.append(firsts[1:], len(rows)) - 1
        is_run = (place[firsts] != NONE) & (lasts - firsts + 1 >= MIN_QUERIES)
        yield thread, rows[firsts[is_run]], rows[lasts[is_run] - 1], rows[lasts[is_run]]


def polls(timeline: Timeline) -> Waits:
    """Return a wait for each run of queries that ends just as some work does."""
    work = timeline.work
    calls = timeline.calls
    found = []
    for thread, first, last_failed, last in _runs_of_queries(timeline):
        if not len(work) or not len(first):
            continue
        by_end = np.argsort(work.end, kind="stable")
        ended = np.searchsorted(work.end[by_end], calls.end[last] + EARLY_NS)
        target = by_end[np.maximum(ended - 1, 0)]
        is_awaited = (ended > 0) & (work.launched[target] < calls.start[first])
        is_awaited &= work.end[target] > calls.start[last_failed] - EARLY_NS
        start = calls.start[first]
        end = calls.end[last]
        stack = tl.look_up(timeline.lines, calls.thread[first], start)
        waits = Waits.of(
            start=start,
            end=end,
            called=start,
            returned=end,
            thread=thread,
            kind=tl.ON_POLL,
            target=target,
            stack=stack,
        )
        found.append(waits.take(is_awaited))
    return Waits.concatenate(found)


def by_line(timeline: Timeline, waits: Waits) -> Waits:
    """Cut the waits where their threads go from one line to the next."""
    pieces = []
    for row, thread in enumerate(waits.thread.tolist()):
        if thread not in timeline.lines:
            continue
        times, stacks = timeline.lines[thread].between(waits.start[row], waits.end[row])
        start = np.maximum(times, waits.start[row])
        end = np.append(start[1:], waits.end[row])[: len(start)]
        pieces.append(
            Waits.of(start=start, end=end, target=waits.target[row], stack=stacks)
        )
    return Waits.concatenate(pieces)
