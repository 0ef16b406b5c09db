"""When `kernels` mode cuts its recording, and in `auto`, when it records at all.

Reading a record costs about as much as the launch that made it. So `auto` records without a
break for the first 100,000 records or so, and then only as much as a small share of the run pays for.
"""

from __future__ import annotations

FIRST_RECORDS = 100_000
WINDOW_RECORDS = 16_000
PAUSE_SHARE = 0.03
SHORTEST_NS, LONGEST_NS = 50_000_000, 20_000_000_000
FIRST_NS = 1_000_000_000  # the rate is unknown until something has been read
PATIENCE = 2.5  # window lengths that a cut waits for the GPU to drain by itself


class Windows:
    def __init__(self, samples: bool) -> None:
        self.samples = samples
        self.is_open = False
        self._records = self._count = 0
        self._length = FIRST_NS
        self._opened_at = self._next_start = 0
        self._last_length = 0

    @property
    def wanted_records(self) -> int:
        return max(FIRST_RECORDS - self._records, WINDOW_RECORDS) if self.samples else FIRST_RECORDS

    def open(self, now: int) -> None:
        self.is_open, self._opened_at = True, now

    def urge(self, now: int, records_at_least: int) -> float:
        """From 1, cut if the GPU has drained. From PATIENCE, cut anyway."""
        if not self.is_open:
            return 0 if now < self._next_start else 1 + (now - self._next_start) / self._length
        return max((now - self._opened_at) / self._length, records_at_least / self.wanted_records)

    def close(self, now: int, records: int) -> None:
        self.is_open, self._last_length = False, max(now - self._opened_at, 1)
        self._records += records
        self._count += 1
        # Growth is limited, since a quiet window may be followed by the training loop.
        length = self._last_length * min(self.wanted_records / max(records, 1), 3)
        self._length = int(min(max(length, SHORTEST_NS), LONGEST_NS))

    def goes_on(self, now: int, pause_ns: int) -> bool:
        """After a pause for reading: whether the next window starts at once."""
        # The second window always follows the first, whose cold start is no basis for scaling.
        if not self.samples or self._records < FIRST_RECORDS or self._count < 2:
            return True
        self._next_start = now + int(pause_ns / PAUSE_SHARE) - self._last_length
        return self._next_start <= now
