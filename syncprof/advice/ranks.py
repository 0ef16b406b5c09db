"""Advice about several GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.advice.context import AdviceContext
from syncprof.profile import Advice


def overlap(context: AdviceContext) -> Iterator[Advice]:
    if exposed := context.budget["communication"]:
        evidence = f"The GPU only communicates for {context.time(exposed)}, which includes any wait for a late rank."
        change = (
            "Overlap it with compute (async_op=True, or DDP's no_sync() while accumulating), "
            "and merge the ranks' profiles to see if one is late."
        )
        hidden = min(exposed, context.budget["compute"])
        yield context.advice(
            "overlap",
            context.top(context.observed.touched["communication"]),
            evidence,
            change,
            (0.3 * hidden, exposed),
        )


def straggler(context: AdviceContext) -> Iterator[Advice]:
    for late in context.profile.stragglers[:1]:
        lines = (
            line
            for function, line in context.profile.all_lines()
            if (function.file, line.line) == (late.file, late.line)
        )
        in_loop = next(
            (
                line.loop_s / line.own_s
                for line in lines
                if line.loop_s is not None and line.own_s
            ),
            1,
        )
        excess = late.seconds * min(in_loop, 1)
        evidence = f"Rank {late.rank} takes {context.time(excess)} longer here than the others, which wait for it."
        change = (
            "Give every rank the same amount of this work, or take it out of the step."
        )
        yield context.advice(
            "straggler",
            (late.file, late.line),
            evidence,
            change,
            (0.5 * excess, excess),
        )


RULES = (overlap,)
