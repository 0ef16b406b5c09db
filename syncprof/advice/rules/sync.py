"""A sync in the loop empties the GPU's queue, and its value is not needed at once.

Its saving is the replay's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, is_editable
from syncprof.advice.finding import Finding
from syncprof.advice.library_switches import CHECKPOINTING
from syncprof.analysis.observations import ObservedSync, Saving, SourceLine
from syncprof.model.text import counted
from syncprof.profile import Sync

# Around the replay, which keeps every line's CPU work as long as it was.
LOWER_MARGIN = 0.8
UPPER_MARGIN = 1.25
MAX_NAMED = 3


def _site_of(sync: Sync) -> SourceLine:
    if sync.site and sync.site.file:
        return sync.site.file, sync.site.line
    return sync.file, sync.line


@dataclass(frozen=True, kw_only=True)
class RemovableSync(Finding):
    code = "sync"

    sync: Sync

    def source(self, context: AdviceContext) -> str:
        text = context.text_at(self.place)
        if not text and self.sync.site and self.place == _site_of(self.sync):
            return self.sync.site.expression
        return text

    def evidence(self, context: AdviceContext) -> str:
        site = _site_of(self.sync)
        where = (
            f" in {context.short(site)}" if site[1] and not is_editable(site) else ""
        )
        rate = float(f"{(self.sync.loop_count or 0) / (context.steps or 1):.3g}")
        how_often = context.per_step("once" if rate == 1 else counted(rate, "time"))
        return f"This {self.sync.kind} sync{where} empties the GPU's queue {how_often}, so the GPU then idles."

    def change(self, context: AdviceContext) -> str:
        return self.sync.fix or ""


@dataclass(frozen=True, kw_only=True)
class MutuallyHidingSyncs(RemovableSync):
    syncs: list[Sync]  # the longest wait first

    def evidence(self, context: AdviceContext) -> str:
        names = []
        for sync in self.syncs:
            site = _site_of(sync)
            names.append(context.short(site) if site[1] else sync.file.strip("<>"))
        names = list(dict.fromkeys(names))
        listed = ", ".join(names[:MAX_NAMED])
        if len(names) > MAX_NAMED:
            listed += f" and {len(names) - MAX_NAMED} more"
        return f"The syncs at {listed} hide one another: without one, the next takes its wait."

    def change(self, context: AdviceContext) -> str:
        return f"Remove them together. For the first: {self.sync.fix}"


def _is_removable(observed: ObservedSync) -> bool:
    sync = observed.sync
    # A checkpoint's syncs belong to the checkpoint.
    if any(re.search(CHECKPOINTING, file) for file, _ in observed.site.callers):
        return False
    if observed.is_needed:
        return False
    return bool(sync.loop_count and sync.fix and not sync.allowed)


def _place_to_edit(context: AdviceContext, sync: Sync) -> SourceLine:
    site = _site_of(sync)
    return site if is_editable(site) else context.users_place((sync.file, sync.line))


def _saving(context: AdviceContext, replayed_s: float) -> Saving:
    most_s = min(UPPER_MARGIN * replayed_s, context.span_s - context.budget["compute"])
    return Saving(min(LOWER_MARGIN * replayed_s, most_s), most_s)


def find(context: AdviceContext) -> Iterator[Finding]:
    removable = filter(_is_removable, context.observed.syncs)
    syncs = [each.sync for each in sorted(removable, key=lambda each: each.is_outside)]
    if not syncs:
        return
    syncs.sort(
        key=lambda sync: (-(sync.loop_saving_s or 0), -(sync.loop_blocked_s or 0))
    )
    best_alone_s = syncs[0].loop_saving_s or 0
    together_s = context.observed.all_syncs_s
    hide_one_another = (
        len(syncs) > 1 and together_s > 1.8 * best_alone_s + 0.02 * context.span_s
    )
    for sync in syncs:
        yield RemovableSync(
            place=_place_to_edit(context, sync),
            saving=_saving(context, sync.loop_saving_s or 0),
            group="syncs" if hide_one_another else None,
            sync=sync,
        )
    if hide_one_another:
        by_wait = sorted(syncs, key=lambda sync: -(sync.loop_blocked_s or 0))
        yield MutuallyHidingSyncs(
            place=_place_to_edit(context, by_wait[0]),
            saving=_saving(context, together_s),
            group="syncs",
            sync=by_wait[0],
            syncs=by_wait,
        )
