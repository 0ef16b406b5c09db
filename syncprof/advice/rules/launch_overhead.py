"""The GPU finishes its kernels faster than the CPU launches them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, longest
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import Saving
from syncprof.model.text import duration

# Once launches are quick the GPU's own work is the limit, so less is not worth a
# change.
MIN_IDLE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SmallKernels(Finding):
    code = "launch-overhead"

    launches: int
    kernel_s: float
    uses_graphs: bool
    is_compiled: bool

    def evidence(self, context: AdviceContext) -> str:
        count = context.per_step(f"{self.launches // (context.steps or 1):,} kernels")
        return f"The GPU finishes {count}, of {duration(self.kernel_s)} each, faster than the CPU can launch them."

    def change(self, context: AdviceContext) -> str:
        if self.uses_graphs:
            return "Use a larger batch, or bring the launches that are still outside the CUDA graph into it."
        if self.is_compiled:
            return 'Pass mode="reduce-overhead" to torch.compile, which replays CUDA graphs, or use a larger batch.'
        return context.for_trainer(
            "Replay them as a CUDA graph, "
            'with torch.compile(mode="reduce-overhead") or torch.cuda.graph, or use a larger batch.',
            transformers='Pass TrainingArguments(torch_compile=True, torch_compile_mode="reduce-overhead"), '
            "or use a larger batch.",
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    budget = context.budget
    idle_s = budget["launch"]
    loop = context.profile.loop
    if idle_s < MIN_IDLE_SHARE * context.span_s or not loop or not loop.launches:
        return
    launching = context.idle_at("launch")
    other_work_s = sum(
        seconds
        for place, seconds in context.idle_at("host").items()
        if place in launching
    )
    best_s = idle_s + min(other_work_s, budget["host"]) + budget["sync"]
    yield SmallKernels(
        place=context.users_place(longest(launching)),
        saving=Saving(0.5 * idle_s, best_s),
        group="launches",
        launches=loop.launches,
        kernel_s=budget["compute"] / loop.launches,
        uses_graphs=context.observed.uses_graphs,
        is_compiled=any(
            function.kind == "compiled" for function in context.profile.functions
        ),
    )
