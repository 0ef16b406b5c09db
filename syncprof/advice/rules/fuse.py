"""Several elementwise kernels follow one another in code that is not compiled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from syncprof.advice.context import AdviceContext, is_editable
from syncprof.advice.finding import Finding, KernelFinding
from syncprof.analysis.observations import NOWHERE, SourceLine


@dataclass(frozen=True, kw_only=True)
class ElementwiseChains(KernelFinding):
    code = "fuse"
    changes_numerics = True
    kernels = "chains of elementwise kernels, each of which passes over memory again"

    # What to compile: the whole model, or else a function of the user's, if either is
    # known.
    is_for_model: bool = False
    function: str = ""
    defined_at: SourceLine = NOWHERE

    def change(self, context: AdviceContext) -> str:
        if self.function:
            return f"Put @torch.compile on {self.function} at {context.short(self.defined_at)}."
        plain = "Run this under torch.compile."
        if self.place == NOWHERE:
            plain = "Run the forward pass and the loss under torch.compile."
        if self.is_for_model:
            plain = "Compile the model: model = torch.compile(model)."
        return context.for_trainer(
            plain, transformers="Pass TrainingArguments(torch_compile=True)."
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    place = ElementwiseChains.heaviest_line(context)
    function = context.function_at(place)
    if function and function.kind == "compiled":
        return
    facts: dict[str, Any] = {}
    if function and context.profile.modules and not function.name.endswith("forward"):
        facts = {"is_for_model": True}
    elif function and is_editable(place) and function.name != "<module>":
        facts = {
            "function": function.name,
            "defined_at": (function.file, function.first_line),
        }
    yield from ElementwiseChains.find(context, group="launches", **facts)
