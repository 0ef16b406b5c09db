"""Which syncs count against `syncprof check` and `no_syncs()`, and when a profile
cannot tell.
"""

from __future__ import annotations

from syncprof.analysis.runs import failure_of
from syncprof.profile import Profile, Sync

NOT_THE_PROGRAMS = {"full-queue", "deliberate"}
# Warnings that say that part of a run is missing from its profile.
_LOSSES = {
    "collector-failed",
    "cupti-stopped",
    "gpu-failed",
    "incomplete",
    "internal-error",
    "kernels-lost",
    "ranks-missing",
    "records-dropped",
    "trace-truncated",
    "tracer-conflict",
    "window-missed",
}
_HIDING_SYNCS = {"gpu-unmeasured", "syncs-unseen"}
MIN_COVERAGE = 0.99  # starting a source, and the cuts between torch.profiler's windows, take the rest


def gated_syncs(profile: Profile) -> list[Sync]:
    return [
        sync
        for sync in profile.syncs
        if not sync.allowed and sync.kind not in NOT_THE_PROGRAMS
    ]


def rate(profile: Profile, sync: Sync) -> float:
    """Return the syncs per step. A run without steps is one step."""
    return (
        sync.count / max(profile.step_count, 1)
        if sync.per_step is None
        else sync.per_step
    )


def gated_rate(profile: Profile) -> float | None:
    """Return the syncs per step that a gate counts, or None if the GPU was not
    measured.
    """
    if (
        profile.blocked_s is None
        or profile.gpu_mode == "off"
        or profile.verdict == "cpu-only"
    ):
        return None
    return round(sum(rate(profile, sync) for sync in gated_syncs(profile)), 6)


def loss_in(profile: Profile) -> str | None:
    """Return what is missing from a profile, if anything."""
    for notice in profile.warnings:
        # Most traces stop while some kernels are still queued.
        is_usual = notice.code == "kernels-lost" and profile.gpu_mode == "imported"
        if notice.code in _LOSSES and not is_usual:
            return notice.message
    return None


def blind_spot(profile: Profile) -> str | None:
    """Return why syncs may have been missed."""
    reason = failure_of(profile) or loss_in(profile)
    if reason:
        return reason
    for notice in profile.warnings:
        if notice.code in _HIDING_SYNCS:
            return notice.message
    if profile.gpu_coverage is not None and profile.gpu_coverage < MIN_COVERAGE:
        return f"the GPU was recorded for only {profile.gpu_coverage:.0%} of it"
    return None
