"""What the program's threads did, from its rows of lines and marks, until it has been
settled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from syncprof.collector.ingest import thread_waits
from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.operator_samples import OperatorSamples
from syncprof.collector.ingest.rows import Rows
from syncprof.ipc import layout, messages
from syncprof.model import timeline as tl
from syncprof.model.timeline import (
    Ints,
    Passes,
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
_OVERHEADS = {
    layout.GC: "gc",
    layout.IMPORT: "import",
    layout.CHECKPOINT: "checkpoint",
    layout.COMPILE: "compile",
    layout.CAPTURE: "capture",
    layout.PEER_WAIT: "peer wait",
}
MAX_OPEN_RANGES = 1000
MAX_OPEN_TASKS = 10_000  # the end of one that is cancelled may never be marked
# A thread that Python did not start is autograd's if this much of its work is in
# backward().
AUTOGRAD_SHARE = 0.8
# These marks come whole, with their length as the value.
_WHOLE = layout.OURS, layout.GC, layout.PEER_WAIT
# The value of these is a number, which is negative where they end.
_NUMBERED = (
    layout.RANGE,
    layout.CONDITION_WAIT,
    layout.JOIN,
    layout.WAIT_FOR_WORK,
    layout.TASK,
)


class _Interval(NamedTuple):
    start: int
    end: int
    thread: int
    activity: int
    number: int = 0  # a range's name, or a pause's owner
    goes_on: int = 0


class _OpenPhase(NamedTuple):
    activity: int
    since: int
    number: int  # describes a forward pass, in its first row


def _passes(calls: Ranges) -> Passes:
    """Unpack the descriptions of forward passes, which are in place of their names."""

    def number(shift: int, next_shift: int) -> Ints:
        return calls.name >> shift & (1 << next_shift - shift) - 1

    return Passes.of(
        start=calls.start,
        end=calls.end,
        thread=calls.thread,
        module=number(layout.MODULE_SHIFT, layout.LENGTH_SHIFT),
        lacks_gradients=calls.name & layout.WITHOUT_GRADIENTS != 0,
        is_in_eval_mode=calls.name & layout.IN_EVAL_MODE != 0,
        batch=number(layout.BATCH_SHIFT, layout.VALUE_BITS),
        sequence=number(layout.LENGTH_SHIFT, layout.BATCH_SHIFT),
        is_of_tokens=calls.name & layout.OF_TOKENS != 0,
    )


def _add_waits(timeline: Timeline, closed: Ranges, activity: Ints) -> None:
    """Add the waits of threads for each other. The name of each row is its number."""
    on_conditions = thread_waits.of_conditions(
        closed.take(activity == layout.CONDITION_WAIT),
        closed.take(activity == layout.NOTIFY),
    )
    on_joins = thread_waits.of_joins(closed.take(activity == layout.JOIN))
    timeline.thread_waits = tl.ThreadWaits.concatenate([on_conditions, on_joins])


class LineLog:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lines = Rows(layout.LINE_WORDS)
        self._positions = np.zeros((0, layout.THREAD_WORDS), np.int64)
        self._intervals = Rows(len(_Interval._fields))
        self.site_marks = Rows(3)  # time, thread, site
        self.samples = OperatorSamples(catalog)
        # When each began, by thread, activity and number.
        self._open_ranges: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        # By thread, innermost last.
        self._open_phases: dict[int, list[_OpenPhase]] = defaultdict(list)
        self._python_threads: set[int] = set()
        self._has_gil = True

    def __len__(self) -> int:
        return len(self._lines) + len(self._intervals)

    # Taking records

    def add_lines(self, rows: bytes, positions: Ints) -> int:
        """Add rows of lines, and return when the last of them began."""
        self._positions = positions
        return int(self._lines.add(rows)[-1:, 0].max(initial=0))

    def add_marks(self, content: bytes) -> int:
        """Add rows of marks, and return the time of the last."""
        marks = np.frombuffer(content, np.int64).reshape(-1, 4)
        time, thread, activity, value = marks.T
        is_site = activity == layout.SYNC_SITE
        self.site_marks.add(np.stack([time, thread, value], axis=1)[is_site])

        is_whole = np.isin(activity, _WHOLE)
        start = np.where(activity == layout.PEER_WAIT, time - value, time)
        zeros = np.zeros_like(time)
        intervals = np.stack(
            [start, start + value, thread, activity, zeros, zeros], axis=1
        )
        self._intervals.add(intervals[is_whole])

        closed = [
            self._add_mark(*mark) for mark in marks[~is_whole & ~is_site].tolist()
        ]
        self._intervals.add([interval for interval in closed if interval])
        return int(time[-1:].max(initial=0))

    def _add_mark(
        self, time: int, thread: int, activity: int, value: int
    ) -> _Interval | None:
        """Return the interval that it closes, if any."""
        if activity in _PHASES:
            return self._add_phase_mark(time, thread, activity, value)
        if activity == layout.NOTIFY:
            return _Interval(time, time, thread, activity, value)
        number = abs(value) if activity in _NUMBERED else 0
        starts = self._open_ranges[thread, activity, number]
        if value > 0:
            del starts[:-MAX_OPEN_RANGES]
            starts.append(time)
        elif starts:
            return _Interval(starts.pop(), time, thread, activity, number)
        return None

    def _add_phase_mark(
        self, time: int, thread: int, activity: int, value: int
    ) -> _Interval | None:
        """Open or close a phase. The innermost phase has the time."""
        phases = self._open_phases[thread]
        innermost = phases[-1] if phases else None
        is_beginning = value != 0
        if is_beginning:
            phases.append(_OpenPhase(activity, time, value))
        elif not innermost or innermost.activity != activity:
            return None  # it began before the recording did
        else:
            phases.pop()
            if phases:
                phases[-1] = phases[-1]._replace(since=time, number=0)
        if not innermost:
            return None
        return _Interval(
            innermost.since,
            time,
            thread,
            innermost.activity,
            innermost.number,
            is_beginning,
        )

    def add_pause(self, pause: messages.ProfilerPause) -> None:
        interval = _Interval(
            pause.start, pause.end, 0, layout.PAUSE, pause.owner, pause.others_go_on
        )
        self._intervals.add([interval])

    def set_python_threads(self, message: messages.PythonThreads) -> None:
        self._python_threads = {ident & 0xFFFFFFFF for ident in message.idents}

    def note_free_threading(self, message: messages.FreeThreaded) -> None:
        self._has_gil = False

    def forget_open(self) -> None:
        """Drop the open ranges and phases, whose ends may have been lost."""
        self._open_ranges.clear()
        self._open_phases.clear()

    # Timelines

    def _tracing(self, start: int, end: int) -> dict[int, Spans]:
        times, packed, costs = self._lines.all.T
        tracing = {}
        for thread, rows in tl.groups(packed >> 32 & 0xFFFFFFFF).items():
            spans = Spans(times[rows], costs[rows]).between(start, end)
            if spans.values.any():
                tracing[thread] = spans
        return tracing

    def _node_spans(self, start: int, end: int) -> dict[int, Spans]:
        times, packed, _ = self._lines.all.T
        by_thread = tl.groups(packed >> 32 & 0xFFFFFFFF)
        positions = {
            position[layout.IDENT]: position for position in self._positions.tolist()
        }
        spans = {}
        for thread in dict.fromkeys([*by_thread, *positions]):
            rows = by_thread.get(thread, np.zeros(0, np.int64))
            own_times = times[rows]
            nodes = packed[rows] & 0xFFFFFFFF
            # The present line has no row yet.
            position = positions.get(thread)
            if position and position[layout.LINE_START] > own_times[-1:].max(initial=0):
                own_times = np.append(own_times, position[layout.LINE_START])
                nodes = np.append(nodes, position[layout.NODE])
            own = Spans(own_times, nodes).between(start, end)
            if own.values.any():
                spans[thread] = own
        return spans

    def _open_intervals(self, end: int) -> Iterator[_Interval]:
        for (thread, activity, number), starts in self._open_ranges.items():
            for start in starts:
                yield _Interval(start, end, thread, activity, number, goes_on=1)
        for thread, phases in self._open_phases.items():
            if phases:
                activity, since, number = phases[-1]
                yield _Interval(since, end, thread, activity, number, goes_on=1)

    def fill(self, timeline: Timeline, since: int, until: int) -> None:
        """Add what the threads did from `since` to `until`."""
        timeline.nodes = self._node_spans(since, until)
        timeline.lines = {
            thread: Spans(times, self._catalog.stacks_of(nodes))
            for thread, (times, nodes) in timeline.nodes.items()
        }
        timeline.tracing = self._tracing(since, until)
        timeline.has_gil = self._has_gil
        if len(self._positions):  # the thread that began to record
            timeline.main_thread = int(self._positions[0, layout.IDENT])
        still_open = np.array(list(self._open_intervals(until + 1)), np.int64)
        rows = np.concatenate(
            [self._intervals.all, still_open.reshape(-1, len(_Interval._fields))]
        )
        rows = rows[(rows[:, 1] >= since) & (rows[:, 0] <= until)]
        start, end, thread, activity, number, goes_on = rows.T

        labels = _PHASES | _OVERHEADS
        names = np.array(
            [
                timeline.names.add(labels.get(each, ""))
                for each in range(layout.LAST_ACTIVITY + 1)
            ],
            np.int64,
        )
        phases = Phases(start, end, thread, names[activity], goes_on)
        ranges = Ranges(start, end, thread, names[activity])
        timeline.phases = phases.take(np.isin(activity, list(_PHASES)))
        timeline.overheads = ranges.take(np.isin(activity, list(_OVERHEADS)))
        timeline.pauses = Pauses(start, end, number, goes_on).take(
            activity == layout.PAUSE
        )
        numbered = Ranges(start, end, thread, number)
        has_ended = goes_on == 0
        _add_waits(timeline, numbered.take(has_ended), activity[has_ended])
        timeline.passes = _passes(
            numbered.take((activity == layout.FORWARD) & (number != 0))
        )
        timeline.tasks = numbered.take(has_ended & (activity == layout.TASK))
        sources = np.where(
            number == layout.ON_NETWORK,
            timeline.names.add("network"),
            timeline.names.add("queue"),
        )
        waits = Ranges(start, end, thread, sources)
        timeline.waits_for_work = waits.take(activity == layout.WAIT_FOR_WORK)
        timeline.callbacks = ranges.take(activity == layout.OURS)
        timeline.ranges = ranges.take(activity == layout.RANGE)
        for range_number, own in tl.groups(number[activity == layout.RANGE]).items():
            name = self._catalog.range_names.get(range_number, "?")
            timeline.ranges.name[own] = timeline.names.add(name)

    def name_autograd_threads(self, timeline: Timeline) -> None:
        """Add an "autograd" phase for each thread that works only while another is in
        backward().
        """
        backward = timeline.named(timeline.phases, "backward")
        if not len(backward):
            return
        in_backward = tl.Coverage.of(backward)
        active_at = {thread: spans.times for thread, spans in timeline.lines.items()}
        for thread, rows in tl.groups(timeline.calls.thread).items():
            active_at[thread] = timeline.calls.start[rows]
        start = int(backward.start.min())
        end = int(backward.end.max())
        # A Python thread may have ended unannounced, but it would have worked at other
        # times too.
        serving = [
            (start, end, thread, timeline.names.add("autograd"), 0)
            for thread, times in active_at.items()
            if thread not in self._python_threads
            and in_backward.holds(times).mean() > AUTOGRAD_SHARE
        ]
        timeline.phases = Phases.concatenate(
            [timeline.phases, Phases.from_rows(serving)]
        )

    def forget_before(self, time: int) -> None:
        times, packed, _ = self._lines.all.T
        is_kept = times >= time
        for rows in tl.groups(packed >> 32).values():
            # The line that each thread was on at that time stays.
            last = rows[times[rows] < time][-1:]
            is_kept[last] = packed[last] & 0xFFFFFFFF != 0
        self._lines.keep(is_kept)
        self._intervals.keep(self._intervals.all[:, 1] >= time)
        self.site_marks.keep(self.site_marks.all[:, 0] >= time)
        self.samples.forget_before(time)
        for key in [key for key, starts in self._open_ranges.items() if not starts]:
            del self._open_ranges[key]
        tasks = [key for key in self._open_ranges if key[1] == layout.TASK]
        for key in tasks[:-MAX_OPEN_TASKS]:
            del self._open_ranges[key]
