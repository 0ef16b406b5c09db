"""A softmax and a few small kernels run between two matmuls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, is_editable
from syncprof.advice.finding import Finding, KernelFinding
from syncprof.analysis.observations import SourceLine


@dataclass(frozen=True, kw_only=True)
class UnfusedAttention(KernelFinding):
    code = "attention"
    changes_numerics = True
    kernels = "the scores between attention's two matmuls"

    written_at: SourceLine

    def change(self, context: AdviceContext) -> str:
        if is_editable(self.written_at):
            return "Replace the matmul, softmax and matmul with torch.nn.functional.scaled_dot_product_attention."
        if "transformers/models/" in self.written_at[0].replace("\\", "/"):
            return 'Load the model with attn_implementation="sdpa".'
        return (
            "Use a model that calls scaled_dot_product_attention; "
            "for nn.MultiheadAttention, pass need_weights=False."
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    return UnfusedAttention.find(
        context, written_at=UnfusedAttention.heaviest_line(context)
    )
