"""Guesses in `events` mode where a full queue held a line up.

The sign is a launching line that is slower than it can be, while the queue is deep
enough to be full.
"""

from __future__ import annotations

from typing import NamedTuple

from syncprof.analysis.constants import COMMAND_NS, QUEUE_DEPTH
from syncprof.analysis.waits.markers import FEW_COMMANDS, Bracket, Lane, Marker, Queued

# The least host time of a line and of a launch, to estimate how many it made.
LINE_NS = 12_000
LAUNCH_NS = 8500
LAUNCHES_PER_ALLOCATION = 1.3
OPERATOR_NS = 400_000  # a line that allocates less often than this works in place
DEEP_QUEUE = 0.83 * QUEUE_DEPTH  # the commands in a bracket are only estimated
STALL_NS = 25_000
FULL_MARGIN = 20  # commands


class Stall(NamedTuple):
    start: int
    end: int
    awaited: Bracket
    in_marker: bool  # and not in one of the line's own launches


def _estimate_commands(
    marker: Marker, work: Bracket | None, quickest_ns: int, *, is_repeat: bool
) -> float:
    """Estimate a line's launches, with its marker.

    A first run may be slow for loading modules.
    """
    if not work:
        return 1
    launches = 1.0
    if is_repeat and quickest_ns > 3 * LINE_NS:
        launches = (quickest_ns - LINE_NS) / LAUNCH_NS
    if marker.allocations * OPERATOR_NS > quickest_ns:
        # A model spends far longer on a launch than a bare loop.
        launches = min(launches, marker.allocations * LAUNCHES_PER_ALLOCATION)
    return 1 + min(launches, (work.end - work.start) / COMMAND_NS)


def _awaited_by_one_launch(
    lane: Lane, retired: list[Bracket], start: int, end: int, depth: float
) -> Bracket | None:
    """Find the one retirement that a single launch needed."""
    awaited = max(
        retired[:FEW_COMMANDS], key=lambda bracket: bracket.end - bracket.start
    )
    if awaited.end - awaited.start < STALL_NS:
        return None
    if end - awaited.end < 4 * STALL_NS < awaited.end - start:
        # A call that returns on cue shows how deep a full queue is.
        lane.full_at = depth
    elif depth < lane.full_at - FULL_MARGIN:
        # One that returns late may only have lost its core, so it is believed at that
        # depth alone.
        return None
    return awaited


def _awaited(
    lane: Lane, start: int, end: int, depth: float, *, is_one_launch: bool
) -> Bracket | None:
    """Find the work whose end made room, or None if this was no stall."""
    if depth < DEEP_QUEUE:
        return None
    first_at = lane.bracket_at(start)
    running_at = lane.bracket_at(end)
    if running_at == len(lane.brackets):
        return None
    first = lane.brackets[first_at]
    running = lane.brackets[running_at]
    # A stall ends when a command retires. While one long kernel runs, a slow line is
    # only noise.
    if first is running and running.commands <= FEW_COMMANDS:
        return None
    # Nor does a stall begin while short kernels retire faster than the host can launch.
    if first.end - first.start < STALL_NS and end - start < 20 * STALL_NS:
        return None
    if is_one_launch and first.commands <= FEW_COMMANDS:
        retired = lane.brackets[first_at:running_at]
        return _awaited_by_one_launch(lane, retired, start, end, depth)
    return running


class StallFinder:
    def __init__(self) -> None:
        # By the two markers around a line.
        self._quickest: dict[tuple[object, ...], int] = {}

    def add(
        self, marker: Marker, previous: Marker | None, work: Bracket | None
    ) -> list[Stall]:
        """Take a thread's next marker, and the work that it closes.

        Return the stalls since the previous one.
        """
        lane = marker.lane
        depth_before = lane.depth_at(marker.since)
        depth_after = lane.depth_at(marker.before)
        key = (
            (previous.stack, previous.tag, marker.stack, marker.tag) if previous else ()
        )
        length = marker.before - marker.since
        is_repeat = key in self._quickest
        quickest = min(self._quickest.get(key, length), length)
        self._quickest[key] = quickest

        commands = _estimate_commands(marker, work, quickest, is_repeat=is_repeat)
        if work:
            work.commands = commands
        lane.enqueue(
            Queued(work.start if work else marker.reached, marker.reached, commands)
        )
        if previous and previous.sync:
            return []

        stalls = []
        if work and length - quickest > STALL_NS + 0.3 * quickest:
            start = marker.since + int(1.1 * quickest)
            is_one_launch = commands <= FEW_COMMANDS
            # A call that returns late finds the queue drained, so its depth counts as
            # the line began.
            depth = depth_before if is_one_launch else depth_after
            awaited = _awaited(
                lane,
                start,
                marker.before,
                depth + commands,
                is_one_launch=is_one_launch,
            )
            if awaited:
                stalls.append(Stall(start, marker.before, awaited, in_marker=False))
        if marker.after - marker.before > STALL_NS:
            depth = depth_after + commands
            awaited = _awaited(
                lane, marker.before, marker.after, depth, is_one_launch=True
            )
            if awaited:
                stalls.append(
                    Stall(marker.before, marker.after, awaited, in_marker=True)
                )
        return stalls
