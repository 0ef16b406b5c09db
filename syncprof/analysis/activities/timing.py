"""Times the rounds of activities as the unprofiled program would have run them.

The CPU may run ahead, so an activity lasts until the GPU has finished its work.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from syncprof.analysis.activities.division import Division, Kind, Rounds
from syncprof.analysis.activities.finder import KEPT_SEGMENTS
from syncprof.analysis.path.budget import caught_up, main_stream
from syncprof.analysis.path.overhead import Curve
from syncprof.analysis.path.retime import Unprofiled
from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Spans, Table


@dataclass
class TimedRounds(Rounds):
    """Their starts and ends are on the unprofiled clock."""

    time: Ints  # without other activities, and without the profiler's pauses
    items: Ints
    number: Ints  # among the rounds of its kind
    recorded_start: Ints
    recorded_end: Ints


class Timer:
    """Its clock runs through all timelines, since a round may span several."""

    def __init__(self) -> None:
        self._history: Curve | None = None
        self._counts: dict[int, int] = {}

    def _readings(self, unprofiled: Unprofiled, start: int, times: Ints) -> Ints:
        """Read the clock at recorded times. `start` is the timeline's."""
        done = when_done(unprofiled, np.append(start, np.maximum(times, start)))
        elapsed = done - Coverage.of(unprofiled.timeline.pauses).until(done)
        readings = elapsed[1:] - elapsed[0]
        if self._history is None:
            return readings
        earlier = self._history.at(times).astype(np.int64)
        return np.where(times < start, earlier, readings + self._history.values[-1])

    def _numbers(self, rounds: Rounds) -> Ints:
        numbers = np.zeros(len(rounds), np.int64)
        self._counts = dict(self._counts)  # a copy of the timer shares the old one
        for kind, rows in tl.groups(rounds.kind).items():
            totals = self._counts.get(kind, 0) + np.cumsum(rounds.count[rows])
            numbers[rows] = totals - rounds.count[rows]
            self._counts[kind] = int(totals[-1])
        return numbers

    def time(
        self, division: Division, unprofiled: Unprofiled, start: int, end: int
    ) -> TimedRounds:
        """Time the rounds of the timeline that goes from `start` to `end`."""
        rounds = division.rounds.take(np.argsort(division.rounds.end, kind="stable"))
        segments = division.segments(end)
        times = tl.distinct_times(
            np.concatenate([rounds.start, rounds.end, segments.start, [start, end]])
        )
        clock = Curve(
            times, np.maximum.accumulate(self._readings(unprofiled, start, times))
        )
        self._history = Curve(
            times[-2 * KEPT_SEGMENTS :], clock.values[-2 * KEPT_SEGMENTS :]
        )

        def read(table: Table) -> Table:
            return Table(
                clock.values[np.searchsorted(times, table.start)],
                clock.values[np.searchsorted(times, table.end)],
            )

        on_clock = read(rounds)
        lengths = on_clock.length
        if division.usual is Kind.TRAIN:
            others = Coverage.of(read(segments.take(segments.kind != Kind.TRAIN)))
            lengths -= np.where(
                rounds.kind == Kind.TRAIN,
                others.within(on_clock.start, on_clock.end),
                0,
            )
        starts = when_done(unprofiled, rounds.start)
        ends = when_done(unprofiled, rounds.end)
        # A request also waits for the work of other requests.
        is_request = rounds.kind == Kind.REQUEST
        starts[is_request] = unprofiled.clock(rounds.start[is_request])
        ends[is_request] = unprofiled.clock(rounds.end[is_request])
        paused = Coverage.of(unprofiled.timeline.pauses).within(starts, ends)
        return TimedRounds.of(
            start=starts,
            end=ends,
            kind=rounds.kind,
            count=rounds.count,
            time=np.maximum(np.where(is_request, ends - starts - paused, lengths), 0),
            items=_items_in(rounds, division),
            number=self._numbers(rounds),
            recorded_start=rounds.start,
            recorded_end=rounds.end,
        )


def when_done(unprofiled: Unprofiled, recorded: Ints) -> Ints:
    """Return when the unprofiled program has done all that it began by those times."""
    work = unprofiled.timeline.work
    return caught_up(work.take(main_stream(work)), unprofiled.clock(recorded))


def kinds_on_path(division: Division, unprofiled: Unprofiled) -> Spans:
    """Return whose work holds the unprofiled program back at each moment."""
    times, kinds = division.kinds
    moved = np.maximum.accumulate(when_done(unprofiled, times))
    moved[0] = min(moved[0], unprofiled.timeline.start)
    return Spans(moved, kinds)


def _items_in(rounds: Rounds, division: Division) -> Ints:
    items = np.zeros(len(rounds), np.int64)
    for kind, rows in tl.groups(rounds.kind).items():
        inputs = division.inputs.take(division.inputs.kind == kind)
        totals = np.append(0, np.cumsum(inputs.items))
        first = np.searchsorted(inputs.end, rounds.start[rows], side="right")
        last = np.searchsorted(inputs.end, rounds.end[rows], side="right")
        items[rows] = totals[last] - totals[first]
    return items
