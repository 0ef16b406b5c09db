"""The time of day, as profiles give it."""

from __future__ import annotations

import time

from syncprof.unpatched import time_ns


def utc_now() -> str:
    """Return the time in ISO 8601. Importing datetime would slow every start."""
    seconds, nanoseconds = divmod(time_ns(), 1_000_000_000)
    date = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
    return f"{date}.{nanoseconds // 1_000_000:03}Z"
