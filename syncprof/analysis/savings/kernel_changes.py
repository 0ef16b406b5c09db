"""The usual changes to GPU work: which kernels each would touch, and by what factor.

A factor is the new length over the old, as usually reached and at best. The best is the
architecture's peak ratio or the work's disappearance; the usual one rests on published figures.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.kernel_names import family_of, precision_of
from syncprof.analysis.savings.replay import Floats
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Mask, Timeline, sums

# Karpathy's GPT-2 ran 3x faster with TF32 against a peak of 8x, and PyTorch reports 1.5-5.5x for autocast.
USUAL_SHARE_OF_PEAK = {"tf32": 0.45, "autocast": 0.3}
# PyTorch's fused optimizers make one pass over the state where the others make about ten kernels' worth.
FUSED_OPTIMIZER = 0.6, 0.15
# Of the kernels between attention's two products. PyTorch reports 143 to 113 ms a step for nanoGPT.
ATTENTION = 0.35, 0.0
LAYOUT = 0.3, 0.0  # of conversions between layouts; PyTorch reports 8-35% overall
USUAL_FUSION, SHORTEST_CHAIN, ATTENTION_KERNELS = 0.55, 3, 8


def _runs(is_member: Mask) -> tuple[tl.Ints, tl.Ints]:
    """The run of neighbouring members that each row is in, and that run's length."""
    run = np.cumsum(~is_member)
    return run.astype(np.int64), np.bincount(
        run[is_member], minlength=run.max(initial=0) + 1
    )[run] * is_member


class Changes:
    def __init__(self, device: Device | None = None) -> None:
        self.device = device or Device()

    def __call__(self, timeline: Timeline) -> dict[tuple[str, bool], Floats]:
        work, texts = timeline.work, [*timeline.names.texts, ""]
        named = np.unique(work.name).tolist()
        family, precision = (
            np.array([find(texts[name]) for name in named], "U12")[
                np.searchsorted(named, work.name)
            ]
            for find in (family_of, precision_of)
        )
        is_product, steps = (
            family == "product",
            timeline.named(timeline.phases, "optimizer"),
        )
        in_optimizer = tl.enclosing(steps, work.thread, work.launched) != NONE
        is_simple = np.isin(family, ("elementwise", "softmax")) & ~in_optimizer
        run, length = _runs(~is_product & ~in_optimizer)
        has_softmax = np.isin(run, run[family == "softmax"])
        in_attention = (
            has_softmax
            & (length > 0)
            & (length <= ATTENTION_KERNELS)
            & (run > 0)
            & (run < run.max(initial=0))
        )
        in_attention &= np.append(is_product, False)[
            np.minimum(np.searchsorted(run, run + 1), len(work))
        ]
        # A loss's softmax lies between two products too, and so does one whose result is read back.
        in_attention &= ~np.isin(
            run, run[(family == "loss") | (work.kind == tl.DOWNLOAD)]
        )
        _, chain = _runs(is_simple & ~in_attention)
        factors = {
            "fused-optimizer": (in_optimizer & (family != "fused"), *FUSED_OPTIMIZER),
            "attention": (in_attention, *ATTENTION),
            "channels-last": (family == "layout", *LAYOUT),
            "fuse": (chain >= SHORTEST_CHAIN, USUAL_FUSION, 1 / np.maximum(chain, 1)),
        }
        for code, target in (("tf32", "tf32"), ("autocast", "half")):
            peaks = self.device.flops_per_clock
            gain = np.select(
                [precision == name for name in ("single", "tf32")],
                [
                    peaks.get(target, 0) / peaks.get(name, np.inf)
                    for name in ("single", "tf32")
                ],
                0,
            )
            usual = np.maximum(gain * USUAL_SHARE_OF_PEAK[code], 1 + (gain - 1) / 4)
            factors[code] = (
                is_product & (gain > 1),
                1 / np.maximum(usual, 1),
                1 / np.maximum(gain, 1),
            )
        found = {}
        for code, (is_touched, usual, best) in factors.items():
            if work.length[is_touched].sum() > 0.005 * (work.length).sum():
                found[code, False], found[code, True] = (
                    np.where(is_touched, usual, 1.0),
                    np.where(is_touched, np.asarray(best), 1.0),
                )
        return found


def touched_by(
    timeline: Timeline, changes: dict[tuple[str, bool], Floats], start: int, end: int
) -> dict[tuple[int, str], float]:
    """The GPU time that each change or part of the budget is about, by stack, of work launched in that time."""
    work, found = timeline.work, defaultdict[tuple[int, str], float](float)
    is_copy, saves = (
        np.isin(work.kind, (tl.UPLOAD, tl.DOWNLOAD)),
        timeline.named(timeline.overheads, "checkpoint"),
    )
    is_saved = tl.enclosing(saves, work.thread, work.launched) != NONE
    sets = {
        "transfer": is_copy & ~is_saved,
        "checkpoint": is_copy & is_saved,
        "communication": work.kind == tl.COLLECTIVE,
    }
    for code, is_member in (
        sets
        | {code: factor != 1 for (code, is_best), factor in changes.items() if is_best}
    ).items():
        rows = is_member & (work.launched >= start) & (work.launched < end)
        for stack, total, _ in sums(work.length[rows], work.stack[rows]):
            found[stack, code] += total
    return found
