"""Compares the speed of two profiles, like with like, or says why that cannot be done."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from syncprof.analysis.time_base import main_activity, round_noun
from syncprof.model.text import clean, counted
from syncprof.profile import Activity, Profile

SAME_SIZE = 0.02
SAME_WORK = 0.1
MIN_ROUNDS_FOR_A_MEAN = 20
NOTCH = (
    1.57  # the 95% interval of a median, in quartile ranges over the root of the count
)


@dataclass
class Change:
    subject: str  # a kind of activity, "loop" or "run"
    unit: str  # what the times are of: a step, a token and so on
    before_s: float
    after_s: float
    noise_s: float = 0  # a smaller difference may be chance
    is_gated: bool = True

    @property
    def slowdown(self) -> float:
        return self.after_s / max(self.before_s, 1e-9) - 1

    @property
    def is_clear(self) -> bool:
        return abs(self.after_s - self.before_s) > self.noise_s

    def fails(self, limit: float) -> bool:
        return self.is_gated and self.is_clear and self.slowdown > limit


@dataclass
class Speeds:
    changes: list[Change]  # the main one first
    # What each profile's times in the loop are divided by, or 0 to take the whole
    # run's.
    divisors: tuple[float, float] = (0, 0)
    notes: list[str] = field(default_factory=list)
    why_unfair: str | None = None


def _size(activity: Activity) -> float:
    return (activity.items or 0) / max(activity.count, 1)


def _have_sizes(before: Activity, after: Activity) -> bool:
    return bool(before.items and after.items) and before.item_unit == after.item_unit


def _differ_in_size(before: Activity, after: Activity) -> bool:
    if not _have_sizes(before, after) or before.kind == "request":
        return False
    return not math.isclose(_size(before), _size(after), rel_tol=SAME_SIZE)


def _uncertainty_s(activity: Activity) -> float:
    return NOTCH * (activity.p75_s - activity.p25_s) / math.sqrt(max(activity.count, 1))


def _change_of(before: Activity, after: Activity, *, is_gated: bool) -> Change:
    if not _differ_in_size(before, after):
        noise_s = math.hypot(_uncertainty_s(before), _uncertainty_s(after))
        return Change(
            before.kind,
            round_noun(before),
            before.median_s,
            after.median_s,
            noise_s,
            is_gated,
        )
    noise_s = math.hypot(
        *(_uncertainty_s(each) / _size(each) for each in (before, after))
    )
    before_s, after_s = (
        _without_longest_s(each) / (each.items or 1) for each in (before, after)
    )
    return Change(
        before.kind, before.item_unit or "item", before_s, after_s, noise_s, is_gated
    )


def _without_longest_s(activity: Activity) -> float:
    """Return its time with the longest round as a usual one, since that may be a stall."""
    if activity.count < 3:
        return activity.seconds
    return activity.seconds - max(activity.longest_s - activity.p75_s, 0)


def _whole_loop(
    before: Profile, after: Profile, main: Change, divisors: tuple[float, float]
) -> Iterator[Change]:
    """Compare what a median hides: other activities, and slow steps that keep coming."""
    old, new = (
        {each.kind: each for each in profile.activities if each.kind != "idle"}
        for profile in (before, after)
    )
    mains = before.activities[0], after.activities[0]
    has_others = len(old) > 1 or len(new) > 1
    has_many = min(each.count for each in mains) >= MIN_ROUNDS_FOR_A_MEAN
    is_same_work = math.isclose(*divisors, rel_tol=SAME_WORK)
    # Windows of different lengths hold different numbers of evaluations.
    is_comparable = is_same_work if has_others else has_many
    if not is_comparable or mains[0].kind == "request":
        return
    before_s, after_s = (
        sum(map(_without_longest_s, activities.values())) / divisor
        for activities, divisor in zip((old, new), divisors)
    )
    yield Change("loop", main.unit, before_s, after_s, main.noise_s)


def _kind_of_step(profile: Profile) -> str:
    if profile.step_name:
        return f"a call of {clean(profile.step_name)}"
    return f"counted by {clean(profile.step_source or 'nothing')}"


def _unlike_steps(before: Profile, after: Profile) -> str | None:
    old = _kind_of_step(before)
    new = _kind_of_step(after)
    return None if old == new else f"a step was {old} before, and is {new} after"


def _by_activities(
    before: Profile, after: Profile, old: Activity, new: Activity
) -> Speeds:
    main = _change_of(old, new, is_gated=True)
    is_per_item = _differ_in_size(old, new)
    divisors = (
        (old.items or 1, new.items or 1)
        if is_per_item
        else (old.count or 1, new.count or 1)
    )
    speeds = Speeds([main, *_whole_loop(before, after, main, divisors)], divisors)
    later = {each.kind: each for each in after.activities[1:]}
    for activity in before.activities[1:]:
        if activity.kind in later and activity.kind not in ("idle", "other"):
            # A user waits for the first token, however small its share is.
            is_gated = activity.kind == "prefill" and activity.count > 1
            speeds.changes.append(
                _change_of(activity, later[activity.kind], is_gated=is_gated)
            )
    if is_per_item:
        old_size = counted(round(_size(old)), clean(main.unit))
        speeds.notes.append(
            f"A {round_noun(old)} had {old_size} before and {_size(new):,.0f} after."
        )

    unlike = _unlike_steps(before, after) if round_noun(old) == "step" else None
    if old.kind != new.kind and "other" not in (old.kind, new.kind):
        speeds.why_unfair = f"the main activity was {clean(old.kind)} before, and is {clean(new.kind)} after"
    elif unlike and before.step_count != after.step_count and not _have_sizes(old, new):
        speeds.why_unfair = unlike
    elif unlike:
        speeds.notes.append(f"{unlike[0].upper()}{unlike[1:]}.")
    return speeds


def _mean_step_s(profile: Profile, *, without_overhead: bool) -> float:
    loop = profile.loop
    if not loop or not loop.steps:
        return profile.step_s or 0
    return (loop.unprofiled_s if without_overhead else loop.seconds) / loop.steps


def _by_mean_steps(
    before: Profile, after: Profile, *, without_overhead: bool
) -> Speeds:
    """Compare profiles that have steps and no activities, as those of older releases."""
    times = (
        _mean_step_s(each, without_overhead=without_overhead)
        for each in (before, after)
    )
    steps = [each.loop.steps if each.loop else 0 for each in (before, after)]
    before_s, after_s = times
    speeds = Speeds([Change("other", "step", before_s, after_s)], (steps[0], steps[1]))
    if before.step_count != after.step_count:
        speeds.why_unfair = _unlike_steps(before, after)
    return speeds


def _by_whole_runs(
    before: Profile, after: Profile, times_s: tuple[float, float]
) -> Speeds:
    speeds = Speeds([Change("run", "run", *times_s)])
    old, new = (each.loop.launches or 0 if each.loop else 0 for each in (before, after))
    if old and new and not math.isclose(old, new, rel_tol=SAME_WORK):
        text = f"hold different amounts of work: {counted(old, 'launch')} before and {new:,} after"
        # A trace is a window of any length, while a program may simply launch less.
        if "imported" in (before.gpu_mode, after.gpu_mode):
            speeds.why_unfair = f"the traces have no steps in common, and {text}"
        else:
            speeds.notes.append(f"The runs {text}.")
    return speeds


def compare_speeds(
    before: Profile,
    after: Profile,
    whole_runs_s: tuple[float, float],
    *,
    without_overhead: bool,
) -> Speeds:
    """`whole_runs_s` is what is compared if they have no steps."""
    old = main_activity(before)
    new = main_activity(after)
    have_steps = all(each.step_count and each.step_s for each in (before, after))
    if old and new:
        speeds = _by_activities(before, after, old, new)
    elif have_steps and (before.step_count > 1) == (after.step_count > 1):
        speeds = _by_mean_steps(before, after, without_overhead=without_overhead)
    else:
        speeds = _by_whole_runs(before, after, whole_runs_s)
    old_gpu, new_gpu = (each.environment.get("gpu") for each in (before, after))
    if old_gpu and new_gpu and old_gpu != new_gpu:
        speeds.why_unfair = (
            f"the GPUs differ: {clean(old_gpu)} before, and {clean(new_gpu)} after"
        )
    return speeds
