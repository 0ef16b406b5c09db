"""What a report divides the loop's times by."""

from __future__ import annotations

from typing import NamedTuple

from syncprof.profile import Activity, Profile

ONE_THING = (
    0.95  # of the loop; with less, a round's figures would hold other activities
)
_ROUNDS = {
    "evaluation": "evaluation",
    "rollout": "rollout",
    "checkpoint": "checkpoint",
    "request": "request",
    "prefill": "prompt",
    "decode": "token",
}


class TimeBase(NamedTuple):
    """Without rounds, times are of the whole loop."""

    rounds: int = 0
    noun: str = "step"


def round_noun(activity: Activity) -> str:
    return _ROUNDS.get(activity.kind, "step")


def main_activity(profile: Profile) -> Activity | None:
    """Return the activity whose rounds the job is measured in, if it has any."""
    if not profile.activities or not profile.loop:
        return None
    main = profile.activities[0]
    return main if profile.loop.steps or main.kind in _ROUNDS else None


def time_base(profile: Profile) -> TimeBase:
    main = main_activity(profile)
    if not profile.loop:
        return TimeBase()
    if not main:
        return TimeBase(profile.loop.steps)
    if main.kind != "request" and main.seconds < ONE_THING * profile.loop.unprofiled_s:
        return TimeBase()
    if main.kind in _ROUNDS:
        return TimeBase(main.count, round_noun(main))
    return TimeBase(profile.loop.steps)
