"""Names the kind of each sync, from the wait that was observed and the code around it."""

from __future__ import annotations

import functools
import re

import numpy as np

from syncprof.analysis.sums import SyncAt
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Coverage, Ints, Site, Timeline

# Removing these is impossible or harmful, so no saving is offered.
UNREMOVABLE = {"full-queue", "deliberate", "profiler", "polling"}
_BY_WAIT_ALONE = {
    tl.ON_QUEUE: "full-queue",
    tl.ON_FREE: "allocator",
    tl.ON_PROFILER: "profiler",
    tl.ON_POLL: "polling",
}
NO_SITE = Site("", 0)

# Checks in torch that read a value back, by what they check.
_LIBRARY_CHECKS = {
    "distribution": r"torch/distributions/",
    "linalg": r"linalg[._](inv|cholesky|solve)|\.(inverse|cholesky)\(|_linalg_check",
    "grad-scaler": r"grad_scaler\.py",
    "causal-mask": r"_detect_is_causal_mask",
}
_SHAPE_CALL = r"(nonzero|argwhere|masked_select|unique\w*|bincount|repeat_interleave|one_hot)(\(|$)"
_ONE_ARGUMENT_WHERE = r"where\([^,]*\)"
_TESTING_CALL = r"^(bool|max|min|any|all|sorted)\("
_READING_CALL = r"\.(item|tolist)\(|^(float|int|print|str|repr|format)\(|^f?[\"']|\b(equal|allclose)\("
_SIZED_CALL = r"\b(range|zeros|ones|empty|full|arange|randn?|view|reshape|expand|repeat|narrow|topk)\("
_MOVING_CALL = r"\.(to|cpu|cuda|copy_|numpy)\("
_DOWNLOADING_CALL = r"\.(cpu|numpy)\(|\.to\(.*cpu|\.copy_\("
_LAST_CALL_IS_TO = r"\.to\([^()]*(\(.*\))?[^()]*\)$"
_UPLOADING_CALL = (
    r"(\.cuda|tensor)\([^()]*(\(.*\))?[^()]*\)$|\.to\((?![^)]*cpu)[^)]*\)$|\[\["
)
_MASK_INDEX = r"[<>~&|]|[=!]=|mask"


def _mentions(site: Site, pattern: str) -> bool:
    """Tell whether the expression, or a function or operator around it, matches."""
    names = site.expression, *site.functions, site.operator
    return any(re.search(pattern, name) for name in names)


def library_check_at(site: Site) -> str | None:
    for check, pattern in _LIBRARY_CHECKS.items():
        if re.search(pattern, site.file.replace("\\", "/")) or _mentions(site, pattern):
            return check
    return None


def _tests_truth(site: Site) -> bool:
    if re.search(r"JUMP|TO_BOOL|COMPARE_OP|CONTAINS_OP|UNARY_NOT", site.instruction):
        return True
    return site.operator == "aten::is_nonzero"


def _is_printed(site: Site) -> bool:
    return any(re.search(r"_tensor_str|__format__", name) for name in site.functions)


def _kind_of_indexing(site: Site) -> str | None:
    if site.operator == "aten::index":
        return "data-dependent-shape"
    if not re.search(
        r"SUBSCR|_SLICE", site.instruction
    ) and not site.expression.endswith("]"):
        return None
    # A mask is counted by a kernel just before the wait. A scalar index is only read.
    index = site.expression[site.expression.rfind("[") :]
    if site.follows_count or re.search(_MASK_INDEX, index):
        return "data-dependent-shape"
    return "tensor-as-number"


def _is_download(site: Site, *, copy_was_seen: bool) -> bool:
    if site.operator in ("aten::to", "aten::copy_") or re.search(
        _DOWNLOADING_CALL, site.expression
    ):
        return True
    return copy_was_seen and bool(re.search(_LAST_CALL_IS_TO, site.expression))


def _is_read(site: Site) -> bool:
    if re.search(_READING_CALL, site.expression) or "FORMAT_" in site.instruction:
        return True
    return bool(re.search(r"aten::(item|equal|_local_scalar_dense)", site.operator))


def _kind_of_download(site: Site, *, copy_was_seen: bool) -> str | None:
    """Tell why a value was copied to the CPU."""
    expression = site.expression
    if _tests_truth(site) or re.search(_TESTING_CALL, expression):
        return "branch"
    if _is_printed(site) or expression.endswith((".item()", ".tolist()")):
        return "read"
    if _mentions(site, _SHAPE_CALL) or re.search(_ONE_ARGUMENT_WHERE, expression):
        return "data-dependent-shape"
    indexing = _kind_of_indexing(site)
    if indexing:
        return indexing
    if _is_download(site, copy_was_seen=copy_was_seen):
        return "download"
    if _is_read(site):
        return "read"
    if re.match(r"(if|elif|while|assert)\b", expression):
        return "branch"
    if re.search(_SIZED_CALL, expression):
        return "tensor-as-number"
    return "read" if copy_was_seen else None


def _kind_of_copy(observed: int, site: Site) -> str:
    """Name the kind of a sync that belongs to a copy.

    CUDA events see no copies, so with them the wait is ON_STREAM and the code must
    tell.
    """
    if observed == tl.ON_UPLOAD:
        return "upload"
    is_unseen = observed == tl.ON_STREAM
    if (
        is_unseen
        and not _tests_truth(site)
        and re.search(_UPLOADING_CALL, site.expression)
    ):
        return "upload"
    kind = _kind_of_download(site, copy_was_seen=observed == tl.ON_DOWNLOAD)
    if kind:
        return kind
    if re.search(_MOVING_CALL, site.expression):
        return "upload"
    return "read" if site.expression else "explicit"


def _is_collective(site: Site) -> bool:
    if not _mentions(site, r"barrier\b|_object(_list)?\b"):
        return False
    return "distributed" in site.file or _mentions(site, r"distributed|dist\.")


@functools.lru_cache(4096)
def kind_of(observed: int, site: Site) -> str:
    """Name the kind of a sync. `observed` is a kind of wait from the timeline."""
    if observed in _BY_WAIT_ALONE:
        return _BY_WAIT_ALONE[observed]
    if re.search(
        r"torch/distributed/fsdp/|/_composable/fsdp/", site.file.replace("\\", "/")
    ):
        return "deliberate"
    if observed == tl.ON_PAGEABLE:
        return "pageable-copy"
    if _is_collective(site):
        return "distributed"
    if _mentions(site, "empty_cache"):
        return "allocator"
    if observed in (tl.ON_DEVICE, tl.ON_EVENT):
        return "explicit"
    if observed == tl.ON_STREAM and _mentions(site, "synchronize"):
        return "explicit"
    if library_check_at(site):
        return "library-check"
    return _kind_of_copy(observed, site)


def sync_groups(timeline: Timeline) -> tuple[list[SyncAt], Ints]:
    """Return the distinct syncs, and each wait's index among them."""
    waits = timeline.waits
    # A compiler's syncs, like a profiler's, are not the program's.
    compiling = Coverage.of(timeline.named(timeline.overheads, "compile"))
    observed = np.where(compiling.holds(waits.called), tl.ON_PROFILER, waits.kind)
    columns = np.stack([waits.stack, observed, waits.site])
    distinct, group = np.unique(columns, axis=1, return_inverse=True)
    syncs = []
    for stack, kind, row in distinct.T.tolist():
        site = NO_SITE if row == NONE else timeline.sites[row]
        syncs.append(SyncAt(stack, kind_of(kind, site), site))
    return syncs, group.reshape(-1).astype(np.int64)
