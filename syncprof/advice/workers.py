"""Ties the loader's idle time to the lines of its workers."""

from __future__ import annotations

from msgspec.structs import replace

from syncprof.advice.case import Case
from syncprof.analysis.findings import Findings
from syncprof.model.text import duration, percent
from syncprof.profile import LOADER_WORKER, Advice, Profile

UNSEEN = ", whose own lines are not seen."
WORTH_NAMING = 0.2  # of a sample


def with_sample(advice: Advice, profile: Profile) -> Advice:
    workers = next((child for child in profile.children if child.role == LOADER_WORKER), None)
    if not workers or not workers.samples or not workers.loading_s or not advice.evidence.endswith(UNSEEN):
        return advice
    evidence = f"{advice.evidence.removesuffix(UNSEEN)}; a sample takes {duration(workers.loading_s / workers.samples)}"
    case = Case(replace(profile, functions=workers.functions), Findings())
    rows = [(function, line) for function, line in case.profile.all_lines() if function.name != "<module>"]
    function, line = max(rows, key=lambda row: row[1].own_s, default=(None, None))
    if not function or not line or line.own_s < WORTH_NAMING * workers.loading_s:
        return replace(advice, evidence=f"{evidence}.")
    place, share = (function.file, line.line), percent(min(line.own_s / workers.loading_s, 1))
    if not case.is_editable(place):
        return replace(advice, evidence=f"{evidence}, {share} of it in {function.name}.")
    return replace(
        advice,
        file=function.file,
        line=line.line,
        source=case.text_at(place),
        evidence=f"{evidence}, and this line is {share} of it.",
        change=f"{advice.change} Or make this line cheaper.",
    )
