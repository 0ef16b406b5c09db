"""The GPU idles while a checkpoint is saved or loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, longest
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import Saving


@dataclass(frozen=True, kw_only=True)
class SlowCheckpoints(Finding):
    code = "checkpoint"

    idle_s: float

    def evidence(self, context: AdviceContext) -> str:
        return f"The GPU idles for {context.share(self.idle_s)} of the loop while a checkpoint is saved or loaded."

    def change(self, context: AdviceContext) -> str:
        return context.for_trainer(
            "Save checkpoints half as often or less, "
            "or in the background with torch.distributed.checkpoint.async_save.",
            transformers="Save checkpoints less often: at least double TrainingArguments(save_steps=...).",
            lightning="Save checkpoints less often, or in the background with Trainer(plugins=[AsyncCheckpointIO()]).",
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    idle_s = context.budget["checkpoint"]
    if not idle_s:
        return
    copying_s = min(context.touched_s("checkpoint"), context.budget["transfer"])
    place = longest(context.idle_at("checkpoint"))
    saving = Saving(
        0.4 * (idle_s + copying_s), copying_s + context.best_saving_s(idle_s, place)
    )
    yield SlowCheckpoints(
        place=context.users_place(place), saving=saving, idle_s=idle_s
    )
