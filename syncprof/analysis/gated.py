"""Which syncs count against `syncprof check` and `no_syncs()`, and when a profile cannot tell."""

from __future__ import annotations

from syncprof.analysis.runs import failure_of
from syncprof.profile import Profile, Sync

NOT_THE_PROGRAMS = {"full-queue", "deliberate"}
BLINDING = {
    "syncs-unseen", "gpu-failed", "internal-error", "tracer-conflict", "window-missed", "collector-failed",
    "records-dropped", "incomplete", "trace-truncated", "ranks-missing", "gpu-unmeasured", "kernels-lost",
}  # fmt: skip
LEAST_COVERAGE = 0.99  # starting a source, and the cuts between torch.profiler's windows, take the rest


def gated_syncs(profile: Profile) -> list[Sync]:
    return [sync for sync in profile.syncs if not sync.allowed and sync.kind not in NOT_THE_PROGRAMS]


def rate(profile: Profile, sync: Sync) -> float:
    """Syncs a step. A run without steps is one step."""
    return sync.count / max(profile.step_count, 1) if sync.per_step is None else sync.per_step


def gated_rate(profile: Profile) -> float | None:
    """None if the GPU was not measured."""
    if profile.blocked_s is None or profile.gpu_mode == "off" or profile.verdict == "cpu-only":
        return None
    return round(sum(rate(profile, sync) for sync in gated_syncs(profile)), 6)


def blind_spot(profile: Profile) -> str | None:
    """Why syncs may have been missed."""
    failure = failure_of(profile)
    if failure:
        return failure
    for notice in profile.warnings:
        if notice.code in BLINDING:
            return notice.message
    if profile.gpu_coverage is not None and profile.gpu_coverage < LEAST_COVERAGE:
        return f"the GPU was recorded for only {profile.gpu_coverage:.0%} of it"
    return None
