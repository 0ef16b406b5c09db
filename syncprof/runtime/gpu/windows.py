"""When the torch.profiler fallback cuts its recording, and in `auto`, when it records
at all.

Reading a record there costs about as much as the launch that made it. The number of
records is unknown until they are read, so each window's length comes from the rate in
the one before.
"""

from __future__ import annotations

WINDOW_RECORDS = 20_000
FIRST_NS = 300_000_000
SHORTEST_NS = 50_000_000
LONGEST_NS = 5_000_000_000
MAX_GROWTH = 3  # a quiet window may be followed by the training loop
FREE_NS = 1_000_000_000  # of pauses, before they are rationed
PAUSE_SHARE = 0.04
MAX_AGE = 2.5  # window lengths that a cut waits for the GPU to drain by itself


class Windows:
    def __init__(self, *, may_rest: bool) -> None:
        self._may_rest = may_rest
        self._length = FIRST_NS
        self._opened_at = 0
        self._paused = 0
        self.next_start = 0

    def open(self, now: int) -> None:
        self._opened_at = now

    def age(self, now: int) -> float:
        """Return how long the window has been open, in planned lengths."""
        return (now - self._opened_at) / self._length

    def close(self, now: int, records: int, pause_ns: int) -> None:
        length = now - self._opened_at
        growth = min(WINDOW_RECORDS / max(records, 1), MAX_GROWTH)
        self._length = int(min(max(length * growth, SHORTEST_NS), LONGEST_NS))
        self._paused += pause_ns
        rests = self._may_rest and self._paused > FREE_NS
        self.next_start = (
            self._opened_at + int(pause_ns / PAUSE_SHARE) if rests else now
        )
