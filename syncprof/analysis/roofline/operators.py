"""What torch's operators add: their names and arithmetic by line, and the forward line behind each backward node."""

from __future__ import annotations

from collections import defaultdict
from itertools import islice

import numpy as np

from syncprof.analysis.kernel_names import precision_of
from syncprof.analysis.roofline import arithmetic
from syncprof.analysis.sums import ByStack, Sample
from syncprof.analysis.waits.join import callers
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Mask,
    Operators,
    Timeline,
    Work,
    sums,
)

NODE_PREFIX = "autograd::engine::evaluate_function: "


def _makers(timeline: Timeline, top: Operators) -> Ints:
    """For each backward node among `top`, the stack of the forward operator that made it; otherwise NONE."""
    found, operators = np.full(len(top), NONE, np.int64), timeline.operators
    forward = operators.take(
        (operators.is_backward == 0) & (operators.sequence != NONE)
    )
    forward = forward.take(
        tl.enclosing(top.take(top.is_backward == 1), forward.thread, forward.start)
        == NONE
    )
    # Operators that make no node repeat the next one's number, so the last with a number made it.
    forward = forward.take(np.lexsort((forward.start, forward.sequence)))
    nodes = np.flatnonzero((top.is_backward == 1) & (top.sequence != NONE))
    if len(forward) and len(nodes):
        maker = np.searchsorted(forward.sequence, top.sequence[nodes], side="right") - 1
        is_found = (maker >= 0) & (forward.sequence[maker] == top.sequence[nodes])
        found[nodes[is_found]] = tl.look_up(
            timeline.lines,
            forward.thread[maker[is_found]],
            forward.start[maker[is_found]],
        )
    return found


def _add_extent(sample: Sample, timeline: Timeline, work: Work) -> None:
    """How much of each line the sample saw, to scale by."""
    sampled = Coverage.of(timeline.sampled)
    for start, stack, count in timeline.sampled_hits:
        sample.hits[stack] += count * (timeline.start <= start < timeline.end)
    for spans in timeline.lines.values():
        times = np.append(spans.times, timeline.end)
        inside = np.diff(sampled.until(times))
        for stack, total, _ in sums(inside[inside > 0], spans.values[inside > 0]):
            sample.wall[stack] += total
    is_sampled = sampled.within(work.launched, work.launched + 1) > 0
    for stack, total, _ in sums(work.length[is_sampled], work.stack[is_sampled]):
        sample.gpu[stack] += total


def _innermost(operators: Operators, threads: Ints, times: Ints) -> Ints:
    """The row of the innermost operator around each moment, or NONE."""
    found, remaining = np.full(len(times), NONE, np.int64), np.arange(len(operators))
    while len(remaining):
        level = remaining[tl.outermost(operators.take(remaining))]
        around = tl.enclosing(operators.take(level), threads, times)
        found[around != NONE] = level[around[around != NONE]]
        remaining = (
            np.setdiff1d(remaining, level) if (around != NONE).any() else remaining[:0]
        )
    return found


def _add_arithmetic(
    sample: Sample,
    timeline: Timeline,
    work: Work,
    threads: Ints,
    owners: Ints,
    in_backward: Mask,
) -> None:
    names, shapes = timeline.names, timeline.shapes
    operators = timeline.operators.take(
        np.lexsort((timeline.operators.start, timeline.operators.thread))
    )
    known = [
        name
        for name in np.unique(operators.name).tolist()
        if arithmetic.has_formula(names[name])
    ]
    with_formula = np.flatnonzero(np.isin(operators.name, known))
    with_formula = with_formula[tl.outermost(operators.take(with_formula))]
    row = np.append(with_formula, NONE)[
        tl.enclosing(operators.take(with_formula), threads, work.launched)
    ]
    row = np.where(row != NONE, row, _innermost(operators, threads, work.launched))

    def inputs(row: int) -> list[arithmetic.Shape]:
        return (
            arithmetic.tensors(shapes[operators.shapes[row]])
            if operators.shapes[row] != NONE
            else []
        )

    for own, rows in tl.groups(row).items():
        if own == NONE:
            continue
        name, lengths = names[operators.name[own]], work.end[rows] - work.start[rows]
        if arithmetic.has_formula(name):
            later = (
                n
                for n in range(own + 1, min(own + 200, len(operators)))
                if operators.start[n] >= operators.end[own]
            )
            following = (
                [shape for n in islice(later, 6) for shape in inputs(n)]
                if "conv" in name
                else []
            )
            flops, elements = arithmetic.by_formula(name, inputs(own), following)
        else:
            flops, elements = 0, arithmetic.elements_moved(name, inputs(own))
        longest = rows[np.argmax(lengths)]
        key, precision = (
            (int(owners[longest]), bool(in_backward[longest])),
            precision_of(names[work.name[longest]]),
        )
        if elements and work.kind[longest] not in (
            tl.UPLOAD,
            tl.DOWNLOAD,
            tl.COLLECTIVE,
        ):
            sample.flops[(*key, precision)] += flops
            sample.bytes[key] += elements * {"half": 2, "double": 8}.get(precision, 4)
            sample.known_gpu[key] += int(lengths.sum())
            sample.known_launches[key] += len(rows)


