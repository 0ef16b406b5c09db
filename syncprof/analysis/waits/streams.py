"""Questions about what was on each stream at a given time, answered for many times at
once.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from syncprof.analysis.constants import EARLY_NS, HANDOVER_NS
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Work

RELEASE_SLACK_NS = 2000  # by which work may seem to end after what it let go on


def rows_by_correlation(calls: Calls, correlations: Ints) -> Ints:
    """Find the call of each correlation id, or NONE."""
    if not len(calls):
        return np.full(len(correlations), NONE, np.int64)
    order = np.argsort(calls.correlation, kind="stable")
    positions = np.searchsorted(calls.correlation[order], correlations)
    rows = order[np.minimum(positions, len(calls) - 1)]
    is_found = (calls.correlation[rows] == correlations) & (correlations != NONE)
    return np.where(is_found, rows, NONE)


class Streams:
    """Indexes work that is sorted by device, stream and start.

    Answers are rows of it, or NONE.
    """

    def __init__(
        self, work: Work, calls: Calls, call_rows: Ints, is_replayed: Mask
    ) -> None:
        self.work = work
        self.rows = {
            (key >> 32, key & 0xFFFFFFFF): rows
            for key, rows in tl.groups(work.stream_keys).items()
        }
        self.is_first = np.zeros(len(work), bool)
        # Running maxima keep these sorted where records overlap or threads race.
        self._ends = work.end.copy()
        self._launches = work.launched.copy()
        self._has_event = np.zeros(len(work), bool)
        self._launching_thread = tl.pick(calls.thread, call_rows)
        self._is_replayed = np.append(is_replayed, False)
        recorded = calls.start[calls.kind == tl.EVENT_RECORD]
        for rows in self.rows.values():
            self.is_first[rows[0]] = True
            self._ends[rows] = np.maximum.accumulate(work.end[rows])
            self._launches[rows] = np.maximum.accumulate(work.launched[rows])
            last = self.last_launched(rows, recorded)
            self._has_event[last[last != NONE]] = True

    @staticmethod
    def _last(values: Ints, rows: Ints, times: Ints) -> Ints:
        of_stream = values[rows[0] : rows[-1] + 1]
        position = np.searchsorted(of_stream, times, side="right") - 1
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
        """Find the first work launched on each given stream after each time."""
        found = np.full(len(times), NONE, np.int64)
        for (_, stream), rows in self.rows.items():
            own = np.flatnonzero(streams == stream)
            following = np.maximum(self.last_launched(rows, times[own]) + 1, rows[0])
            found[own] = np.where(following <= rows[-1], following, NONE)
        return found

    def behind_event(self, record_rows: Ints, calls: Calls) -> Ints:
        """Find the work that each event was recorded behind, where the record's stream
        is known.
        """
        found = np.full(len(record_rows), NONE, np.int64)
        known = np.flatnonzero(record_rows != NONE)
        records = calls.take(record_rows[known])
        for (_, stream), rows in self.rows.items():
            own = records.stream == stream
            found[known[own]] = self.last_launched(rows, records.start[own])
        return found

    def releaser(self, went_on: Ints, waiting_since: Ints, asked_at: Ints) -> Ints:
        """Infer from timing the work whose end let something go on.

        It was launched before the question, and ended last. Work with an event behind
        it is preferred, since a busy unrelated stream always has something that has
        just ended.
        """
        marked_rows = np.where(self._has_event, np.arange(len(self.work)), NONE)
        last_marked = np.append(np.maximum.accumulate(marked_rows), NONE)
        nearest = np.full(len(went_on), NONE, np.int64)
        nearest_marked = nearest.copy()
        for rows in self.rows.values():
            last_ended = self.last_ended(rows, went_on + RELEASE_SLACK_NS)
            row = np.minimum(last_ended, self.last_launched(rows, asked_at - 1))
            # The slack must not make a short kernel its own cause.
            row = np.minimum(row, self._last(self.work.start, rows, went_on - 1))
            marked = np.where(last_marked[row] >= rows[0], last_marked[row], NONE)
            nearest = self.later(nearest, row)
            nearest_marked = self.later(nearest_marked, marked)
        recent_since = np.maximum(waiting_since, went_on - 10 * HANDOVER_NS)
        is_recent = self.end_of(nearest_marked) > recent_since
        found = np.where(is_recent, nearest_marked, nearest)
        return np.where(self.end_of(found) > waiting_since, found, NONE)

    def drained_by(self, calls: Calls) -> Ints:
        """Find for each sync the last work of the streams that it can have covered."""
        found = np.full(len(calls), NONE, np.int64)
        numbers = Counter(stream for _, stream in self.rows)
        for (device, stream), rows in self.rows.items():
            row = self.last_launched(rows, calls.start - 1)
            # A sync record's device can be wrong, so it only tells apart streams of the
            # same number.
            is_named = calls.stream == stream
            # A graph runs its branches on streams that the driver invents.
            is_possible = (calls.stream == NONE) | self._is_replayed[row]
            if numbers[stream] > 1:
                is_named &= np.isin(calls.device, (device, NONE))
            slack = np.where(is_named, 100 * EARLY_NS, EARLY_NS)
            is_done = self.end_of(row) <= calls.end + slack

            # Another thread's launch may have been under way when the sync began.
            is_racing = ~is_done & (row > rows[0])
            is_racing &= self._launching_thread[row] != calls.thread
            is_racing &= calls.start - self.work.launched[row] < 100 * EARLY_NS
            row = np.where(is_racing, row - 1, row)
            is_done |= is_racing & (self.end_of(row) <= calls.end + EARLY_NS)

            is_covered = (is_named | is_possible) & is_done
            found = self.later(found, np.where(is_covered, row, NONE))
        return found
