"""The usual changes to GPU work: which kernels each would touch, and by what factor.

A factor is the new length over the old, as usually reached and at best. The best is the
architecture's peak ratio or the work's disappearance; the usual one rests on published
figures.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.kernel_names import family_of, precision_of
from syncprof.analysis.savings.replay import Floats
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Mask, Timeline, Work, sums

# Karpathy's GPT-2 ran 3x faster with TF32 against a peak of 8x, and PyTorch reports
# 1.5-5.5x for autocast.
USUAL_SHARE_OF_PEAK = {"tf32": 0.45, "autocast": 0.3}
# PyTorch's fused optimizers make one pass over the state where the others make about
# ten kernels' worth.
FUSED_OPTIMIZER = 0.6, 0.15
# Of the kernels between attention's two matmuls. PyTorch reports 143 to 113 ms a step
# for nanoGPT.
ATTENTION = 0.35, 0.0
LAYOUT = 0.3, 0.0  # of conversions between layouts; PyTorch reports 8-35% overall
USUAL_FUSION = 0.55
MIN_CHAIN = 3
MAX_ATTENTION_KERNELS = 8
MIN_TOUCHED_SHARE = 0.005


class Change(NamedTuple):
    code: str
    is_best: bool  # at its best, or as it usually turns out


class _Effect(NamedTuple):
    is_touched: Mask
    usual: float | Floats
    best: float | Floats


def _runs(is_member: Mask) -> tuple[tl.Ints, tl.Ints]:
    """Return the run of neighbouring members that each row is in, and that run's
    length.
    """
    run = np.cumsum(~is_member).astype(np.int64)
    lengths = np.bincount(run[is_member], minlength=run.max(initial=0) + 1)
    return run, np.where(is_member, lengths[run], 0)


def _by_name(timeline: Timeline, classify: Callable[[str], str]) -> Any:
    names, inverse = np.unique(timeline.work.name, return_inverse=True)
    return np.array([classify(timeline.names[name]) for name in names.tolist()], "U12")[
        inverse
    ]


def _in_attention(work: Work, family: Any, in_optimizer: Mask) -> Mask:
    """Return the kernels of short runs between two matmuls that hold a softmax."""
    is_matmul = family == "matmul"
    run, length = _runs(~is_matmul & ~in_optimizer)
    is_short = (length > 0) & (length <= MAX_ATTENTION_KERNELS)
    is_inner = (run > 0) & (run < run.max(initial=0))
    next_row = np.minimum(np.searchsorted(run, run + 1), len(work))
    is_before_matmul = np.append(is_matmul, False)[next_row]
    has_softmax = np.isin(run, run[family == "softmax"])
    # A loss's softmax lies between two matmuls too, and so does one whose result is
    # read back.
    is_output = np.isin(run, run[(family == "loss") | (work.kind == tl.DOWNLOAD)])
    return is_short & is_inner & is_before_matmul & has_softmax & ~is_output


def _lower_precision(
    code: str, target: str, is_matmul: Mask, precision: Any, device: Device
) -> _Effect:
    gain = np.zeros(len(is_matmul))
    for present in ("single", "tf32"):
        gain[precision == present] = device.gain(present, target)
    usual = np.maximum(gain * USUAL_SHARE_OF_PEAK[code], 1 + (gain - 1) / 4)
    return _Effect(
        is_matmul & (gain > 1), 1 / np.maximum(usual, 1), 1 / np.maximum(gain, 1)
    )


def factors_of_changes(timeline: Timeline, device: Device) -> dict[Change, Floats]:
    """Return each change that touches enough work, with its factor for each piece of
    work.
    """
    work = timeline.work
    family = _by_name(timeline, family_of)
    precision = _by_name(timeline, precision_of)
    is_matmul = family == "matmul"
    optimizer_steps = timeline.named(timeline.phases, "optimizer")
    in_optimizer = tl.enclosing(optimizer_steps, work.thread, work.launched) != NONE
    in_attention = _in_attention(work, family, in_optimizer)
    is_fusable = (
        np.isin(family, ("elementwise", "softmax")) & ~in_optimizer & ~in_attention
    )
    _, chain = _runs(is_fusable)
    effects = {
        "fused-optimizer": _Effect(
            in_optimizer & (family != "fused"), *FUSED_OPTIMIZER
        ),
        "attention": _Effect(in_attention, *ATTENTION),
        "channels-last": _Effect(family == "layout", *LAYOUT),
        "fuse": _Effect(chain >= MIN_CHAIN, USUAL_FUSION, 1 / np.maximum(chain, 1)),
        # cuDNN has a switch of its own for TF32, which is on by default.
        "tf32": _lower_precision("tf32", "tf32", is_matmul, precision, device),
        "autocast": _lower_precision(
            "autocast", "half", is_matmul | (family == "convolution"), precision, device
        ),
    }
    factors = {}
    for code, (is_touched, usual, best) in effects.items():
        if work.length[is_touched].sum() > MIN_TOUCHED_SHARE * work.length.sum():
            factors[Change(code, is_best=False)] = np.where(is_touched, usual, 1.0)
            factors[Change(code, is_best=True)] = np.where(is_touched, best, 1.0)
    return factors


def touched_by(
    timeline: Timeline, changes: dict[Change, Floats], start: int, end: int
) -> dict[tuple[int, str], float]:
    """Return the GPU time that each change is about, by stack and code, of the work
    launched in that time.
    """
    work = timeline.work
    saves = timeline.named(timeline.overheads, "checkpoint")
    is_copy = np.isin(work.kind, (tl.UPLOAD, tl.DOWNLOAD))
    is_saved = tl.enclosing(saves, work.thread, work.launched) != NONE
    masks = {
        "transfer": is_copy & ~is_saved,
        "checkpoint": is_copy & is_saved,
        "communication": work.kind == tl.COLLECTIVE,
    }
    masks |= {
        change.code: factor != 1 for change, factor in changes.items() if change.is_best
    }
    in_period = (work.launched >= start) & (work.launched < end)
    touched = {}
    for code, is_touched in masks.items():
        rows = is_touched & in_period
        for stack, total, _ in sums(work.length[rows], work.stack[rows]):
            touched[stack, code] = total
    return touched
