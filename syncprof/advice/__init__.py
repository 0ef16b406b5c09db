"""From a profile's figures to recommendations: rules find facts, which are then worded
and ranked.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from syncprof.advice import registry
from syncprof.advice.context import AdviceContext
from syncprof.advice.finding import Finding, Rule
from syncprof.advice.rules import loader, straggler
from syncprof.advice.rules.overlap import ExposedCommunication
from syncprof.advice.sync_fixes import with_fixes
from syncprof.analysis.observations import Observations, Saving
from syncprof.analysis.verdict import WORTH_IT
from syncprof.errors import describe_error
from syncprof.profile import Advice, Notice, Profile

_CPU_OVERHEADS = "loader", "gc", "checkpoint"
# These save time in which the GPU waits for Python, which tracing slows down.
_SAVING_PYTHON_TIME = "loader", "host-line", "sync", "launch-overhead"
OVERHEAD_ERROR = 0.1  # how far off the estimate of the profiler's overhead may be


class _Failures:
    """Lets a rule fail alone: it costs its own advice, and nothing else."""

    def __init__(self) -> None:
        self._first: Exception | None = None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._first = self._first or error

    def noted_in(self, profile: Profile) -> Profile:
        is_noted = any(notice.code == "advice-failed" for notice in profile.warnings)
        if self._first is None or is_noted:
            return profile
        message = f"a recommendation may be missing, since its rule failed: {describe_error(self._first)}"
        return replace(
            profile, warnings=[*profile.warnings, Notice("advice-failed", message)]
        )


def _find(
    rules: Iterable[Rule], context: AdviceContext, failures: _Failures
) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        with failures.caught():
            findings += rule(context)
    return findings


def _worded(
    findings: list[Finding], context: AdviceContext, failures: _Failures
) -> list[Advice]:
    advice = []
    for finding in findings:
        with failures.caught():
            advice.append(finding.worded(context))
    return advice


def _with_alternatives(
    findings: list[Finding], context: AdviceContext
) -> list[Finding]:
    """Group a sync with the CPU overhead that its removal would hide behind the GPU.

    That is how a sync comes to save more than the budget's part for syncs.
    """
    hiding = [
        each
        for each in findings
        if each.code == "sync" and each.least_s > context.budget["sync"]
    ]
    overheads = [each for each in findings if each.code in _CPU_OVERHEADS]
    if not hiding or not overheads:
        return findings
    grouped = [*hiding, max(overheads, key=lambda each: each.least_s)]
    return [
        dataclasses.replace(each, group="syncs") if each in grouped else each
        for each in findings
    ]


def _beyond_doubt(findings: list[Finding], profile: Profile) -> list[Finding]:
    """Leave out savings that may be only what is left of the profiler's overhead."""
    overhead_s = (profile.loop.overhead_s or 0) if profile.loop else 0
    return [
        each
        for each in findings
        if each.code not in _SAVING_PYTHON_TIME
        or each.least_s >= OVERHEAD_ERROR * overhead_s
    ]


def _best_first(advice: list[Advice], span_s: float) -> list[Advice]:
    kept = [
        item
        for item in advice
        if (item.least_s + item.most_s) / 2 >= WORTH_IT * span_s > 0
    ]
    group_sizes = Counter(item.group for item in kept)
    ranked = [
        replace(
            item,
            least_s=min(item.least_s, span_s),
            most_s=min(item.most_s, span_s),
            group=item.group if group_sizes[item.group] > 1 else None,
        )
        for item in kept
    ]
    return sorted(ranked, key=lambda item: -item.least_s - item.most_s)


def advise(profile: Profile, observed: Observations) -> tuple[Profile, list[Finding]]:
    """Return the profile with its syncs, their fixes and its advice, and the findings
    behind that.
    """
    failures = _Failures()
    with failures.caught():
        syncs = with_fixes(AdviceContext(profile, observed))
        observed = dataclasses.replace(observed, syncs=syncs)
    profile = replace(
        profile,
        syncs=[each.sync for each in observed.syncs if not each.is_outside],
        outside_syncs=[each.sync for each in observed.syncs if each.is_outside],
    )
    findings = []
    if profile.budget:
        context = AdviceContext(profile, observed)
        findings = _beyond_doubt(_find(registry.RULES, context, failures), profile)
        findings = _with_alternatives(findings, context)
        profile = replace(
            profile,
            advice=_best_first(_worded(findings, context, failures), context.span_s),
        )
    return failures.noted_in(profile), findings


def advise_merged(profile: Profile) -> Profile:
    """Add what only a merge shows: which rank is late.

    That explains exposed communication.
    """
    failures = _Failures()
    context = AdviceContext(profile)
    late = _worded(_find([straggler.find], context, failures), context, failures)
    kept = [
        item
        for item in profile.advice
        if not (late and item.code == ExposedCommunication.code)
    ]
    return failures.noted_in(
        replace(profile, advice=_best_first(kept + late, context.span_s))
    )


def _with_workers(
    advice: Advice, finding: loader.SlowLoader, profile: Profile
) -> Advice:
    # A merge has changed the saving since the finding was made.
    saving = Saving(advice.least_s, advice.most_s)
    finding = dataclasses.replace(
        finding, place=(advice.file, advice.line), saving=saving, group=advice.group
    )
    refined = loader.with_workers(finding, profile)
    if refined is None:
        return advice
    worded = refined.worded(AdviceContext(profile))
    # The profile may no longer hold the text of that line.
    return (
        replace(worded, source=advice.source)
        if refined.place == finding.place
        else worded
    )


def advise_with_workers(profile: Profile, findings: Iterable[Finding]) -> Profile:
    """Add what only the whole job's profile shows: what a sample costs."""
    finding = next(
        (each for each in findings if isinstance(each, loader.SlowLoader)), None
    )
    if finding is None:
        return profile
    failures = _Failures()
    with failures.caught():
        advice = [
            _with_workers(item, finding, profile) if item.code == finding.code else item
            for item in profile.advice
        ]
        profile = replace(profile, advice=advice)
    return failures.noted_in(profile)
