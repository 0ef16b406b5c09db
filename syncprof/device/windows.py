"""When `kernels` mode cuts its recording, and in `auto`, when it records at all.

Reading a record costs about as much as the launch that made it. So `auto` records without a
break for the first 100,000 records or so, and then only as much as a small share of the run pays
for. The number of records is unknown until they are read, so it is estimated from the last window.
"""

from __future__ import annotations

FIRST_RECORDS = 100_000
WINDOW_RECORDS = 16_000
WANTED_COVERAGE, LEAST_SHARE, MOST_SHARE = 0.1, 0.006, 0.03  # the shares of the run that pauses may take
HURRIED_SHARE = 0.045  # when the program has moved on to lines that no window has seen
STOP_NS, READ_NS = 9000, 5500  # a record; stopping needs no pause when a gap follows
RESTART_NS = 15_000_000
SHORTEST_NS, LONGEST_NS = 50_000_000, 20_000_000_000
FIRST_NS = 300_000_000
TELLING_RECORDS = 1000  # a window with fewer may be followed by the training loop
PROBE_RECORDS = 4000  # the first window shows the rate, and the program waits while it is read
PATIENCE = 2.5  # window lengths that a cut waits for the GPU to drain by itself


class Windows:
    def __init__(self, samples: bool) -> None:
        self.samples = samples
        self.is_open = False
        self._records = self._count = 0
        self._rate = 0.0
        self._length = FIRST_NS
        self._opened_at = self._next_start = self._earliest_start = self._last_length = 0

    @property
    def _wanted_records(self) -> int:
        return max(FIRST_RECORDS - self._records, WINDOW_RECORDS) if self.samples else FIRST_RECORDS

    def open(self, now: int) -> None:
        self.is_open, self._opened_at = True, now

    def urge(self, now: int, records_at_least: int) -> float:
        """From 1, cut if the GPU has drained. From PATIENCE, cut anyway."""
        if not self.is_open:
            return 0 if now < self._next_start else 1 + (now - self._next_start) / self._length
        wanted = self._wanted_records if self._records >= TELLING_RECORDS else PROBE_RECORDS
        return max((now - self._opened_at) / self._length, records_at_least / wanted)

    def hurry(self, now: int) -> bool:
        """End the gap now, if the pauses so far allow it."""
        if now >= self._earliest_start:
            self._next_start = min(self._next_start, now - int(PATIENCE * self._length))
        return now >= self._earliest_start

    def close(self, now: int, records_at_least: int) -> bool:
        """Says whether a gap follows."""
        self.is_open, self._last_length = False, max(now - self._opened_at, 1)
        self._count += 1
        records = max(self._rate * self._last_length, records_at_least)
        # The second window always follows the first, whose cold start is no basis for scaling.
        if not self.samples or self._records + records < 0.9 * FIRST_RECORDS or self._count < 2:
            return False
        share = min(max(WANTED_COVERAGE * records * READ_NS / self._last_length, LEAST_SHARE), MOST_SHARE)
        if RESTART_NS + records * (STOP_NS + READ_NS) <= share * self._last_length:
            return False
        self._next_start = now + int((RESTART_NS + records * READ_NS) / share) - self._last_length
        self._earliest_start = self._opened_at + int((RESTART_NS + records * READ_NS) / HURRIED_SHARE)
        return True

    def learn(self, records: int) -> None:
        """How many records the last window held."""
        self._records += records
        self._rate = records / self._last_length
        growth = min(self._wanted_records / max(records, 1), 40 if records >= TELLING_RECORDS else 3)
        self._length = int(min(max(self._last_length * growth, SHORTEST_NS), LONGEST_NS))
