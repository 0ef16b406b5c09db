"""The GPU idles while Python collects garbage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, longest
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import Saving


@dataclass(frozen=True, kw_only=True)
class CollectorPauses(Finding):
    code = "gc"

    idle_s: float
    is_explicit: bool = False

    def evidence(self, context: AdviceContext) -> str:
        if self.is_explicit:
            return f"The GPU idles for {context.time(self.idle_s)} in this call of gc.collect()."
        return (
            f"The GPU idles for {context.time(self.idle_s)} while Python's garbage collector runs, "
            "mostly set off by this line."
        )

    def change(self, context: AdviceContext) -> str:
        if self.is_explicit:
            return "Delete it, or call it every N steps. gc.freeze() after set-up also makes it quicker."
        return "Call gc.freeze() after set-up; if the loop itself keeps many objects, also gc.set_threshold(100_000)."


def find(context: AdviceContext) -> Iterator[Finding]:
    idle_s = context.budget["gc"]
    if idle_s:
        place = context.users_place(longest(context.idle_at("gc")))
        yield CollectorPauses(
            place=place,
            saving=Saving(0.5 * idle_s, idle_s),
            idle_s=idle_s,
            is_explicit="gc.collect(" in context.text_at(place),
        )
