"""Matmuls run in FP32 on a GPU that has TF32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext
from syncprof.advice.finding import Finding, KernelFinding


@dataclass(frozen=True, kw_only=True)
class Fp32WithoutTensorCores(KernelFinding):
    code = "tf32"
    changes_numerics = True
    kernels = "FP32 matmuls that use no tensor cores"

    def change(self, context: AdviceContext) -> str:
        return context.for_trainer(
            'Add torch.set_float32_matmul_precision("high") before the loop.',
            transformers="Pass TrainingArguments(tf32=True).",
        )


def find(context: AdviceContext) -> Iterator[Finding]:
    return Fp32WithoutTensorCores.find(context, group="precision")
