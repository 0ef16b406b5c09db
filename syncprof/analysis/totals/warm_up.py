"""Finds the steps that are slow because something in them happens for the first time."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.activities.division import Division, Kind
from syncprof.analysis.totals.steps import FIRST_ROWS, Batch
from syncprof.model.timeline import Coverage, Ints, Mask, Timeline

SLOW_START = 1.5  # times the CPU time of a step like it
NEIGHBOURS = 5
# A cold start in one of the first few is warm-up, even after a quick step.
EARLY_STEPS = 5
COLD_TIMES = 5
COLD_BY_NS = 10_000_000
_BETWEEN_STEPS = Kind.EVALUATION, Kind.ROLLOUT, Kind.CHECKPOINT, Kind.IDLE


def _first_times(names: Ints, times: Ints, end: int) -> Ints:
    names = names[times < end]
    times = times[times < end]
    order = np.argsort(times, kind="stable")
    _, firsts = np.unique(names[order], return_index=True)
    return times[order][firsts]


def _has_first_call(timeline: Timeline, edges: Ints) -> Mask:
    """Tell which steps are the first to use a kernel, an operator or a piece of memory."""
    work = timeline.work
    calls = timeline.calls
    operators = timeline.operators
    times = [
        _first_times(work.name, work.launched, edges[-1]),
        calls.start[timeline.names.matching("Malloc|HostAlloc")[calls.name]],
    ]
    if timeline.mode == "imported":  # a live run has the operators of only some steps
        times.append(_first_times(operators.name, operators.start, edges[-1]))
    for name in ("compile", "loading", "import", "capture", "cold"):
        times.append(timeline.named(timeline.overheads, name).start)
    return np.diff(np.searchsorted(np.sort(np.concatenate(times)), edges)) > 0


def _has_first_line(timeline: Timeline, edges: Ints) -> Mask:
    times = [np.zeros(0, np.int64)]
    for spans in timeline.lines.values():
        times.append(_first_times(spans.values, spans.times, edges[-1]))
    return np.diff(np.searchsorted(np.sort(np.concatenate(times)), edges)) > 0


def _has_first_shape(items: Ints, row: int) -> bool:
    """Only a shape that comes again can show that it was slow for being new."""
    return items[row] not in items[:row] and items[row] in items[row + 1 :]


def _expected(cpu: Ints, items: Ints, row: int) -> float:
    """Return the CPU time of later steps with as large an input."""
    later = cpu[row + 1 :]
    sizes = items[row + 1 :]
    if items[row] in sizes:
        return float(np.median(later[sizes == items[row]]))
    if not items[row] or not sizes[:NEIGHBOURS].all():
        return float(np.median(later))
    scales = np.maximum(items[row] / sizes[:NEIGHBOURS], 1)
    return float(np.median(later[:NEIGHBOURS] * scales))


def count_warm_up(
    timeline: Timeline, batch: Batch, division: Division, *, starts_clean: bool
) -> int:
    """Count the leading rows that are warm-up.

    Waits for the GPU say nothing of that.
    """
    count = 0 if starts_clean else 1
    if len(batch.host) < 2:
        return count
    max_count = min(len(batch.host) // 2, FIRST_ROWS)
    edges = batch.edges[: max_count + 1]
    between = division.coverage(_BETWEEN_STEPS, timeline.end)
    steps_in_rows = np.diff(batch.numbers)
    cpu = batch.unblocked - np.diff(between.until(batch.edges)) // steps_in_rows
    cpu = np.maximum(cpu, 0)
    has_first_call = _has_first_call(timeline, edges)
    noise = 0.05 * np.median(batch.pace)

    compiles = Coverage.of(timeline.named(timeline.overheads, "compile"))
    compiling = np.diff(compiles.until(edges))
    for row in range(min(EARLY_STEPS, max_count)):
        limit = COLD_TIMES * _expected(cpu, batch.items, row) + COLD_BY_NS
        happens_once = cpu[row] > 2 * cpu[row + 1 :].max()
        is_cold = has_first_call[row] and happens_once and cpu[row] > limit
        if is_cold or 2 * compiling[row] > batch.host[row]:
            count = row + 1

    has_first = has_first_call | _has_first_line(timeline, edges)
    has_first[0] = True
    while count < max_count:
        is_new = has_first[count] or _has_first_shape(batch.items, count)
        if (
            not is_new
            or cpu[count] <= SLOW_START * _expected(cpu, batch.items, count) + noise
        ):
            break
        count += 1
    return count
