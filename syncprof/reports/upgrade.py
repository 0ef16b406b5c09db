"""Fills in what reports need, where an earlier release saved none: the budget, the
advice and the stacks.
"""

from __future__ import annotations

from msgspec.structs import replace

from syncprof.analysis.verdict import WORTH_IT, budget_of
from syncprof.profile import Advice, Frame, Profile
from syncprof.reports.statements import Statement, statements_of


def _advice(profile: Profile) -> list[Advice]:
    """Make advice for a profile that has none.

    Such a profile still tells what its syncs and its heaviest lines would save.
    """
    advice = []
    for sync in profile.syncs:
        if sync.saving_s and sync.per_step != 0 and not sync.allowed:
            evidence = f"A {sync.kind} sync."
            change = sync.fix or "Remove it."
            advice.append(
                Advice(
                    "sync",
                    sync.file,
                    sync.line,
                    "",
                    evidence,
                    change,
                    sync.saving_s,
                    sync.saving_s,
                )
            )
    for function in profile.functions:
        for statement in statements_of(function):
            saving_s = statement.total("halved_saving_s")
            if saving_s:
                change = "Make its GPU work twice as fast."
                advice.append(
                    Advice(
                        "kernels",
                        function.file,
                        statement.line,
                        statement.text,
                        "",
                        change,
                        saving_s,
                        saving_s,
                    )
                )
    span_s = profile.evidence.span_s if profile.evidence else profile.wall_s
    worthwhile = (item for item in advice if item.most_s >= WORTH_IT * span_s)
    return sorted(worthwhile, key=lambda item: -item.most_s)


def _has_stacks(profile: Profile) -> bool:
    frames = enumerate(profile.stacks)
    return bool(profile.stacks) and all(
        -1 <= frame.parent < position for position, frame in frames
    )


def upgraded(profile: Profile) -> Profile:
    if not profile.budget and profile.evidence:
        profile = replace(profile, budget=budget_of(profile.evidence))
    if not profile.loop and not profile.advice:
        profile = replace(profile, advice=_advice(profile))
    if not _has_stacks(profile):
        costs = (
            (function, line, line.own_s if line.critical_s is None else line.critical_s)
            for function, line in profile.all_lines()
        )
        stacks = [
            Frame(-1, function.name, function.file, line.line, seconds)
            for function, line, seconds in costs
            if seconds > 0
        ]
        profile = replace(profile, stacks=stacks)
    return profile


def set_up_statements(
    profile: Profile, statements: list[Statement], imports_s: float
) -> list[Statement]:
    """Guess the set-up of a GPU profile without a loop: what ran once, launched little
    and fits into the warm-up.
    """
    if profile.step_count < 3 or profile.gpu_mode == "imported":
        return []
    room_s = sum(step.wall_s for step in profile.steps if step.warm_up) - imports_s
    found = []
    for statement in statements:
        launches_little = statement.amount("self_gpu_s") < 0.05 * (
            profile.gpu_busy_s or 0
        )
        if statement.hits == 1 and launches_little and statement.own_s <= room_s:
            room_s -= statement.own_s
            found.append(statement)
    return found
