"""Readable names for kernels, whose real ones are C++ templates hundreds of characters long."""

from __future__ import annotations

import functools
import re

_GENERIC = re.compile(r"elementwise_kernel|^reduce_kernel|multi_tensor_apply|^Kernel2?$|^kernel$|^device_kernel")
_OPERATION = re.compile(
    r"CUDAFunctor(?:OnSelf|OnOther)?_(\w+)|(\w+?)_kernel_(?:cuda|impl)\b|(\w+?)(?:Functor|Ops?)\b|(cutlass_\w+)"
    r"|(\w+?)_functor\b|(\w+?)_kernel\b"
)
_WRAPPERS = {"gpu", "Binary", "AUnary", "BUnary", "Unary", "Reduce", "BinaryOpScalar", "BinaryOpList", "UnaryOp"}


@functools.lru_cache(4096)
def readable(name: str) -> str:
    if name.startswith(("Memcpy", "Memset")):
        return name
    text = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    head = re.split(r"[<(]", text, maxsplit=1)[0].strip()
    base = head.rsplit("::", 1)[-1] or text
    if not _GENERIC.search(base):
        return base[:120]
    family = next((word for word in ("elementwise", "reduce", "multi_tensor") if word in base), "")
    for match in _OPERATION.finditer(text, len(head)):
        operation = next(group for group in match.groups() if group)
        if operation not in _WRAPPERS and not operation.startswith("gpu_"):
            return f"{family} {operation}".strip()[:120]
    return base
