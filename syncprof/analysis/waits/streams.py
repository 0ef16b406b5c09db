"""Questions about what was on each stream at a given time, answered for many times at once."""

from __future__ import annotations

from collections import Counter

import numpy as np

from syncprof.analysis.constants import EARLY_NS, HANDOVER_NS
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Work


def rows_by_correlation(calls: Calls, correlations: Ints) -> Ints:
    if not len(calls):
        return np.full(len(correlations), NONE, np.int64)
    order = np.argsort(calls.correlation, kind="stable")
    rows = order[
        np.minimum(
            np.searchsorted(calls.correlation[order], correlations), len(calls) - 1
        )
    ]
    return np.where(
        (calls.correlation[rows] == correlations) & (correlations != NONE), rows, NONE
    )


class Streams:
    def __init__(self, work: Work, calls: Calls, call_rows: Ints) -> None:
        self.work = work
        self.rows = {
            (key >> 32, key & 0xFFFFFFFF): rows
            for key, rows in self._by_stream(work).items()
        }
        self.is_first = np.zeros(len(work), bool)
        # Running maxima keep these sorted where records overlap or threads race.
        self._ends = work.end.copy()
        self._launches = work.launched.copy()
        self._has_event = np.zeros(len(work), bool)
        self._launching_thread = tl.pick(calls.thread, call_rows)
        recorded = calls.start[calls.kind == tl.EVENT_RECORD]
        for rows in self.rows.values():
            self.is_first[rows[0]] = True
            self._ends[rows] = np.maximum.accumulate(work.end[rows])
            self._launches[rows] = np.maximum.accumulate(work.launched[rows])
            last = self.last_launched(rows, recorded)
            self._has_event[last[last != NONE]] = True

    @staticmethod
    def _by_stream(work: Work) -> dict[int, Ints]:
        return tl.groups(work.stream_keys)

    @staticmethod
    def _last(values: Ints, rows: Ints, times: Ints) -> Ints:
        position = (
            np.searchsorted(values[rows[0] : rows[-1] + 1], times, side="right") - 1
        )
        return np.where(position >= 0, rows[0] + position, NONE)

    def last_launched(self, rows: Ints, times: Ints) -> Ints:
        return self._last(self._launches, rows, times)

    def last_ended(self, rows: Ints, times: Ints) -> Ints:
        return self._last(self._ends, rows, times)

    def end_of(self, rows: Ints) -> Ints:
        return np.append(self.work.end, np.iinfo(np.int64).min // 2)[rows]

    def later(self, first: Ints, second: Ints) -> Ints:
        return np.where(self.end_of(second) > self.end_of(first), second, first)

    def first_launched(self, streams: Ints, times: Ints) -> Ints:
        """The first work launched on each given stream after each time."""
        found = np.full(len(times), NONE, np.int64)
        for (_, stream), rows in self.rows.items():
            own = np.flatnonzero(streams == stream)
            following = np.maximum(self.last_launched(rows, times[own]) + 1, rows[0])
            found[own] = np.where(following <= rows[-1], following, NONE)
        return found

    def behind_event(self, record_rows: Ints, calls: Calls) -> Ints:
        """The work that each event was recorded behind, where the record's stream is known."""
        found = np.full(len(record_rows), NONE, np.int64)
        known = np.flatnonzero(record_rows != NONE)
        records = calls.take(record_rows[known])
        for (_, stream), rows in self.rows.items():
            own = records.stream == stream
            found[known[own]] = self.last_launched(rows, records.start[own])
        return found

    def releaser(self, went_on: Ints, waiting_since: Ints, asked_at: Ints) -> Ints:
        """The work whose end let something go on, inferred from timing.

        It was launched before the question, and ended last. Work with an event behind it is
        preferred, since a busy unrelated stream always has something that has just ended.
        """
        nearest = np.full(len(went_on), NONE, np.int64)
        marked = nearest.copy()
        marked_rows = np.append(
            np.where(self._has_event, np.arange(len(self.work)), NONE), NONE
        )
        last_marked = np.append(np.maximum.accumulate(marked_rows[:-1]), NONE)
        for rows in self.rows.values():
            row = np.minimum(
                self.last_ended(rows, went_on + 2000),
                self.last_launched(rows, asked_at - 1),
            )
            nearest = self.later(nearest, row)
            marked = self.later(
                marked, np.where(last_marked[row] >= rows[0], last_marked[row], NONE)
            )
        is_recent = self.end_of(marked) > np.maximum(
            waiting_since, went_on - 10 * HANDOVER_NS
        )
        found = np.where(is_recent, marked, nearest)
        return np.where(self.end_of(found) > waiting_since, found, NONE)

    def drained_by(self, calls: Calls) -> Ints:
        """For each sync, the last work of the streams that it can have covered."""
        found = np.full(len(calls), NONE, np.int64)
        numbers = Counter(stream for _, stream in self.rows)
        for (device, stream), rows in self.rows.items():
            row = self.last_launched(rows, calls.start - 1)
            # A sync record's device can be wrong, so it only tells apart streams of the same number.
            is_named = calls.stream == stream
            is_possible = calls.stream == NONE
            if numbers[stream] > 1:
                is_named &= np.isin(calls.device, (device, NONE))
            is_done = self.end_of(row) <= calls.end + np.where(
                is_named, 100 * EARLY_NS, EARLY_NS
            )
            # Another thread's launch may have been under way when the sync began.
            racing = (
                ~is_done
                & (row > rows[0])
                & (self._launching_thread[row] != calls.thread)
            )
            racing &= calls.start - self.work.launched[row] < 100 * EARLY_NS
            row = np.where(racing, row - 1, row)
            is_done |= racing & (self.end_of(row) <= calls.end + EARLY_NS)
            found = self.later(
                found, np.where((is_named | is_possible) & is_done, row, NONE)
            )
        return found
