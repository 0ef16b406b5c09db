"""The steps of a run, its warm-up, and what limits it after that."""

from __future__ import annotations

from statistics import median

from syncprof.analysis.totals import StepFigures, Totals
from syncprof.profile import Evidence, Profile, Step
from syncprof.steps import FIRST_ROWS, StepSeries

GPU_BOUND = 0.78
COMMUNICATION_BOUND = 0.15
SYNC_BOUND = 0.14
SLOW_START = 1.5  # times the median step


def _warm_up_count(series: StepSeries, totals: Totals, starts_clean: bool) -> int:
    """Leading steps that were slow on the host. Waits are left out: they say nothing of warm-up."""
    if series.count < 2:
        return 0
    unblocked = {n: ns - totals.steps.get(n, StepFigures()).blocked for n, ns in series.rows.items()}
    later = [ns for n, ns in unblocked.items() if n]
    limit = SLOW_START * median(later) + 0.05 * median(series.rows.values())
    count = 0 if starts_clean else 1  # the first step then holds all of the set-up
    while count < min(series.count // 2, FIRST_ROWS) and unblocked[count] > limit:
        count += 1
    return count


def add_steps(profile: Profile, series: StepSeries, totals: Totals, starts_clean: bool) -> int:
    """Returns the number of warm-up steps."""
    warm_up = _warm_up_count(series, totals, starts_clean)
    profile.step_source, profile.step_count = series.source, series.count
    for index, length in series.rows.items():
        step = Step(index, length / 1e9, warm_up=index < warm_up)
        row = totals.steps.get(index)
        if row and (row.recorded >= 0.98 * length or not totals.unrecorded_span):
            step.blocked_s, step.gpu_s = row.blocked / 1e9, row.gpu / 1e9
        profile.steps.append(step)
    steady = series.count - warm_up
    host_ns = series.total_ns - sum(series.rows[index] for index in range(warm_up))
    # A host that runs ahead finishes its steps long before the GPU does.
    gpu = [step.gpu_s for step in profile.steps[warm_up:] if step.gpu_s is not None]
    serial = totals.active.computing + totals.active.exposed
    gpu_step = sum(gpu) / len(gpu) * min(serial / totals.active.gpu, 1) if gpu and totals.active.gpu else 0
    profile.step_s = max(host_ns / 1e9 / steady, gpu_step)
    return warm_up


def add_verdict(profile: Profile, totals: Totals, warm_up: int) -> None:
    if not totals.active.recorded:
        profile.verdict = None if totals.lost_launches else "cpu-only"
        return
    judged, span = totals.active, totals.active.recorded
    if profile.step_count >= 3:
        steady = totals.stepped
        for index in (*range(warm_up), *([totals.open_step] if totals.open_step >= profile.step_count else [])):
            steady = steady.plus(totals.steps.get(index, StepFigures()), -1)
        # Steps in which little of the work was launched are not where the run is.
        if steady.recorded > 0 and steady.gpu >= 0.2 * totals.active.gpu:
            judged, span = steady, max(steady.recorded, min(steady.gpu, totals.active.recorded))
    saving = (profile.saving_all_s or 0) * 1e9 / (span + totals.unrecorded_span)
    evidence = profile.evidence = Evidence(
        span_s=(span + totals.unrecorded_span) / 1e9,
        busy=min(judged.computing / judged.recorded, 1),
        communication=judged.exposed / judged.recorded,
        input_idle=judged.input_idle / judged.recorded,
        sync_saving=min(saving, 1),
        full_queue=judged.stalled / judged.recorded,
    )
    profile.verdict = verdict_of(evidence)


def verdict_of(evidence: Evidence) -> str:
    idle = 1 - evidence.busy - evidence.communication
    if evidence.busy >= GPU_BOUND:
        return "gpu-bound"
    if evidence.communication >= max(COMMUNICATION_BOUND, idle / 2):
        return "communication-bound"
    if evidence.input_idle > idle / 2:
        return "input-bound"
    return "sync-bound" if evidence.sync_saving >= SYNC_BOUND else "host-bound"
