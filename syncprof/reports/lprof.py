"""line_profiler's file and text report, for kernprof's users.

The file is a pickle: written, never loaded.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from syncprof.profile import Profile

UNIT = 1e-9
# kernprof also lists decorated functions that never ran.
Chosen = Sequence[tuple[str, int, str]]


def _timings(profile: Profile, times: str, chosen: Chosen) -> Any:
    ran = {(function.file, function.first_line) for function in profile.functions}
    timings: dict[tuple[str, int, str], list[tuple[int, int, int]]] = {
        key: [] for key in chosen if key[:2] not in ran
    }
    for function in profile.functions:
        # A row with no hits crashes line_profiler's report.
        timings[function.file, function.first_line, function.name] = [
            (
                line.line,
                max(line.hits, 1),
                round((line.adjusted_s if times == "adjusted" else line.wall_s) / UNIT),
            )
            for line in function.lines
        ]
    return timings


def dump(profile: Profile, times: str, chosen: Chosen = ()) -> bytes:
    from line_profiler._line_profiler import LineStats

    return pickle.dumps(LineStats(_timings(profile, times, chosen), UNIT), protocol=4)


def show(
    profile: Profile, times: str, stream: Any, chosen: Chosen, **options: Any
) -> None:
    from line_profiler import show_text

    show_text(_timings(profile, times, chosen), UNIT, stream=stream, **options)
