"""What advice needs to know beyond the profile. All times are seconds of the loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from syncprof.model.timeline import Site

Place = tuple[str, int]


@dataclass
class Observations:
    idle_at: dict[str, Counter[Place]] = field(
        default_factory=lambda: defaultdict(Counter)
    )  # by the budget's key
    touched: dict[str, Counter[Place]] = field(
        default_factory=lambda: defaultdict(Counter)
    )  # GPU time, by change
    savings: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # usual and best, by change
    sites: dict[int, Site] = field(default_factory=dict)  # by the id() of a sync
    all_syncs_s: float = 0
    data_s: float = 0
    loaders: dict[tuple[int, bool], Place] = field(
        default_factory=dict
    )  # (workers, pinning): where it was made
    optimizers: list[tuple[str, bool | None, str, int]] = field(
        default_factory=list
    )  # class, fused, and its step()
    capability: tuple[int, int] = 0, 0
    uses_graphs: bool = False
