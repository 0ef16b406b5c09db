"""Names what kind of sync was observed, and the usual fix."""

from __future__ import annotations

import functools
import re

from syncprof.model import timeline as tl
from syncprof.model.timeline import Site

FIXES = {
    "explicit": "Remove it, or make a stream wait instead.",
    "read": "Accumulate on the device and read every N steps.",
    "branch": "Use torch.where, or torch._assert_async for a check.",
    "download": "Copy to a pinned buffer with non_blocking=True, and wait on an event before reading.",
    "upload": "Pin the source and pass non_blocking=True, or create it on the device.",
    "pageable-copy": "Pin the host memory: non_blocking=True cannot help a pageable copy.",
    "data-dependent-shape": "Use three-argument torch.where, or pass output_size or num_classes.",
    "tensor-as-number": "Keep it a Python int.",
    "library-check": "Turn the library's check off, or call it less often.",
    "allocator": "Keep empty_cache() out of loops; near out-of-memory, try expandable segments.",
    "distributed": "Take it out of the step.",
    "full-queue": None,
    "deliberate": None,
}
# Removing these is impossible or harmful, so no saving is offered.
UNREMOVABLE = {"full-queue", "deliberate", "profiler"}

_LIBRARY_CHECKS = [
    (r"torch/distributions/", "Pass validate_args=False."),
    (
        r"linalg[._](inv|cholesky|solve)|\.(inverse|cholesky)\(|_linalg_check",
        "Use the _ex variant.",
    ),
    (r"grad_scaler\.py", "Use a fused optimizer, or bf16 with no GradScaler."),
    (r"_detect_is_causal_mask", "Pass is_causal."),
]
_SHAPE_CALLS = r"(nonzero|argwhere|masked_select|unique\w*|bincount|repeat_interleave|one_hot)(\(|$|;)|where\([^,]*\)"
_READS = r"\.(item|tolist)\(|^(float|int|print|str|repr|format)\(|^f?[\"']|\b(equal|allclose)\("
_READ_HINTS = r"_tensor_str|__format__|FORMAT_|aten::(item|equal|_local_scalar_dense)"
_BRANCH_HINTS = r"JUMP|TO_BOOL|COMPARE_OP|CONTAINS_OP|UNARY_NOT|aten::is_nonzero"
_MOVES = r"\.(to|cpu|cuda|copy_|numpy)\("


def _library_fix(site: Site) -> str | None:
    text = f"{site.file} {site.expression} {site.hints}".replace("\\", "/")
    return next(
        (fix for pattern, fix in _LIBRARY_CHECKS if re.search(pattern, text)), None
    )


def _kind_of_download(site: Site, is_seen: bool) -> str | None:
    expression, hints = site.expression, site.hints
    if re.search(_BRANCH_HINTS, hints) or re.match(
        r"(bool|max|min|any|all|sorted)\(", expression
    ):
        return "branch"
    if re.search(r"_tensor_str|__format__", hints) or re.search(
        r"\.(item|tolist)\(\)$", expression
    ):
        return "read"
    if re.search(_SHAPE_CALLS, f"{expression};{hints}"):
        return "data-dependent-shape"
    if hints.endswith("aten::index"):
        return "data-dependent-shape"
    if "SUBSCR" in hints or "_SLICE" in hints or re.search(r"\]$", expression):
        # A mask is counted by a kernel just before the wait; a scalar index is only read.
        index = expression[expression.rfind("[") :]
        is_mask = "counted" in hints or re.search(r"[<>~&|]|[=!]=|mask", index)
        return "data-dependent-shape" if is_mask else "tensor-as-number"
    if re.search(r"\.(cpu|numpy)\(|\.to\(.*cpu|\.copy_\(", expression) or re.search(
        r"aten::(to|copy_)$", hints
    ):
        return "download"
    if is_seen and re.search(r"\.to\([^()]*(\(.*\))?[^()]*\)$", expression):
        return "download"
    if re.search(_READS, expression) or re.search(_READ_HINTS, hints):
        return "read"
    if re.match(r"(if|elif|while|assert)\b", expression):
        return "branch"
    if re.search(
        r"\b(range|zeros|ones|empty|full|arange|randn?|view|reshape|expand|repeat|narrow|topk)\(",
        expression,
    ):
        return "tensor-as-number"
    return "read" if is_seen else None


@functools.lru_cache(4096)
def kind_of(observed: int, site: Site) -> str:
    """`observed` is a kind of wait from the timeline. Event brackets see no copies, only ON_STREAM."""
    file, text = site.file.replace("\\", "/"), f"{site.expression};{site.hints}"
    fixed = {
        tl.ON_QUEUE: "full-queue",
        tl.ON_FREE: "allocator",
        tl.ON_PROFILER: "profiler",
    }
    if observed in fixed:
        return fixed[observed]
    if "torch/distributed/fsdp/" in file or "/_composable/fsdp/" in file:
        return "deliberate"
    if observed == tl.ON_PAGEABLE:
        return "pageable-copy"
    if re.search(r"barrier\b|_object(_list)?\b", text) and (
        "distributed" in file + text or "dist." in text
    ):
        return "distributed"
    if "empty_cache" in text:
        return "allocator"
    if observed in (tl.ON_DEVICE, tl.ON_EVENT) or (
        observed == tl.ON_STREAM and "synchronize" in text
    ):
        return "explicit"
    if _library_fix(site):
        return "library-check"
    if observed == tl.ON_UPLOAD:
        return "upload"
    if observed == tl.ON_STREAM and not re.search(_BRANCH_HINTS, site.hints):
        if re.search(
            r"(\.cuda|tensor)\([^()]*(\(.*\))?[^()]*\)$|\.to\((?![^)]*cpu)[^)]*\)$|\[\[",
            site.expression,
        ):
            return "upload"
    guess = (
        "upload"
        if re.search(_MOVES, site.expression)
        else "read"
        if site.expression
        else "explicit"
    )
    return _kind_of_download(site, observed == tl.ON_DOWNLOAD) or guess


def fix_for(kind: str, site: Site) -> str | None:
    return (_library_fix(site) if kind == "library-check" else None) or FIXES.get(kind)