def measure_sample(timeline: Timeline, stacks: Stacks) -> Sample:
    sample, operators, work = (
        Sample(),
        timeline.operators,
        timeline.work.take(timeline.launched_here),
    )
    if not len(operators):
        return sample
    _add_extent(sample, timeline, work)
    top = operators.take(tl.outermost(operators))
    _, stack_of = callers(timeline, stacks, top.thread, top.start)
    launcher = np.append(timeline.calls.thread, NONE)[
        rows_by_correlation(timeline.calls, work.correlation)
    ]
    row, length = tl.enclosing(top, launcher, work.launched), work.length
    gpu = np.bincount(row[row != NONE], length[row != NONE], len(top))
    for into, values in (
        (sample.operator_time, top.length),
        (sample.operator_gpu, gpu),
        (sample.operator_count, 1),
    ):
        for stack, name, total, _ in sums(values, stack_of, top.name):
            into[stack, timeline.names[name].removeprefix(NODE_PREFIX)] += total

    makers = _makers(timeline, top)
    for stack, maker, total, _ in sums(
        top.length[makers > 0], stack_of[makers > 0], makers[makers > 0]
    ):
        sample.backward_wall[stack, maker] += total
    maker_of_work = tl.pick(makers, row)
    is_placed = maker_of_work > 0
    for stack, maker, total, _ in sums(
        length[is_placed], work.stack[is_placed], maker_of_work[is_placed]
    ):
        sample.backward_gpu[stack, maker] += total
    if timeline.shapes:
        in_backward = tl.pick(top.is_backward, row, default=0) == 1
        _add_arithmetic(
            sample,
            timeline,
            work,
            launcher,
            np.where(is_placed, maker_of_work, work.stack),
            in_backward,
        )
    return sample


def to_forward_lines(
    values: ByStack,
    pairs: dict[tuple[int, int], float],
    sampled: ByStack,
    stacks: Stacks,
) -> None:
    """Hand on each backward() call's time as the sample divides it. A line of one's own that runs there keeps its."""
    before = dict(values)
    placed: dict[int, float] = defaultdict(float)
    for (stack, _), value in pairs.items():
        placed[stack] += value
    for (stack, maker), value in pairs.items():
        if (
            stacks.leaves[stack] == stacks.leaves[stacks.origins.get(stack, stack)]
            and before.get(stack, 0) > 0
            and value
        ):
            moved = before[stack] * value / max(sampled.get(stack, 0), placed[stack])
            values[stack] -= moved
            values[maker] += moved


def with_compiled_backward(sample: Sample, gpu: ByStack, stacks: Stacks) -> Sample:
    """A compiled backward kernel's forward lines are known for the whole run, and better than any sample tells."""
    known = {
        stack: stacks.backward_of[stacks.modules[stack]]
        for stack in gpu
        if stacks.modules[stack] in stacks.backward_of
    }
    if not known:
        return sample
    sample = sample.copy()
    sample.backward_gpu = defaultdict(
        float,
        {
            pair: value
            for pair, value in sample.backward_gpu.items()
            if pair[0] not in known
        },
    )
    for stack, lines in known.items():
        sample.gpu[stack] = gpu[stack]
        for makers in (
            lines
        ):  # the layers share a line's backward time as they do its forward time
            forward = sum(gpu.get(maker, 0) for maker in makers)
            for maker in makers:
                share = gpu.get(maker, 0) / forward if forward else 1 / len(makers)
                sample.backward_gpu[stack, maker] += gpu[stack] * share / len(lines)
    return sample
