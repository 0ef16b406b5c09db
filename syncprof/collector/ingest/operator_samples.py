"""The sampled steps' operators, until they have been settled."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.chunk import as_table
from syncprof.ipc import layout, messages
from syncprof.model.timeline import NONE, Ints, Operators, Ranges, Timeline

ROW_WORDS = 5


class _Sample(NamedTuple):
    start: int
    end: int
    rows: Ints
    operators: list[tuple[str, Any]]
    hits: Ints  # of each node


def _busiest_autograd_thread(timeline: Timeline) -> int:
    threads = timeline.named(timeline.phases, "autograd").thread.tolist()
    return max(
        threads, key=lambda thread: (timeline.calls.thread == thread).sum(), default=0
    )


def _operators(sample: _Sample, timeline: Timeline, autograd_thread: int) -> Operators:
    start, end, thread, _, _ = sample.rows.T
    order = np.lexsort((-end, start, thread))
    start, end, thread, which, sequence = sample.rows[order].T
    names = [name for name, _ in sample.operators]
    is_node = np.array([name.startswith("autograd::engine") for name in names])[which]
    # A backward node's number is on its one child.
    sequence[:-1] = np.where(is_node[:-1], sequence[1:], sequence[:-1])
    operators = Operators(
        start=start,
        end=end,
        thread=np.where(thread, thread, autograd_thread),
        name=np.array([timeline.names.add(name) for name in names])[which],
        sequence=sequence,
        is_backward=is_node.astype(np.int64),
        shapes=which + len(timeline.shapes),
    )
    timeline.shapes += [shapes for _, shapes in sample.operators]
    # The others are the program's own ranges.
    is_torchs = np.array(["::" in name for name in names])[which]
    return operators.take(is_torchs | (sequence != NONE))


class OperatorSamples:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._samples: list[_Sample] = []

    def add(self, sample: messages.OperatorSample) -> None:
        before = as_table(sample.counters_before, layout.NODE_WORDS)[:, layout.HITS]
        hits = as_table(sample.counters_after, layout.NODE_WORDS)[:, layout.HITS].copy()
        hits[: len(before)] -= before
        rows = as_table(sample.rows, ROW_WORDS)
        self._samples.append(
            _Sample(sample.start, sample.end, rows, sample.operators, hits)
        )

    def fill(self, timeline: Timeline) -> None:
        autograd_thread = _busiest_autograd_thread(timeline)
        samples = [
            sample
            for sample in self._samples
            if sample.start < timeline.end
            and sample.end > timeline.start
            and len(sample.rows)
        ]
        timeline.operators = Operators.concatenate(
            [_operators(sample, timeline, autograd_thread) for sample in samples]
        )
        timeline.sampled = Ranges.from_rows(
            [(sample.start, sample.end, 0, NONE) for sample in samples]
        )
        for sample in samples:
            first_time = int(sample.rows[:, 0].min())
            nodes = np.flatnonzero(sample.hits)
            stacks = self._catalog.stacks_of(nodes).tolist()
            for stack, hits in zip(stacks, sample.hits[nodes].tolist()):
                timeline.sampled_hits.append((first_time, stack, hits))

    def forget_before(self, time: int) -> None:
        self._samples = [sample for sample in self._samples if sample.end >= time]
