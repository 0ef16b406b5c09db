"""What a reader takes from a trace, before any of it is attributed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from syncprof.analysis.hardware import Device
from syncprof.model.timeline import Calls, Ints, Names, Operators, Ranges, Table, Work


@dataclass
class Frames(Ranges):
    """Python calls, or operators that carry their Python stack."""

    origin: Ints  # the name of the call site, or of the whole stack


@dataclass
class RawTrace:
    path: str
    names: Names = field(default_factory=Names)
    calls: Calls = field(default_factory=Calls.of)
    work: Work = field(default_factory=Work.of)
    operators: Operators = field(default_factory=Operators.of)
    annotations: Ranges = field(default_factory=Ranges.of)
    frames: Frames = field(default_factory=Frames.of)
    stacked: Frames = field(default_factory=Frames.of)
    phases: Ranges = field(default_factory=Ranges.of)  # only our own exports have them
    callbacks: Ranges = field(default_factory=Ranges.of)  # and these
    loading: Ranges = field(default_factory=Ranges.of)  # of GPU code
    shapes: list[Any] = field(default_factory=list)
    processes: dict[int, str] = field(default_factory=dict)  # of each thread
    device: Device = field(default_factory=Device)
    is_ours: bool = False
    is_torch: bool = True
    rank: int | None = None
    world_size: int | None = None
    has_subgroups: bool = False  # process groups of fewer than all ranks
    environment: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)

    @property
    def main_tables(self) -> list[Table]:
        """A trace with no row in any of these is empty."""
        return [self.calls, self.work, self.operators, self.annotations, self.frames]
