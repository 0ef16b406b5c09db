"""Finds the rank that works much longer on a line than its peers do."""

from __future__ import annotations

from typing import Any

import numpy as np

from syncprof.profile import Line, Profile, Straggler

# Below this, a difference may be the operating system's scheduling. A trace is a few
# steps on a real cluster.
FLOOR_S = {"imported": 0.001}
LIVE_FLOOR_S = 0.03
MAX_RANKS = 3  # ranks a line


def find_stragglers(
    file: str, line: Line, working: Any, ranks: Any, merged: Profile
) -> list[Straggler]:
    """Find the lines on which one rank is slower than the others.

    `working` is each rank's time on the line, without the time that it waited in
    collectives.
    """
    if len(working) < 2:
        return []
    # set-up is measured against the whole run.
    is_in_steps = merged.step_count > 1 and line.hits > 1
    run_s = (merged.step_s or 0) * merged.step_count if is_in_steps else merged.wall_s
    typical = float(np.sort(working)[(len(working) - 1) // 2])
    found = []
    for position in np.argsort(-working)[:MAX_RANKS].tolist():
        excess = float(working[position]) - typical
        is_large = excess >= 0.15 * run_s and excess >= 0.3 * typical
        is_unusual = excess >= 0.03 * run_s and excess >= 3 * typical
        if (is_large or is_unusual) and excess >= FLOOR_S.get(
            merged.gpu_mode, LIVE_FLOOR_S
        ):
            found.append(Straggler(int(ranks[position]), file, line.line, excess))
    return found
