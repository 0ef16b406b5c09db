"""What torch's operators add: their names by line, and the forward line behind each backward node."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.join import callers
from syncprof.analysis.streams import rows_by_correlation
from syncprof.analysis.sums import Sample
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import NONE, Coverage, Ints, Operators, Timeline, Work, sums

NODE_PREFIX = "autograd::engine::evaluate_function: "


def _makers(timeline: Timeline, top: Operators) -> Ints:
    """For each backward node among `top`, the stack of the forward operator that made it; otherwise NONE."""
    found, operators = np.full(len(top), NONE, np.int64), timeline.operators
    forward = operators.take((operators.is_backward == 0) & (operators.sequence != NONE))
    forward = forward.take(tl.enclosing(top.take(top.is_backward == 1), forward.thread, forward.start) == NONE)
    # Operators that make no node repeat the next one's number, so the last with a number made it.
    forward = forward.take(np.lexsort((forward.start, forward.sequence)))
    nodes = np.flatnonzero((top.is_backward == 1) & (top.sequence != NONE))
    if len(forward) and len(nodes):
        maker = np.searchsorted(forward.sequence, top.sequence[nodes], side="right") - 1
        is_found = (maker >= 0) & (forward.sequence[maker] == top.sequence[nodes])
        found[nodes[is_found]] = tl.look_up(timeline.lines, forward.thread[maker[is_found]], forward.start[maker[is_found]])
    return found


def _add_extent(sample: Sample, timeline: Timeline, work: Work) -> None:
    """How much of each line the sample saw, to scale by."""
    sampled = Coverage.of(timeline.sampled)
    for spans in timeline.lines.values():
        times = np.append(spans.times, timeline.end)
        inside = np.diff(sampled.until(times))
        for stack, total, count in sums(inside[inside > 0], spans.values[inside > 0]):
            sample.wall[stack] += total
            sample.hits[stack] += count
    is_sampled = sampled.within(work.launched, work.launched + 1) > 0
    for stack, total, _ in sums((work.end - work.start)[is_sampled], work.stack[is_sampled]):
        sample.gpu[stack] += total


def measure_sample(timeline: Timeline, work: Work, stacks: Stacks) -> Sample:
    sample, operators = Sample(), timeline.operators
    if not len(operators):
        return sample
    _add_extent(sample, timeline, work)
    top = operators.take(tl.outermost(operators))
    _, stack_of = callers(timeline, stacks, top.thread, top.start)
    launcher = np.append(timeline.calls.thread, NONE)[rows_by_correlation(timeline.calls, work.correlation)]
    row, length = tl.enclosing(top, launcher, work.launched), work.end - work.start
    gpu = np.bincount(row[row != NONE], length[row != NONE], len(top))
    for into, values in ((sample.operator_time, top.end - top.start), (sample.operator_gpu, gpu), (sample.operator_count, 1)):
        for stack, name, total, _ in sums(values, stack_of, top.name):
            into[stack, timeline.names[name].removeprefix(NODE_PREFIX)] += total

    makers = _makers(timeline, top)
    for stack, maker, total, _ in sums((top.end - top.start)[makers > 0], stack_of[makers > 0], makers[makers > 0]):
        sample.backward_wall[stack, maker] += total
    maker_of_work = np.append(makers, NONE)[row]
    is_placed = maker_of_work > 0
    for stack, maker, total, _ in sums(length[is_placed], work.stack[is_placed], maker_of_work[is_placed]):
        sample.backward_gpu[stack, maker] += total
    return sample
