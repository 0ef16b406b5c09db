"""What the program's threads did, from its rows of lines and marks, until it has been settled."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from syncprof.collector.catalog import Catalog
from syncprof.collector.rows import Rows
from syncprof.ipc import layout
from syncprof.model import timeline as tl
from syncprof.model.timeline import (
    NONE,
    Ints,
    Operators,
    Pauses,
    Phases,
    Ranges,
    Spans,
    Timeline,
)

_PHASES = {
    layout.FORWARD: "forward",
    layout.BACKWARD: "backward",
    layout.DATA: "data",
    layout.OPTIMIZER: "optimizer",
    layout.CLOSURE: "closure",
}
_CHORES = {
    layout.GC: "gc",
    layout.IMPORT: "import",
    layout.CHECKPOINT: "checkpoint",
    layout.COMPILE: "compile",
    layout.CAPTURE: "capture",
    layout.PEER_WAIT: "peer wait",
}
MOST_OPEN_RANGES = 1000


class HostLog:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lines = Rows(2)
        self._positions = np.zeros((0, layout.THREAD_WORDS), np.int64)
        self._intervals = Rows(
            6
        )  # start, end, thread, activity, a range's number or a pause's owner, whether it goes on
        self.sightings = Rows(3)  # time, thread, site
        self._open: dict[tuple[int, int, int], list[int]] = defaultdict(
            list
        )  # (thread, activity, number): starts
        self._phases: dict[int, list[list[int]]] = defaultdict(
            list
        )  # thread: [activity, since], innermost last
        self._samples: list[tuple[int, int, Ints, list[tuple[str, object]], Ints]] = []
        self.python_threads: set[int] = set()

    def __len__(self) -> int:
        return len(self._lines) + len(self._intervals)

    def add_lines(self, rows: bytes, positions: Ints) -> int:
        """Returns when the last of them began."""
        self._positions = positions
        return int(self._lines.add(rows)[-1:, 0].max(initial=0))

    def add_marks(self, content: bytes) -> int:
        marks = np.frombuffer(content, np.int64).reshape(-1, 4)
        time, thread, activity, value = marks.T
        self.sightings.add(marks[activity == layout.SYNC_SITE][:, [0, 1, 3]])
        # These come whole, with their length as the value.
        is_whole = np.isin(activity, (layout.OURS, layout.GC, layout.PEER_WAIT))
        start = np.where(activity == layout.PEER_WAIT, time - value, time)
        self._intervals.add(
            np.stack(
                [start, start + value, thread, activity, 0 * time, 0 * time], axis=1
            )[is_whole]
        )
        closed: list[tuple[int, ...]] = []
        for row in marks[~is_whole & (activity != layout.SYNC_SITE)].tolist():
            (self._add_phase if row[2] in _PHASES else self._add_range)(closed, *row)
        self._intervals.add(closed)
        return int(time[-1:].max(initial=0))

    def _add_range(
        self,
        closed: list[tuple[int, ...]],
        time: int,
        thread: int,
        activity: int,
        value: int,
    ) -> None:
        number = abs(value) if activity == layout.RANGE else 0
        starts = self._open[thread, activity, number]
        if value > 0:
            starts[:] = [*starts[-MOST_OPEN_RANGES:], time]
        elif starts:
            closed.append((starts.pop(), time, thread, activity, number, 0))

    def _add_phase(
        self,
        closed: list[tuple[int, ...]],
        time: int,
        thread: int,
        activity: int,
        value: int,
    ) -> None:
        """The innermost phase has the time."""
        stack = self._phases[thread]
        if not value and (not stack or stack[-1][0] != activity):
            return  # it began before the recording did
        if stack:
            closed.append((stack[-1][1], time, thread, stack[-1][0], 0, value))
        stack.append([activity, time]) if value else stack.pop()
        if stack:
            stack[-1][1] = time

    def forget_open(self) -> None:
        """Their ends have been dropped, or will never be seen."""
        self._open.clear()
        self._phases.clear()

    def add_pause(self, start: int, end: int, owner: int, others_go_on: bool) -> None:
        self._intervals.add([(start, end, 0, layout.PAUSE, owner, others_go_on)])

    def add_operators(
        self,
        start: int,
        end: int,
        rows: bytes,
        known: list[tuple[str, object]],
        *counters: bytes,
    ) -> None:
        before, after = (
            np.frombuffer(table, np.int64)[layout.HITS :: layout.NODE_WORDS]
            for table in counters
        )
        hits = after - np.append(before, np.zeros(len(after) - len(before), np.int64))
        self._samples.append(
            (start, end, np.frombuffer(rows, np.int64).reshape(-1, 5), known, hits)
        )

    def _node_spans(self, start: int, end: int) -> dict[int, Spans]:
        times, packed = self._lines.all.T
        by_thread, found = tl.groups(packed >> 32 & 0xFFFFFFFF), {}
        present = {
            ident: (since, node)
            for ident, node, since in self._positions[:, :3].tolist()
        }
        for thread in dict.fromkeys([*by_thread, *present]):
            rows = by_thread.get(thread, np.zeros(0, np.int64))
            own_times, nodes = times[rows], packed[rows] & 0xFFFFFFFF
            if thread in present and present[thread][0] > own_times[-1:].max(initial=0):
                own_times, nodes = (
                    np.append(own_times, present[thread][0]),
                    np.append(nodes, present[thread][1]),
                )
            kept = slice(
                max(int(np.searchsorted(own_times, start, side="right")) - 1, 0),
                np.searchsorted(own_times, end),
            )
            if nodes[kept].any():
                found[thread] = Spans(own_times[kept], nodes[kept])
        return found

    def fill(self, timeline: Timeline, since: int, until: int) -> None:
        """With context from `since` to `until`."""
        names = timeline.names
        timeline.nodes = self._node_spans(since, until)
        timeline.lines = {
            thread: Spans(times, self._catalog.stacks_of(nodes))
            for thread, (times, nodes) in timeline.nodes.items()
        }
        still_open = [
            (start, until + 1, *key, 1)
            for key, starts in self._open.items()
            for start in starts
        ]
        still_open += [
            (stack[-1][1], until + 1, thread, stack[-1][0], 0, 1)
            for thread, stack in self._phases.items()
            if stack
        ]
        rows = np.concatenate(
            [self._intervals.all, np.array(still_open, np.int64).reshape(-1, 6)]
        )
        start, end, thread, activity, number, goes_on = rows[
            (rows[:, 1] >= since) & (rows[:, 0] <= until)
        ].T
        labels = np.array(
            [
                names.add((_PHASES | _CHORES).get(n, ""))
                for n in range(layout.PAUSE + 1)
            ],
            np.int64,
        )
        every = Phases(start, end, thread, labels[activity], goes_on)

        def ranges(*activities: int) -> Ranges:
            return Ranges.concatenate([every.take(np.isin(activity, activities))])

        timeline.phases, timeline.chores = (
            every.take(np.isin(activity, list(_PHASES))),
            ranges(*_CHORES),
        )
        timeline.pauses = Pauses(start, end, number, goes_on).take(
            activity == layout.PAUSE
        )
        timeline.callbacks = ranges(layout.OURS)
        timeline.ranges = ranges(layout.RANGE)
        for value, own in tl.groups(number[activity == layout.RANGE]).items():
            timeline.ranges.name[own] = names.add(
                self._catalog.range_names.get(value, "?")
            )

    def name_autograd_threads(self, timeline: Timeline) -> None:
        """Threads that Python did not start, and that work only while another is in backward()."""
        backward, calls, serving = (
            timeline.named(timeline.phases, "backward"),
            timeline.calls,
            [],
        )
        during, activity = (
            tl.Coverage.of(backward),
            {
                thread: calls.start[rows]
                for thread, rows in tl.groups(calls.thread).items()
            },
        )
        for thread, times in (
            {t: spans.times for t, spans in timeline.lines.items()} | activity
        ).items():
            # A Python thread may have ended unannounced, but it would have worked outside backward() too.
            if (
                thread not in self.python_threads
                and len(backward)
                and during.within(times, times + 1).mean() > 0.8
            ):
                serving.append(
                    (
                        int(backward.start.min()),
                        int(backward.end.max()),
                        thread,
                        timeline.names.add("autograd"),
                        0,
                    )
                )
        timeline.phases = Phases.concatenate(
            [timeline.phases, Phases.from_rows(serving)]
        )

    def add_samples(self, timeline: Timeline) -> None:
        serving = timeline.named(timeline.phases, "autograd").thread
        autograd = int(
            max(
                serving.tolist(),
                key=lambda thread: (timeline.calls.thread == thread).sum(),
                default=0,
            )
        )
        tables, sampled = [], []
        for start, end, rows, known, hits in self._samples:
            if start < timeline.end and end > timeline.start and len(rows):
                rows = rows[np.lexsort((-rows[:, 1], rows[:, 0], rows[:, 2]))]
                what, sequence = rows[:, 3], rows[:, 4].copy()
                is_node = np.array(
                    [name.startswith("autograd::engine") for name, _ in known]
                )[what]
                sequence[:-1] = np.where(
                    is_node[:-1], sequence[1:], sequence[:-1]
                )  # its number is on its one child
                name = np.array([timeline.names.add(name) for name, _ in known])[what]
                thread = np.where(rows[:, 2], rows[:, 2], autograd)
                operators = Operators(
                    rows[:, 0],
                    rows[:, 1],
                    thread,
                    name,
                    sequence,
                    is_node * 1,
                    what + len(timeline.shapes),
                )
                # The others are the program's own ranges.
                tables.append(
                    operators.take(
                        np.array(["::" in name for name, _ in known])[what]
                        | (sequence != NONE)
                    )
                )
                timeline.shapes += [shapes for _, shapes in known]
                sampled.append((start, end, 0, NONE))
                nodes = np.flatnonzero(hits)
                timeline.sampled_hits += [
                    (int(rows[:, 0].min()), *pair)
                    for pair in zip(
                        self._catalog.stacks_of(nodes).tolist(), hits[nodes].tolist()
                    )
                ]
        timeline.operators, timeline.sampled = (
            Operators.concatenate(tables),
            Ranges.from_rows(sampled),
        )

    def forget_before(self, time: int) -> None:
        times, packed = self._lines.all.T
        is_kept = times >= time
        for rows in tl.groups(packed >> 32).values():
            last = rows[times[rows] < time][-1:]
            is_kept[last] = packed[last] & 0xFFFFFFFF != 0
        self._lines.keep(is_kept)
        self._intervals.keep(self._intervals.all[:, 1] >= time)
        self.sightings.keep(self.sightings.all[:, 0] >= time)
        self._samples = [sample for sample in self._samples if sample[1] >= time]
        self._open = defaultdict(
            list, {key: starts for key, starts in self._open.items() if starts}
        )
