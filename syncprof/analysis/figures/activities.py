"""Lists a profile's activities, each with its own times, bottleneck, lines and syncs."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from syncprof.analysis.activities import call_tree
from syncprof.analysis.activities.bins import means_and_counts, percentiles
from syncprof.analysis.activities.division import Kind
from syncprof.analysis.activities.passes_in_training import NAMES
from syncprof.analysis.figures import changes
from syncprof.analysis.figures.bottleneck import Budget, budget_with_syncs
from syncprof.analysis.figures.costs import (
    costs_by_stack,
    cpu_on_forward_lines,
    gpu_on_forward_lines,
)
from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.figures.syncs import key_of, place_of
from syncprof.analysis.sums import ActivitySums
from syncprof.analysis.verdict import verdict_of
from syncprof.profile import Activity, ActivityLine, ActivitySync

MAX_LINES = 30
MAX_SYNCS = 100
RUN_PARTS = 120
HISTOGRAM_BARS = 60
_PERCENTILES = {
    "p25_s": 25,
    "median_s": 50,
    "p75_s": 75,
    "p95_s": 95,
    "p99_s": 99,
    "longest_s": 100,
}


def _name_and_place(inputs: BuildInputs, kind: Kind) -> tuple[str, str, int]:
    """Return the function that holds it, or its kind, and the line that calls for it."""
    stacks = inputs.totals.stacks
    division = inputs.totals.division
    holders = division.holders if division else {}
    stack = holders.get(kind, 0)
    name = ""
    if kind in NAMES:
        training = holders.get(Kind.TRAIN, 0)
        functions = call_tree.functions_called(stacks, stack, training)
        functions = [each for each in functions if not each.endswith(">")]  # <genexpr>
        name = call_tree.best_matching(NAMES[kind], functions) or "".join(functions[:1])
        stack = next(iter(call_tree.branch(stacks, stack, training)), stack)
        line = inputs.rollup.leaf(stack)
    else:
        line = inputs.rollup.chosen_leaf(stack)
    if kind is Kind.REQUEST and line and line.scope.name != "<module>":
        name = line.scope.name
    elif kind is Kind.OTHER and division and division.usual is kind:
        name = inputs.context.step_name or ""
    name = name or kind.name.lower()
    return (name, line.scope.file, line.line) if line else (name, "", 0)


def _lines(inputs: BuildInputs, sums: ActivitySums, scale: float) -> list[ActivityLine]:
    spread = inputs.rollup.spread
    costs = Counter(spread(costs_by_stack(inputs, sums.pace)).own)
    cpu = spread(cpu_on_forward_lines(inputs, sums.pace.cpu_work)).own
    gpu = spread(gpu_on_forward_lines(inputs, sums.gpu)).own
    return [
        ActivityLine(
            at.scope.file,
            at.line,
            cost * scale,
            max(cpu[at], 0) * scale,
            max(gpu[at], 0) if inputs.has_gpu else None,
        )
        for at, cost in costs.most_common(MAX_LINES)
        if at and cost > 0
    ]


def _syncs(inputs: BuildInputs, sums: ActivitySums) -> list[ActivitySync]:
    found: dict[tuple[str, int, str], ActivitySync] = {}
    for at, count in sums.sync_count.items():
        if at.kind != "profiler":
            key = *place_of(key_of(inputs, at)), at.kind
            sync = found.setdefault(key, ActivitySync(*key, 0, 0))
            sync.count += round(count)
            sync.blocked_s += sums.blocked[at] / 1e9
    return sorted(found.values(), key=lambda sync: -sync.blocked_s)[:MAX_SYNCS]


def _histogram(sums: ActivitySums) -> list[tuple[float, int]]:
    """Return the middle and the height of each bar, on a logarithmic scale."""
    means, counts = means_and_counts(sums.by_length)
    if not means:
        return []
    logarithms = np.log(np.maximum(means, 1))
    heights, edges = np.histogram(logarithms, HISTOGRAM_BARS, weights=counts)
    middles = np.exp((edges[:-1] + edges[1:]) / 2) / 1e9
    return [
        (float(f"{middle:.4g}"), round(height))
        for middle, height in zip(middles, heights)
        if height
    ]


def _along_run(activities: dict[int, ActivitySums]) -> dict[int, list[float]]:
    """Return each kind's share of each of the loop's equal parts."""
    bins = sorted({key for sums in activities.values() for key in sums.along_run})
    totals = {
        kind: np.cumsum([0, *(sums.along_run.get(key, 0) for key in bins)])
        for kind, sums in activities.items()
    }
    elapsed = np.sum(list(totals.values()), axis=0)
    if not elapsed[-1]:
        return {}
    edges = np.linspace(0, elapsed[-1], RUN_PARTS + 1)
    return {
        kind: np.round(np.diff(np.interp(edges, elapsed, own)) / edges[1], 2).tolist()
        for kind, own in totals.items()
    }


def _idle_with_syncs(sums: ActivitySums) -> float:
    budget = sums.pace.budget
    return budget.get("host", 0) + budget.get("launch", 0) if sums.sync_count else 0


def _activity(
    inputs: BuildInputs, kind: Kind, sums: ActivitySums, scale: float
) -> Activity:
    seconds = sums.pace.span * scale / 1e9
    count = round(sum(sums.by_length.count.values()))
    times = [seconds] * len(_PERCENTILES)
    if count:
        times = [
            each / 1e9
            for each in percentiles(sums.by_length, list(_PERCENTILES.values()))
        ]
    figures: dict[str, Any] = dict(zip(_PERCENTILES, times))
    activity = Activity(
        kind.name.lower(),
        *_name_and_place(inputs, kind),
        count or 1,
        seconds,
        **figures,
    )
    if kind is Kind.IDLE:
        return activity
    if sums.tokens or sums.samples:
        activity.items = round(sums.tokens or sums.samples)
        activity.item_unit = "token" if sums.tokens else "sample"
    activity.lines = _lines(inputs, sums, scale)
    activity.syncs = _syncs(inputs, sums)
    activity.slow_lines = changes.slow_lines(sums, inputs.rollup)
    activity.histogram = _histogram(sums)
    return activity


def _cold_prefill(inputs: BuildInputs) -> Activity:
    """Describe a prefill that was warm-up, and so has none of the loop's time."""
    seconds = inputs.totals.first_prefill / 1e9
    figures: dict[str, Any] = dict.fromkeys(_PERCENTILES, seconds)
    return Activity("prefill", *_name_and_place(inputs, Kind.PREFILL), 1, 0, **figures)


