"""From a profile's evidence to a change and its saving. Each rule is one function that yields advice."""

from __future__ import annotations

from syncprof.advice import host, kernels, ranks, syncs, workers
from syncprof.advice.case import Case
from syncprof.analysis.findings import Findings
from syncprof.analysis.verdict import WORTH_IT
from syncprof.profile import Advice, Profile

RULES = (*syncs.RULES, *host.RULES, *kernels.RULES, *ranks.RULES)


def _best_first(advice: list[Advice], span_s: float) -> list[Advice]:
    kept = [item for item in advice if (item.least_s + item.most_s) / 2 >= WORTH_IT * span_s > 0]
    for item in kept:
        item.most_s = min(item.most_s, span_s)
        item.least_s = min(item.least_s, item.most_s)
    groups = [item.group for item in kept]
    for item in kept:
        item.group = item.group if groups.count(item.group) > 1 else None
    return sorted(kept, key=lambda item: -item.least_s - item.most_s)


def advise(profile: Profile, findings: Findings) -> None:
    """Also gives each sync the fix for its own expression."""
    case = Case(profile, findings)
    syncs.refine_fixes(case)
    if profile.budget:
        advice = [item for rule in RULES for item in rule(case)]
        syncs.mark_alternatives(case, advice)
        profile.advice = _best_first(advice, case.span_s)


def advise_merged(profile: Profile) -> None:
    """The ranks' own advice stands. Only a merge shows who is late."""
    case = Case(profile, Findings())
    late = list(ranks.straggler(case))
    profile.advice = _best_first(
        [item for item in profile.advice if not (late and item.code == "overlap")] + late, case.span_s
    )


def advise_with_workers(profile: Profile) -> None:
    """Only the whole job's profile shows what a sample costs."""
    profile.advice = [workers.with_sample(item, profile) if item.code == "loader" else item for item in profile.advice]
