"""Finds in a trace's names what a live run's probes report: phases, overheads, ranges
and steps.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from syncprof.analysis.waits.activity_names import phase_of, range_name
from syncprof.importers.raw import RawTrace
from syncprof.model import timeline as tl
from syncprof.model.stacks import parse_line_label
from syncprof.model.timeline import NONE, Passes, Ranges

_COMPILING = (
    r"\(dynamo_timed\)$|^(entire_frame_compile|_compile\.|backend_compile)"
    r"|convert_frame\.py\(\d+\): _compile$"
)
_SAVING = r"torch.serialization\.py\(\d+\): (save|load)$"


def _with_names(
    trace: RawTrace, ranges: Ranges, is_wanted: Callable[[str], object]
) -> Ranges:
    names = [
        name for name in np.unique(ranges.name).tolist() if is_wanted(trace.names[name])
    ]
    return Ranges.concatenate([ranges.take(np.isin(ranges.name, names))])


def matching(trace: RawTrace, ranges: Ranges, pattern: str) -> Ranges:
    return _with_names(trace, ranges, re.compile(pattern).search)


def _outermost_as(trace: RawTrace, name: str, *tables: Ranges) -> Ranges:
    ranges = Ranges.concatenate(tables)
    ranges = ranges.take(tl.outermost(ranges))
    ranges.name[:] = trace.names.add(name)
    return ranges


def _backward_phases(trace: RawTrace) -> Ranges:
    """Infer the backward phases.

    Traces show autograd's operators, but seldom the backward() call that waits for
    them.
    """
    operators = trace.operators.take(tl.outermost(trace.operators))
    nodes = operators.take(operators.is_backward == 1)
    forward = operators.take(operators.is_backward == 0)
    if not len(nodes):
        return Ranges.of()
    with_gradients = forward.thread[forward.sequence != NONE]
    candidates = (
        with_gradients.tolist() or forward.thread.tolist() or nodes.thread.tolist()
    )
    caller, _ = Counter(candidates).most_common(1)[0]
    nodes = nodes.take(np.argsort(nodes.start))
    # A pass ends where the caller runs an operator of its own again.
    passes = np.searchsorted(
        np.sort(forward.start[forward.thread == caller]), nodes.start
    )
    backward = trace.names.add("backward")
    autograd = trace.names.add("autograd")
    rows = []
    for members in tl.groups(passes).values():
        start = int(nodes.start[members].min())
        end = int(nodes.end[members].max())
        rows.append((start, end, caller, backward))
        for thread in set(nodes.thread[members].tolist()) - {caller}:
            rows.append((start, end, thread, autograd))
    return Ranges.from_rows(rows)


def _announced(trace: RawTrace, phase: str) -> Ranges:
    ranges = _with_names(trace, trace.annotations, lambda name: phase_of(name) == phase)
    return _outermost_as(trace, phase, ranges)


def phases_of(trace: RawTrace) -> Ranges:
    if trace.is_ours:
        return trace.phases
    backward = _backward_phases(trace)
    data = _announced(trace, "data")
    optimizer = _announced(trace, "optimizer")
    # A step's closure is no part of it, and ends with its backward pass.
    around = tl.enclosing(optimizer, backward.thread, backward.start)
    steps = around[around != NONE]
    closure_ends = np.minimum(backward.end[around != NONE], optimizer.end[steps])
    np.maximum.at(optimizer.start, steps, closure_ends)

    modules = _outermost_as(
        trace, "forward", matching(trace, trace.frames, "^nn.Module: ")
    )
    elsewhere = Ranges.concatenate([backward, data])
    forward = modules.take(
        tl.enclosing(elsewhere, modules.thread, modules.start) == NONE
    )
    return Ranges.concatenate([backward, data, optimizer, forward])


def passes_of(trace: RawTrace, phases: Ranges) -> Passes:
    """Return the outermost calls of modules. Each one's module is its name."""
    modules = matching(trace, trace.frames, "^nn.Module: ")
    modules = modules.take(tl.outermost(modules))
    forward = phases.take(phases.name == trace.names.add("forward"))
    modules = modules.take(np.isin(modules.start, forward.start))
    # Only an operator that autograd sees has a sequence number.
    operators = trace.operators
    with_graph = np.sort(operators.start[operators.sequence != NONE])
    counts = np.searchsorted(with_graph, modules.end) - np.searchsorted(
        with_graph, modules.start
    )
    return Passes.of(
        start=modules.start,
        end=modules.end,
        thread=modules.thread,
        module=modules.name,
        lacks_gradients=(counts == 0) & bool(len(with_graph)),
        is_in_eval_mode=0,
        batch=0,
        sequence=0,
        is_of_tokens=0,
    )


def overheads_of(trace: RawTrace) -> Ranges:
    def anywhere(pattern: str) -> list[Ranges]:
        return [
            matching(trace, table, pattern)
            for table in (trace.annotations, trace.frames)
        ]

    overheads = [
        _outermost_as(trace, "gc", *anywhere("^Python GC")),
        _outermost_as(trace, "compile", *anywhere(_COMPILING)),
        _outermost_as(trace, "checkpoint", matching(trace, trace.frames, _SAVING)),
        _outermost_as(trace, "loading", trace.loading),
    ]
    return Ranges.concatenate(overheads)


def _is_users_range(name: str) -> bool:
    if name.startswith(("ProfilerStep#", "Optimizer.zero_grad#")):
        return False
    return not phase_of(name) and not parse_line_label(name)


def users_ranges(trace: RawTrace) -> Ranges:
    """Return them without their running numbers."""
    ranges = _with_names(trace, trace.annotations, _is_users_range)
    for name, rows in tl.groups(ranges.name).items():
        ranges.name[rows] = trace.names.add(range_name(trace.names[name]))
    return ranges