def list_activities(
    inputs: BuildInputs, verdict: str | None, budget: Budget | None
) -> list[Activity]:
    """Return them with the main one first, and then the longest.

    `verdict` and `budget` are the loop's.
    """
    division = inputs.totals.division
    by_kind = {
        kind: sums for kind, sums in inputs.activities.items() if sums.pace.span > 0
    }
    working = [sums for kind, sums in by_kind.items() if kind != Kind.IDLE]
    if not division or not working:
        return []
    # Where the GPU was not recorded, the loop's time is an estimate.
    scale = inputs.pace.span / sum(sums.pace.span for sums in working)
    idle_with_syncs = sum(map(_idle_with_syncs, working)) or 1
    along_run = _along_run(by_kind) if len(by_kind) > 1 else {}
    activities = []
    for kind, sums in by_kind.items():
        activity = _activity(
            inputs, Kind(kind), sums, 1 if kind == Kind.IDLE else scale
        )
        activity.along_run = along_run.get(kind, [])
        if kind == division.usual:
            activity.growth = changes.growth(sums, inputs.rollup)
        if budget and sum(sums.pace.budget.values()):
            saving_s = budget["sync"] * _idle_with_syncs(sums) / idle_with_syncs
            activity.budget = budget_with_syncs(sums.pace, activity.seconds, saving_s)
            activity.verdict = verdict_of(activity.budget)
        elif not budget and kind != Kind.IDLE:
            activity.verdict = verdict
        activities.append(activity)
    if (
        Kind.DECODE in by_kind
        and Kind.PREFILL not in by_kind
        and inputs.totals.first_prefill
    ):
        activities.append(_cold_prefill(inputs))
    main = division.usual.name.lower()
    return sorted(
        activities,
        key=lambda each: (each.kind != main, each.kind == "idle", -each.seconds),
    )
