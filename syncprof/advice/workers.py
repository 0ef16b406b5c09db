"""Ties the loader's idle time to the lines of its workers."""

from __future__ import annotations

from msgspec.structs import replace

from syncprof.advice.context import AdviceContext
from syncprof.analysis.observations import Observations
from syncprof.model.text import duration, percent
from syncprof.profile import LOADER_WORKER, Advice, Child, Profile

UNSEEN = ", whose own lines are not seen."
WORTH_NAMING = 0.2  # of a sample


def _with_idle_workers(advice: Advice, workers: Child, profile: Profile) -> Advice:
    """More of them would not help."""
    busy = percent((workers.loading_s or 0) / (workers.wall_s or 1))
    evidence = f"{advice.evidence.removesuffix(UNSEEN)}, yet the workers are busy for only {busy} of their time"
    if workers.count <= sum(loader.num_workers for loader in profile.loaders):
        change = "Hand over less: fewer and smaller tensors in a batch, or cheap data from the main process."
        return replace(
            advice, evidence=f"{evidence}.", change=change, least_s=advice.least_s / 2
        )
    change = AdviceContext(profile, Observations()).for_trainer(
        "Pass persistent_workers=True to the DataLoader, or num_workers=0.",
        "Pass TrainingArguments(dataloader_num_workers=0), or dataloader_persistent_workers=True.",
    )
    return replace(
        advice, evidence=f"{evidence}; {workers.count} were started.", change=change
    )


def with_sample(advice: Advice, profile: Profile) -> Advice:
    workers = next(
        (child for child in profile.children if child.role == LOADER_WORKER), None
    )
    if (
        not workers
        or not workers.samples
        or not workers.loading_s
        or not advice.evidence.endswith(UNSEEN)
    ):
        return advice
    if workers.keeps_up:
        return _with_idle_workers(advice, workers, profile)
    evidence = f"{advice.evidence.removesuffix(UNSEEN)}; a sample takes {duration(workers.loading_s / workers.samples)}"
    context = AdviceContext(
        replace(profile, functions=workers.functions), Observations()
    )
    rows = [
        (function, line)
        for function, line in context.profile.all_lines()
        if function.name != "<module>"
    ]
    function, line = max(rows, key=lambda row: row[1].own_s, default=(None, None))
    if not function or not line or line.own_s < WORTH_NAMING * workers.loading_s:
        return replace(advice, evidence=f"{evidence}.")
    place, share = (
        (function.file, line.line),
        percent(min(line.own_s / workers.loading_s, 1)),
    )
    if not context.is_editable(place):
        return replace(
            advice,
            evidence=f"{evidence}, {share} of it in {function.name}: {context.text_at(place)[:60]}",
        )
    return replace(
        advice,
        file=function.file,
        line=line.line,
        source=context.text_at(place),
        evidence=f"{evidence}, and this line is {share} of it.",
        change=f"{advice.change} Or make this line cheaper.",
    )
