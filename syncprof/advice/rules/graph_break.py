"""torch.compile splits its graph, and the GPU waits for the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import Saving

MIN_IDLE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SplitGraph(Finding):
    code = "graph-break"

    reason: str  # in Dynamo's words

    def evidence(self, context: AdviceContext) -> str:
        return f"torch.compile splits its graph here ({self.reason}), and the GPU waits for the CPU."

    def change(self, context: AdviceContext) -> str:
        return "Move this statement out of the compiled function; fullgraph=True then keeps breaks out."


def find(context: AdviceContext) -> Iterator[Finding]:
    idle_s = context.budget["launch"] + context.budget["host"]
    if idle_s >= MIN_IDLE_SHARE * context.span_s and context.profile.graph_breaks:
        first = context.profile.graph_breaks[0]
        yield SplitGraph(
            place=(first.file, first.line),
            saving=Saving(0.1 * idle_s, idle_s),
            group="launches",
            reason=first.reason,
        )
