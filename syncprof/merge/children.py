"""Gives each process of a job its role: one leads the report, and the others are added
up beside it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from msgspec.structs import replace

from syncprof.merge.policies import ADDED_IN_CHILD, ADDED_IN_LINE, added
from syncprof.model.source import combined_source
from syncprof.model.steps import MARKED
from syncprof.profile import GPU_CHILD, OTHER_CHILD, Child, Function, Line, Profile


def _added_lines(lines: Iterable[Line]) -> list[Line]:
    totals: dict[int, Line] = {}
    for line in lines:
        total = totals.get(line.line) or Line(
            line.line, hits=0, wall_s=0.0, adjusted_s=0.0
        )
        totals[line.line] = added(total, line, ADDED_IN_LINE)
    return [totals[number] for number in sorted(totals)]


def _added_functions(functions: Iterable[Function]) -> list[Function]:
    groups: dict[object, list[Function]] = {}
    for function in functions:
        key = function.file, function.first_line, function.name, function.kind
        groups.setdefault(key, []).append(function)
    return [
        replace(
            group[0],
            source=reduce(combined_source, (function.source for function in group)),
            calls=sum(function.calls for function in group),
            lines=_added_lines(line for function in group for line in function.lines),
        )
        for group in groups.values()
    ]


def added_up(children: Iterable[Child]) -> list[Child]:
    """Return one for each role.

    Its size follows the code, not the number of processes.
    """
    totals: dict[str, Child] = {}
    for child in children:
        total = totals.get(child.role) or Child(child.role, count=0)
        functions = _added_functions([*total.functions, *child.functions])
        totals[child.role] = replace(
            added(total, child, ADDED_IN_CHILD), functions=functions
        )
    return list(totals.values())


def as_child(profile: Profile, role: str = "") -> list[Child]:
    """Sum up a child's profile.

    Return None for a helper, which ran none of the user's code and used no GPU.
    """
    if not profile.gpu_busy_s and not any(line.hits for _, line in profile.all_lines()):
        return []
    role = role or (GPU_CHILD if profile.gpu_busy_s else OTHER_CHILD)
    return [
        Child(
            role,
            max(len(profile.ranks), 1),
            profile.functions,
            gpu_busy_s=profile.gpu_busy_s or None,
            wall_s=profile.wall_s,
        )
    ]


def claim_to_lead(profile: Profile) -> tuple[float, bool, bool, bool]:
    """Rate how well a process stands for the job.

    GPU work counts first, then being the ranks, then training, then having any line.
    """
    trains = profile.step_count > 0 and profile.step_source in (*MARKED, "backward")
    return profile.gpu_busy_s or 0, bool(profile.ranks), trains, bool(profile.functions)
