"""An optimizer that has a fused form does not use it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, longest
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import NOWHERE, Saving


@dataclass(frozen=True, kw_only=True)
class UnfusedOptimizer(Finding):
    code = "fused-optimizer"
    changes_numerics = True

    name: str
    gpu_s: float
    idle_s: float

    def evidence(self, context: AdviceContext) -> str:
        text = (
            f"{self.name} takes {context.time(self.gpu_s)} on the GPU, in many kernels"
        )
        if self.idle_s > self.gpu_s / 5:
            text += f", and keeps it waiting for {context.time(self.idle_s)}"
        return f"{text}."

    def change(self, context: AdviceContext) -> str:
        return context.for_trainer(
            f"Pass fused=True to {self.name}.",
            transformers='Pass TrainingArguments(optim="adamw_torch_fused").',
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    code = UnfusedOptimizer.code
    unfused = [each for each in context.observed.optimizers if each.is_fused is False]
    if not unfused:
        return
    place = longest(context.touched(code))
    if place == NOWHERE:
        place = unfused[0].stepped_at
    # Fewer launches take less CPU time too, which the replay keeps as it was.
    idle_s = min(context.idle_at("launch").get(place, 0), context.budget["launch"])
    usual_s, best_s = context.observed.savings.get(code, Saving(0, 0))
    yield UnfusedOptimizer(
        place=context.users_place(place),
        saving=Saving(usual_s + 0.3 * idle_s, best_s + idle_s),
        name=unfused[0].name,
        gpu_s=context.touched_s(code),
        idle_s=idle_s,
    )
