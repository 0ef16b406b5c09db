"""Tells whether profiles are of one run, and whether that run can be trusted."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime

from syncprof.model.steps import MARKED
from syncprof.profile import ENDINGS, Profile, Run

MAX_CLOCK_SKEW_S = 60  # between the machines of a job
_FAILURES = {
    "running": "the run was still going on",
    "signal": "the program was stopped by a signal",
    "killed": "the program was killed, crashed or called os._exit",
    "error": "the program ended with an error",
}


def _seconds(time: str) -> float | None:
    try:
        return datetime.fromisoformat(time.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        return None


def _ended_before(first: Run, second: Run) -> bool:
    saved = _seconds(first.saved)
    started = _seconds(second.started)
    return (
        saved is not None and started is not None and saved + MAX_CLOCK_SKEW_S < started
    )


def is_same_run(first: Run | None, second: Run | None) -> bool:
    """Tell whether two profiles are of one run.

    Profiles that name no run count as one.

    Ranks that were started by hand get the same id each time, so their times must also
    overlap.
    """
    if first is None or second is None:
        return first is second
    if first.id != second.id:
        return False
    return not _ended_before(first, second) and not _ended_before(second, first)


def worst_ending(endings: Iterable[str]) -> str:
    """Return the worst of the endings.

    One that a later version has added counts as the worst.
    """
    order = {ending: position for position, ending in enumerate(ENDINGS)}
    return max(endings, key=lambda ending: order.get(ending, len(order)))


def merged_run(runs: list[Run]) -> Run | None:
    if not runs:
        return None
    return Run(
        id=runs[0].id,
        started=min(run.started for run in runs),
        ending=worst_ending(run.ending for run in runs),
        saved=max(run.saved for run in runs),
    )


def failure_of(profile: Profile) -> str | None:
    """Say why the program did not run to its end, if the profile tells."""
    if not profile.run or profile.run.ending == "ok":
        return None
    return _FAILURES.get(profile.run.ending, "the program did not end well")


def failed_before_first_step(profile: Profile) -> bool:
    """One call of a function or of a module shows no steps."""
    least = 1 if profile.step_source in MARKED else 2
    return bool(
        profile.run and profile.run.ending == "error" and profile.step_count < least
    )
