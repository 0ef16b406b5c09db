"""What the program has told about itself, beside its records. Each `on_` method takes the message of that name."""

from __future__ import annotations

from typing import Any

from syncprof.analysis.hardware import Device

MOST_COMPILES = MOST_STARTED = 10_000
Place = tuple[int, int]  # a code id and a line


class Facts:
    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        self.rank = 0
        self.world_size = 1
        self.id_of_ranks = ""
        self.has_subgroups = False
        self.unmeasured_device = ""  # such as "mps"
        self.loaders: dict[
            tuple[int, bool], tuple[str, int]
        ] = {}  # (workers, pinning): where it was made
        self.optimizers: list[tuple[str, bool | None, str, int]] = []
        self.memory: tuple[dict[Place, int], dict[Place, int], Any] | None = None
        self.dropped_ns = 0
        self.device = Device()
        self.cells: dict[str, str] = {}  # file: what tracebacks call it
        self.matched: set[str] = set()  # patterns of -p
        self.started: dict[int, str] = {}  # Pythons that ought to be heard from
        self.compiles: list[tuple[str, int, str, float]] = []
        self.graph_breaks: list[tuple[str, int, str]] = []

    def on_facts(self, environment: dict[str, str]) -> None:
        self.environment = environment

    def on_rank(self, rank: int, world_size: int, id_of_ranks: str) -> None:
        self.rank = rank
        self.world_size = world_size
        self.id_of_ranks = id_of_ranks

    def on_subgroups(self) -> None:
        self.has_subgroups = True

    def on_unmeasured_device(self, kind: str) -> None:
        self.unmeasured_device = kind

    def on_cell(self, file: str, name: str) -> None:
        self.cells[file] = name

    def on_matched(self, pattern: str) -> None:
        self.matched.add(pattern)

    def on_started(self, pid: int, name: str) -> None:
        if len(self.started) < MOST_STARTED:
            self.started[pid] = name

    def on_device(self, *properties: Any) -> None:
        self.device = Device(*properties)

    def on_compiled(
        self,
        compiles: list[tuple[str, int, str, float]],
        breaks: list[tuple[str, int, str]],
    ) -> None:
        self.compiles, self.graph_breaks = (
            [*self.compiles, *compiles][:MOST_COMPILES],
            [*self.graph_breaks, *breaks][:MOST_COMPILES],
        )

    def on_loader(self, workers: int, pins: bool, file: str, line: int) -> None:
        is_known = any(known[0] == workers for known in self.loaders)
        if file or not is_known:
            self.loaders[workers, pins] = file, line

    def on_optimizer(
        self, name: str, is_fused: bool | None, file: str, line: int
    ) -> None:
        self.optimizers.append((name, is_fused, file, line))

    def on_memory(
        self, kept: dict[Place, int], peaks: dict[Place, int], out_of_memory: Any
    ) -> None:
        self.memory = kept, peaks, out_of_memory
