"""The first sentences of a report: what the job does, how fast, and what limits it."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.analysis.path.budget import BUSY_KEYS
from syncprof.analysis.runs import failed_before_first_step
from syncprof.analysis.time_base import round_noun
from syncprof.model.text import clean, counted, duration, percent
from syncprof.profile import Activity
from syncprof.reports.view import View

_BOTTLENECKS = {
    "gpu-bound": "GPU-bound",
    "host-bound": "CPU-bound",
    "cpu-only": "CPU only",
}
_TITLES = {
    "train": "training",
    "rollout": "rollouts",
    "checkpoint": "checkpoints",
    "request": "requests",
    "other": "other work",
}
SKEW = 0.05  # between the mean and the median, for both to be given
MIN_NAMED_SHARE = 0.02
MAX_NAMED = 2


def bottleneck_name(verdict: str) -> str:
    return _BOTTLENECKS.get(verdict, clean(verdict).capitalize())


def title_of(activity: Activity) -> str:
    return _TITLES.get(activity.kind, clean(activity.kind))


def _is_often_slow(activity: Activity) -> bool:
    """Tell slow rounds that keep coming, as from a DataLoader's workers, from a stall."""
    if activity.p75_s > 1.2 * activity.median_s:
        return True
    return activity.count >= 20 and activity.p95_s > 1.5 * activity.median_s


def _typical_time(view: View, main: Activity) -> tuple[str, bool]:
    """Return how long a round takes, and whether that is also the mean."""
    median = duration(main.median_s)
    mean_s = main.seconds / max(main.count, 1)
    noun = round_noun(main)
    if main.kind == "train" and not view.steps:
        noun = "training step"
    if main.kind == "request":
        tail = f"p95 {duration(main.p95_s)}, p99 {duration(main.p99_s)}"
        return f"{median} per request (p50; {tail})", False
    if abs(mean_s - main.median_s) <= SKEW * main.median_s:
        return f"{median} per {noun}", True
    if _is_often_slow(main):
        return f"{duration(mean_s)} per {noun} (mean; the median is {median})", False
    return f"{median} per {noun} (median; the mean is {duration(mean_s)})", False


def _without_budget(view: View) -> str:
    profile = view.profile
    recorded = duration(profile.wall_s)
    length = _typical_time(view, view.main)[0] if view.main else ""
    if profile.verdict == "cpu-only":
        lacks_children = any(
            notice.code == "children-unseen" for notice in profile.warnings
        )
        if lacks_children or any(child.gpu_busy_s for child in profile.children):
            return f"This process did no GPU work in {recorded}."
        if length or view.steps:
            return f"CPU only: {length or view.time(view.span_s) + view.unit}, with no GPU work."
        return f"CPU only: no GPU work in {recorded}."
    if profile.verdict:
        return f"{clean(profile.verdict)}: {recorded} recorded."
    if not profile.wall_s:
        return "Nothing was recorded."
    if failed_before_first_step(profile):
        return f"The program failed before its first step, after {recorded}."
    if view.has_gpu:
        return f"No bottleneck found: CUDA was called, but no kernel is on record in {recorded}."
    if length:
        return f"CPU time only: {length}; the GPU was not measured."
    return f"CPU time only: the GPU was not measured in these {recorded}."


def verdict_sentence(view: View) -> str:
    profile = view.profile
    if profile.verdict == "cpu-only" or not view.budget:
        return _without_budget(view)
    main = view.main
    verdict = profile.verdict or ""
    budget = view.budget
    if main and main.budget and not view.steps:
        verdict = main.verdict or verdict
        budget = main.budget
    busy_share = sum(budget.get(key, 0) for key in BUSY_KEYS) / (
        sum(budget.values()) or 1
    )
    if main:
        length, is_mean = _typical_time(view, main)
        busy = (
            duration(busy_share * main.median_s)
            if is_mean
            else f"{percent(busy_share)} of the time"
        )
    else:
        length = view.time(view.span_s) + (view.unit or " in steady state")
        busy = view.time(busy_share * view.span_s)
    # Event pairs cannot see kernels that end before their line does.
    if verdict != "gpu-bound" and profile.gpu_mode in ("events", "sync"):
        busy = f"at least {busy}"
    return f"{bottleneck_name(verdict)}: {length}, with the GPU busy for {busy}."


def throughput(view: View) -> Iterator[str]:
    main = view.main
    if main and main.items and main.seconds > 0 and main.kind != "request":
        rate = float(f"{main.items / main.seconds:.3g}")
        yield f"That is {counted(rate, clean(main.item_unit or 'item'))} per second."


def _label(view: View, activity: Activity) -> str:
    details = []
    if activity.name != activity.kind:
        details.append(f"{clean(activity.name)}()")
    if activity.file:
        details.append(view.mention(activity.file, activity.line))
    title = title_of(activity).capitalize()
    return f"{title} ({' at '.join(details)})" if details else title


def _other_activity(view: View, activity: Activity) -> str:
    verb = "take" if title_of(activity).endswith("s") else "takes"
    text = f"{_label(view, activity)} {verb} {percent(activity.seconds / view.span_s)} of the loop"
    if activity.kind == "other":
        return f"{text}."
    if activity.count == 1:
        return f"{text}: once, for {duration(activity.median_s)}."
    return f"{text}: {activity.count:,} times, {duration(activity.median_s)} each."


def _tokens(view: View, activity: Activity) -> str:
    median = duration(activity.median_s)
    if activity.kind == "decode":
        return f"Decoding takes {median} per token."
    if not activity.seconds:
        return f"The first token took {median}, in a cold start."
    share = percent(activity.seconds / view.span_s)
    return f"The first token takes {median}; prefill is {share} of the time."


def other_activities(view: View) -> Iterator[str]:
    loop = view.profile.loop
    if not view.main or not loop:
        return
    others = view.profile.activities[1:]
    for activity in others:
        if activity.kind in ("prefill", "decode"):
            yield _tokens(view, activity)
    apart = ["prefill", "decode", "idle", *(["other"] if view.steps else [])]
    named = [
        activity
        for activity in others
        if activity.kind not in apart
        and activity.seconds >= MIN_NAMED_SHARE * view.span_s
    ]
    for activity in named[:MAX_NAMED]:
        yield _other_activity(view, activity)
    idle_share = loop.idle_s / (loop.idle_s + view.span_s)
    if idle_share >= MIN_NAMED_SHARE:
        yield f"The server is idle for {percent(idle_share)} of the time, which is left out."


def changes_over_time(view: View) -> Iterator[str]:
    main = view.main
    if not main:
        return
    extras = [
        f"{duration(line.seconds)} more at {view.mention(line.file, line.line)}"
        for line in main.slow_lines[:2]
    ]
    if extras:
        yield f"Slow requests spend {' and '.join(extras)}."
    growth = main.growth
    if not growth:
        return
    text = f"{round_noun(main).capitalize()}s grow from {duration(growth.first_s)} to {duration(growth.last_s)}"
    if growth.line:
        share = growth.line.seconds / ((growth.last_s - growth.first_s) or 1)
        amount = "all" if share > 0.95 else percent(share)
        text += (
            f", {amount} of it at {view.mention(growth.line.file, growth.line.line)}"
        )
    yield f"{text}."
