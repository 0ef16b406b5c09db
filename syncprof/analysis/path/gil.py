"""Infers where a thread waited for the GIL.

No record says so. The sign is a line that takes longer than it can, while another
thread runs Python.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import NONE, Coverage, Ints, Ranges, Spans, Timeline

# Only a thread that holds the GIL goes from line to line this quickly.
QUICK_LINE_NS = 100_000
MIN_QUICK_SHARE = 0.1  # of a line's time, for all of that to count as Python
MIN_WAIT_NS = 1_000_000


def _source_lines(stack_numbers: Ints, stacks: Stacks) -> Ints:
    """Number the source lines. A comprehension shares its number with its statement."""
    numbers: dict[object, int] = {}

    def number_of(stack: int) -> int:
        leaf = stacks.leaves[stack]
        return numbers.setdefault(leaf and (leaf.scope.file, leaf.line), len(numbers))

    return tl.map_distinct(number_of, stack_numbers)


def _running_python(spans: Spans, end: int, stacks: Stacks) -> Coverage:
    lengths = np.diff(spans.times, append=end)
    line = _source_lines(spans.values, stacks)
    quick = np.bincount(line, np.where(lengths < QUICK_LINE_NS, lengths, 0))
    is_python = quick > MIN_QUICK_SHARE * np.bincount(line, lengths)
    rows = is_python[line] & (spans.values != 0)
    return Coverage(spans.times[rows], spans.times[rows] + lengths[rows])


def _excess(timeline: Timeline, thread: int) -> Ints:
    """Return by how much each stay on a line was slower than the quickest of its kind."""
    times, stacks = timeline.lines[thread]
    edges = np.append(times, timeline.end)
    waits = timeline.waits.take(timeline.waits.thread == thread)
    explained = Coverage.of(waits, timeline.thread_waits, timeline.pauses)
    lengths = np.diff(edges) - np.diff(explained.until(edges))
    # A line's time before a call differs from its time after it.
    _, kind = np.unique(stacks << 32 | np.append(stacks[1:], 0), return_inverse=True)
    quickest = np.full(len(times), lengths.max())
    np.minimum.at(quickest, kind, lengths)
    return lengths - quickest[kind]


def gil_waits(
    timeline: Timeline, stacks: Stacks, thread: int, others: Collection[int]
) -> Ranges:
    """Return the waits of `thread`. Each has the thread that held the GIL."""
    if not others or thread not in timeline.lines or not timeline.has_gil:
        return Ranges.of()
    excess = _excess(timeline, thread)
    rows = np.flatnonzero(excess >= MIN_WAIT_NS)
    edges = np.append(timeline.lines[thread].times, timeline.end)
    start = edges[rows]
    end = edges[rows + 1]
    longest = np.zeros(len(rows), np.int64)
    holder = np.full(len(rows), NONE, np.int64)
    for other in others:
        running = _running_python(timeline.lines[other], timeline.end, stacks)
        held = running.within(start, end)
        holder[held > longest] = other
        longest = np.maximum(longest, held)
    length = np.minimum(longest, excess[rows])
    return Ranges.of(start=end - length, end=end, thread=holder).take(
        length >= MIN_WAIT_NS
    )
