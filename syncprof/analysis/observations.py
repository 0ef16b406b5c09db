"""What the rules of the advice need to know beyond the profile.

All times are seconds of the loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from syncprof.model.timeline import Site
from syncprof.profile import Sync

SourceLine = tuple[str, int]  # a file and a line
NOWHERE: SourceLine = "", 0
SecondsByLine = dict[SourceLine, float]


class ObservedSync(NamedTuple):
    sync: Sync
    site: Site
    is_outside: bool  # of profiled code
    is_needed: bool = False  # the program cannot go on without its value


class ObservedLoader(NamedTuple):
    num_workers: int
    pin_memory: bool | None = None
    made_at: SourceLine = NOWHERE
    waited_s: float = 0  # in the whole run, roughly
    epochs: int = 0


class ObservedOptimizer(NamedTuple):
    name: str
    is_fused: bool | None  # None if it cannot be
    stepped_at: SourceLine


class Saving(NamedTuple):
    least_s: float
    most_s: float


@dataclass(frozen=True)
class Observations:
    syncs: list[ObservedSync] = field(default_factory=list)
    loaders: list[ObservedLoader] = field(default_factory=list)
    optimizers: list[ObservedOptimizer] = field(default_factory=list)
    # The GPU's idle time, by the budget's key.
    idle_at: dict[str, SecondsByLine] = field(default_factory=dict)
    # The GPU time that a change is about, and what the change would save, by its code.
    touched: dict[str, SecondsByLine] = field(default_factory=dict)
    savings: dict[str, Saving] = field(default_factory=dict)
    sources: Mapping[str, list[str]] = field(default_factory=dict)  # lines, by file
    all_syncs_s: float = 0  # saved by removing them all
    data_s: float = 0
    capability: tuple[int, int] = 0, 0
    uses_graphs: bool = False
