"""Advice about syncs. A saving is the replay's."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.advice.context import AdviceContext
from syncprof.advice.rewrites import fix_of
from syncprof.model.text import counted
from syncprof.profile import Advice, Sync

MARGIN = (
    0.8,
    1.25,
)  # around the replay, which keeps every line's host work as long as it was


def refine_fixes(context: AdviceContext) -> None:
    has_unpinned_loader = any(
        loader.pin_memory is False for loader in context.profile.loaders
    )
    for sync in (*context.profile.syncs, *context.profile.outside_syncs):
        if site := context.observed.sites.get(id(sync)):
            sync.fix = fix_of(
                sync.kind,
                site,
                context.text_at((site.file, site.line)),
                sync.fix,
                context.under_transformers,
            )
        if (
            sync.fix
            and has_unpinned_loader
            and sync.fix.endswith(("pinned memory.", "pageable copy."))
        ):
            sync.fix += " For a batch, pass pin_memory=True to the DataLoader."


def _removable(context: AdviceContext) -> list[Sync]:
    """A checkpoint's syncs belong to the checkpoint."""
    syncs = (
        sync
        for sync in (*context.profile.syncs, *context.profile.outside_syncs)
        if sync.loop_count and sync.fix and not sync.allowed
    )
    return [
        sync
        for sync in syncs
        if "torch/serialization.py"
        not in str(getattr(context.observed.sites.get(id(sync)), "callers", ""))
    ]


def _site(sync: Sync) -> tuple[str, int]:
    return (
        (sync.site.file, sync.site.line)
        if sync.site and sync.site.file
        else (sync.file, sync.line)
    )


def _advice(
    context: AdviceContext, sync: Sync, evidence: str, change: str, saving: float
) -> Advice:
    place = (
        _site(sync)
        if context.is_editable(_site(sync))
        else context.users_place((sync.file, sync.line))
    )
    most = min(MARGIN[1] * saving, context.span_s - context.budget["compute"])
    advice = context.advice(
        "sync",
        place,
        evidence,
        change,
        (min(MARGIN[0] * saving, most), most),
        group="syncs",
    )
    advice.source = advice.source or (
        sync.site.expression if sync.site and place == _site(sync) else ""
    )
    return advice


def sync(context: AdviceContext) -> Iterator[Advice]:
    found = sorted(
        _removable(context),
        key=lambda sync: (-(sync.loop_saving_s or 0), -(sync.loop_blocked_s or 0)),
    )
    best = found[0].loop_saving_s or 0 if found else 0
    hide_one_another = (
        len(found) > 1
        and context.observed.all_syncs_s > 1.8 * best + 0.02 * context.span_s
    )
    for one in found:
        count = counted(
            float(f"{(one.loop_count or 0) / (context.steps or 1):.3g}"), "time"
        )
        count = ("once" if count == "1 time" else count) + " a step" * bool(
            context.steps
        )
        inside = (
            ""
            if context.is_editable(_site(one)) or not _site(one)[1]
            else f" in {context.short(_site(one))}"
        )
        evidence = f"This {one.kind} sync{inside} empties the GPU's queue {count}, so the GPU then idles."
        advice = _advice(context, one, evidence, one.fix or "", one.loop_saving_s or 0)
        advice.group = advice.group if hide_one_another else None
        yield advice
    if hide_one_another:
        longest = sorted(found, key=lambda sync: -(sync.loop_blocked_s or 0))
        places = list(
            dict.fromkeys(
                context.short(_site(one)) if _site(one)[1] else one.file.strip("<>")
                for one in longest
            )
        )
        listed = ", ".join(places[:3]) + f" and {len(places) - 3} more" * (
            len(places) > 3
        )
        evidence = f"The syncs at {listed} hide one another: without one, the next takes its wait."
        yield _advice(
            context,
            longest[0],
            evidence,
            f"Remove them together. For the first: {longest[0].fix}",
            context.observed.all_syncs_s,
        )


def mark_alternatives(context: AdviceContext, advice: list[Advice]) -> None:
    """A sync that saves more than the budget's part for syncs does so by hiding the host's overheads behind the GPU."""
    hiding = [
        item
        for item in advice
        if item.code == "sync" and item.least_s > context.budget["sync"]
    ]
    overheads = [item for item in advice if item.code in ("loader", "gc", "checkpoint")]
    if hiding and overheads:
        for item in (*hiding, max(overheads, key=lambda item: item.least_s)):
            item.group = "syncs"


RULES = (sync,)
