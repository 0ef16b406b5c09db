"""What limits a run.

It follows from the budget alone, so it cannot disagree with it.
"""

from __future__ import annotations

from collections.abc import Mapping

from syncprof.profile import Evidence

GPU_BOUND = 0.78
LIMITING = 0.14  # no smaller share is called a limit
WORTH_IT = 0.02  # of the loop: a smaller saving is not mentioned
HOST_KEYS = ("gc", "compile", "checkpoint", "launch", "host")


def verdict_of(budget: Mapping[str, float]) -> str:
    span = sum(budget.values()) or 1
    rivals = {
        key: budget.get(key, 0)
        for key in ("communication", "transfer", "input", "sync")
    }
    rivals["host"] = sum(budget.get(key, 0) for key in HOST_KEYS)
    largest = max(rivals, key=rivals.__getitem__)
    is_gpu_bound = (
        budget.get("compute", 0) >= GPU_BOUND * span
        or rivals[largest] < LIMITING * span
    )
    return "gpu-bound" if is_gpu_bound else f"{largest}-bound"


def budget_of(evidence: Evidence) -> dict[str, float]:
    """Make as much of a budget as a profile from before there were budgets tells."""
    parts = {
        "compute": evidence.busy,
        "communication": evidence.communication,
        "input": evidence.input_idle,
    }
    idle = max(1 - sum(parts.values()), 0)
    parts |= {
        "sync": min(evidence.sync_saving, idle),
        "host": max(idle - evidence.sync_saving, 0),
    }
    return {key: share * evidence.span_s for key, share in parts.items()}
