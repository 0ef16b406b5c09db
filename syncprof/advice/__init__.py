"""From a profile's evidence to a change and its saving. Each rule is one function that yields advice."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from syncprof.advice import host, kernels, ranks, syncs, workers
from syncprof.advice.context import AdviceContext
from syncprof.analysis.observations import Observations
from syncprof.analysis.verdict import WORTH_IT
from syncprof.errors import describe_error
from syncprof.profile import Advice, Notice, Profile

RULES = (*syncs.RULES, *host.RULES, *kernels.RULES, *ranks.RULES)


def _best_first(advice: list[Advice], span_s: float) -> list[Advice]:
    kept = [
        item
        for item in advice
        if (item.least_s + item.most_s) / 2 >= WORTH_IT * span_s > 0
    ]
    for item in kept:
        item.most_s = min(item.most_s, span_s)
        item.least_s = min(item.least_s, item.most_s)
    groups = [item.group for item in kept]
    for item in kept:
        item.group = item.group if groups.count(item.group) > 1 else None
    return sorted(kept, key=lambda item: -item.least_s - item.most_s)


@contextmanager
def _failing_alone(profile: Profile) -> Iterator[None]:
    """A rule that fails costs its own advice, and nothing else."""
    try:
        yield
    except Exception as error:
        if all(notice.code != "advice-failed" for notice in profile.warnings):
            message = f"a recommendation may be missing, since its rule failed: {describe_error(error)}"
            profile.warnings.append(Notice("advice-failed", message))


def advise(profile: Profile, observed: Observations) -> None:
    """Add the recommendations, and give each sync the fix for its own expression."""
    context = AdviceContext(profile, observed)
    with _failing_alone(profile):
        syncs.refine_fixes(context)
    if not profile.budget:
        return
    advice: list[Advice] = []
    for rule in RULES:
        with _failing_alone(profile):
            advice += rule(context)
    with _failing_alone(profile):
        syncs.mark_alternatives(context, advice)
    profile.advice = _best_first(advice, context.span_s)


def advise_merged(profile: Profile) -> None:
    """The ranks' own advice stands. Only a merge shows who is late."""
    context = AdviceContext(profile, Observations())
    late: list[Advice] = []
    with _failing_alone(profile):
        late += ranks.straggler(context)
    kept = [item for item in profile.advice if not (late and item.code == "overlap")]
    profile.advice = _best_first(kept + late, context.span_s)


def advise_with_workers(profile: Profile) -> None:
    """Only the whole job's profile shows what a sample costs."""
    with _failing_alone(profile):
        profile.advice = [
            workers.with_sample(item, profile) if item.code == "loader" else item
            for item in profile.advice
        ]
