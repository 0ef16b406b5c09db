"""Matmuls run in FP32 or TF32 on a GPU that is faster with 16 bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext
from syncprof.advice.finding import Finding, KernelFinding

FIRST_WITH_BFLOAT16 = 8, 0


@dataclass(frozen=True, kw_only=True)
class Fp32Matmuls(KernelFinding):
    code = "autocast"
    changes_numerics = True
    kernels = "FP32 matmuls"

    has_bfloat16: bool

    def change(self, context: AdviceContext) -> str:
        if self.has_bfloat16:
            return context.for_trainer(
                'Run the forward pass under torch.autocast("cuda", torch.bfloat16).',
                transformers="Pass TrainingArguments(bf16=True).",
                lightning='Pass Trainer(precision="bf16-mixed").',
            )
        return context.for_trainer(
            'Run the forward pass under torch.autocast("cuda", torch.float16), with a GradScaler.',
            transformers="Pass TrainingArguments(fp16=True).",
            lightning='Pass Trainer(precision="16-mixed").',
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    has_bfloat16 = context.observed.capability >= FIRST_WITH_BFLOAT16
    return Fp32Matmuls.find(context, group="precision", has_bfloat16=has_bfloat16)
