"""cuDNN converts tensors between memory layouts around convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext
from syncprof.advice.finding import Finding, KernelFinding


@dataclass(frozen=True, kw_only=True)
class LayoutConversions(KernelFinding):
    code = "channels-last"
    kernels = "converting between memory layouts for convolutions"

    def change(self, context: AdviceContext) -> str:
        return "Convert the model and its inputs once, with .to(memory_format=torch.channels_last)."


def find(context: AdviceContext) -> Iterator[Finding]:
    return LayoutConversions.find(context)
