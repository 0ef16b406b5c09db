"""What the GPU did during the loop, and what limits the loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.path.budget import BUSY_KEYS, KEYS
from syncprof.analysis.sums import Pace
from syncprof.analysis.verdict import verdict_of
from syncprof.model.stacks import Location
from syncprof.profile import Evidence, Share, SpanKernel

MAX_KERNELS = 200
LINES_PER_KERNEL = 5
Budget = dict[str, float]


class Bottleneck(NamedTuple):
    verdict: str | None
    budget: Budget | None = None
    evidence: Evidence | None = None
    kernels: list[SpanKernel] = []
    launches: int | None = None


def budget_with_syncs(pace: Pace, span_s: float, saving_s: float) -> Budget:
    """Scale the budget to that span.

    The idle time that removing the syncs would save is taken out of the CPU's parts.
    """
    recorded = sum(pace.budget.values())
    budget = {key: pace.budget.get(key, 0) * span_s / recorded for key in KEYS}
    idle_s = budget["host"] + budget["launch"]
    budget["sync"] = min(saving_s, idle_s)
    for key in ("host", "launch"):
        budget[key] *= 1 - budget["sync"] / (idle_s or 1)
    return budget


def _evidence(inputs: BuildInputs, budget: Budget) -> Evidence:
    span_s = inputs.pace.span / 1e9
    stalled = sum(
        time for sync, time in inputs.loop.blocked.items() if sync.kind == "full-queue"
    )

    def share(seconds: float) -> float:
        return min(seconds / span_s, 1)

    return Evidence(
        span_s=span_s,
        busy=share(budget["compute"] + budget["transfer"]),
        communication=share(budget["communication"]),
        input_idle=share(budget["input"]),
        sync_saving=share(budget["sync"]),
        full_queue=share(stalled / 1e9),
    )


def _kernels(inputs: BuildInputs) -> list[SpanKernel]:
    seconds: dict[str, dict[Location | None, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    counts: Counter[str] = Counter()
    for (stack, name), time in inputs.loop.kernel_time.items():
        seconds[name][inputs.rollup.leaf(stack)] += time / 1e9
        counts[name] += round(inputs.loop.kernel_count[stack, name])
    kernels = []
    for name, by_line in seconds.items():
        longest = sorted(by_line, key=by_line.__getitem__, reverse=True)[
            :LINES_PER_KERNEL
        ]
        lines = [Share(at.scope.file, at.line, by_line[at]) for at in longest if at]
        kernels.append(SpanKernel(name, counts[name], sum(by_line.values()), lines))
    return sorted(kernels, key=lambda kernel: -kernel.gpu_s)[:MAX_KERNELS]


def _used_no_gpu(inputs: BuildInputs) -> bool:
    whole = inputs.totals.whole
    if whole.busy or whole.lost_launches or "imported" in whole.modes:
        return False
    return whole.unrecorded.span <= whole.recorded.span


def find_bottleneck(inputs: BuildInputs, *, can_remove_syncs: bool) -> Bottleneck:
    pace = inputs.pace
    is_busy_in_loop = pace.span and any(pace.budget.get(key) for key in BUSY_KEYS)
    is_busy_elsewhere = (
        pace.span and inputs.totals.whole.busy and sum(pace.budget.values())
    )
    if not is_busy_in_loop and not is_busy_elsewhere:
        return Bottleneck("cpu-only" if _used_no_gpu(inputs) else None)
    saving_s = max(inputs.loop.savings.of_all, 0) / 1e9 if can_remove_syncs else 0.0
    budget = budget_with_syncs(pace, pace.span / 1e9, saving_s)
    launches = inputs.loop.launches
    return Bottleneck(
        verdict=verdict_of(budget),
        budget=budget,
        evidence=_evidence(inputs, budget),
        kernels=_kernels(inputs),
        launches=round(sum(launches.values())) if launches else None,
    )
