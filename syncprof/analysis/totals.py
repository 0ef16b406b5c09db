"""Running totals of a run. Timelines are folded in as they come, so memory does not grow with time.

Hits and host time are always exact. Where the GPU was not recorded, its figures are scaled from
the most recent windows: per hit for what a line launches, per second for what it waits.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from syncprof.stacks import Location, Stacks

Tables = defaultdict[str, defaultdict[Any, float]]

# Tables whose keys start with a stack, by how they scale. A wait and its shares scale alike,
# which is what conserves time.
PER_HIT = {
    "gpu", "gpu_bound", "kernel_time", "kernel_count", "communication", "exposed", "backward",
    "sync_count", "stepped_count", "operator_time", "operator_gpu", "operator_count",
}  # fmt: skip
PER_SECOND = {"blocked", "waited_on", "idle", "starving", "starving_stepped"}
WITH_WORK = {"busy", "range_gpu", "phase_gpu"}
DECAY = 0.25  # of older windows' weight in the sample, at each new one
BARE_SYNC_NS = 300_000  # a line with less host work than this for each of its waits is little but a wait
MAX_RANGE_NAMES = 500


def new_tables() -> Tables:
    return defaultdict(lambda: defaultdict(float))


class SyncKey(NamedTuple):
    location: Location | None
    kind: str
    file: str
    line: int

    @classmethod
    def of(cls, location: Location | None, kind: str, site: Any) -> SyncKey:
        if not site.file and location:
            return cls(location, kind, location.scope.file, location.line)
        return cls(location, kind, site.file, site.line)


class StepFigures(NamedTuple):
    recorded: float = 0
    blocked: float = 0
    gpu: float = 0
    computing: float = 0
    exposed: float = 0
    input_idle: float = 0
    stalled: float = 0

    def plus(self, other: StepFigures, times: float = 1) -> StepFigures:
        return StepFigures(*(mine + theirs * times for mine, theirs in zip(self, other)))


@dataclass
class Figures:
    """One timeline's sums, in nanoseconds."""

    span: int
    tables: Tables = field(default_factory=new_tables)
    launches: int = 0
    lost_launches: int = 0
    collectives: list[int] = field(default_factory=list)
    steps: dict[int, StepFigures] = field(default_factory=dict)  # the last one has not ended
    open_step_syncs: Counter[Any] = field(default_factory=Counter)
    backlog: Counter[Any] = field(default_factory=Counter)  # keyed like the table waited_on
    lead_in: StepFigures = StepFigures()  # before the first launch
    active: StepFigures = StepFigures()
    lead_out: StepFigures = StepFigures()  # after the last work


@dataclass
class HostTime:
    """By stack, without callees."""

    span: float = 0
    hits: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    wall: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: HostTime, times: float = 1) -> None:
        self.span += other.span * times
        for mine, theirs in ((self.hits, other.hits), (self.wall, other.wall)):
            for stack, value in theirs.items():
                mine[stack] += value * times


class Totals:
    def __init__(self, stacks: Stacks) -> None:
        self.stacks = stacks
        self.host = HostTime()
        self.tables = new_tables()
        self.mode_spans: Counter[str] = Counter()
        self.recorded_stacks: set[int] = set()
        self.unrecorded_span = self.span_before_cuda = 0.0
        self.launches = self.lost_launches = 0
        self.collectives: list[int] = []
        self.active, self._since_work = StepFigures(), StepFigures()
        self.stepped = StepFigures()
        self.steps: dict[int, StepFigures] = {}
        self.open_step = 0
        self.open_step_syncs: Counter[Any] = Counter()
        self._owed, self._window, self._sample = HostTime(), HostTime(), HostTime()
        self._sample_tables = new_tables()
        self._backlog: Counter[Any] = Counter()
        self._windows = 0
        self._has_gap = False

    def add_host(self, host: HostTime, gpu: str) -> None:
        """`gpu` is the mode that recorded this time, "unused" before CUDA starts, or "unrecorded"."""
        self.host.add(host)
        if gpu == "unrecorded":
            self._owed.add(host)
            self.unrecorded_span += host.span
            return
        if gpu == "unused":
            self.span_before_cuda += host.span
            self.recorded_stacks.update(host.wall)
            for stack, wall in host.wall.items():
                self.tables["idle"][stack,] += wall
        else:
            self._window.add(host)

    def lose_window(self) -> None:
        """Its records could not be read."""
        self._owed.add(self._window)
        self.unrecorded_span += self._window.span
        self._window = HostTime()

    def add_range(self, table: str, name: str, count: int, nanoseconds: int) -> None:
        if name in self.tables[f"{table}_count"] or len(self.tables[f"{table}_count"]) < MAX_RANGE_NAMES:
            self.tables[f"{table}_count"][name] += count
            self.tables[f"{table}_wall"][name] += nanoseconds

    def restart_steps(self) -> None:
        """A better source of steps has turned up."""
        self.stepped, self.steps, self.open_step, self.open_step_syncs = StepFigures(), {}, 0, Counter()
        for tables in (self.tables, self._sample_tables):
            tables.pop("stepped_count", None)
            tables.pop("starving_stepped", None)

    def add_figures(self, figures: Figures, mode: str, kept_steps: Container[int], is_sample: bool = False) -> None:
        self.mode_spans[mode] += figures.span
        self.recorded_stacks.update(self._window.wall)
        for name, table in figures.tables.items():
            for key, value in table.items():
                self.tables[name][key] += value
        self.launches += figures.launches
        self.lost_launches += figures.lost_launches
        if not self._has_gap:  # ranks are matched by position, which a gap would break
            self.collectives = (self.collectives + figures.collectives)[:4096]
        self._has_gap = self.unrecorded_span > 0
        self._add_activity(figures, kept_steps)
        if is_sample:
            self._add_to_sample(figures)
            self.settle()
        self._window = HostTime()

    def _add_activity(self, figures: Figures, kept_steps: Container[int]) -> None:
        self._since_work = self._since_work.plus(figures.lead_in)
        if figures.active.recorded:
            self.active = self.active.plus(figures.active).plus(self._since_work, bool(self.active.recorded))
            self._since_work = figures.lead_out
        if not figures.steps:
            return
        if max(figures.steps) != self.open_step:
            self.open_step, self.open_step_syncs = max(figures.steps), Counter()
        self.open_step_syncs.update(figures.open_step_syncs)
        self.stepped = self.stepped.plus(StepFigures(*map(sum, zip(*figures.steps.values()))))
        for step, row in figures.steps.items():
            if step in kept_steps or step == self.open_step:
                self.steps[step] = self.steps.get(step, StepFigures()).plus(row)
        self.steps = {n: row for n, row in self.steps.items() if n in kept_steps or n == self.open_step}

    def _add_to_sample(self, figures: Figures) -> None:
        # The first window holds the cold start, which says little about the rest of the run.
        weight = 1e-3 if self._windows == 1 else DECAY
        self._windows += 1
        self._backlog = Counter({key: value * weight for key, value in self._backlog.items()}) + figures.backlog
        older, self._sample = self._sample, self._window
        self._sample.add(older, weight)
        for table in self._sample_tables.values():
            for key in table:
                table[key] *= weight
        for name, table in figures.tables.items():
            for key, value in table.items():
                self._sample_tables[name][key] += value

    def settle(self) -> None:
        """Estimate the GPU figures of the unrecorded time. Lines that no window has seen stay owed."""
        owed, sample = self._owed, self._sample
        if not (owed.span or owed.wall) or not sample.span:
            return
        by_span = owed.span / sample.span
        seen = {stack for stack in owed.wall if sample.wall.get(stack, 0) > 1e-200}

        def factor(stack: int, per_hit: bool) -> float:
            stack = self.stacks.origins.get(stack, stack)
            if not stack:
                return by_span
            if stack not in seen:
                return 0.0
            # A line that runs once, for a long time, has no rate per hit.
            if per_hit and owed.hits.get(stack) and sample.hits.get(stack):
                return owed.hits[stack] / sample.hits[stack]
            return owed.wall[stack] / sample.wall[stack]

        gpu = self._sample_tables["gpu"]
        with_work = sum(value * factor(key[0], True) for key, value in gpu.items()) / (sum(gpu.values()) or 1)
        for name, table in self._sample_tables.items():
            for key, value in table.items():
                if name in PER_HIT or name in PER_SECOND:
                    self.tables[name][key] += value * factor(key[0], name in PER_HIT)
                else:
                    self.tables[name][key] += value * (with_work if name in WITH_WORK else by_span)
        self._lengthen_waits({stack for stack in seen if owed.hits.get(stack) and sample.hits.get(stack)})
        owed.span = 0
        for stack in seen:
            owed.hits.pop(stack, None)
            del owed.wall[stack]

    def _lengthen_waits(self, stacks: set[int]) -> None:
        """The host is quicker when nothing is recorded, so it comes to a sync sooner and waits for earlier work too.

        On a line that is little but a wait, the host's part is known per hit, and all the rest was waiting.
        """
        owed, sample = self._owed, self._sample
        blocked, count, backlog = (defaultdict[int, float](float) for _ in range(3))
        sampled = self._sample_tables
        for by_stack, table in (
            (blocked, sampled["blocked"]),
            (count, sampled["sync_count"]),
            (backlog, self._backlog),
        ):
            for key, value in table.items():
                by_stack[key[0]] += value
        for key, value in self._backlog.items():
            stack = key[0]
            if stack in stacks and 0 < (working := sample.wall[stack] - blocked[stack]) < BARE_SYNC_NS * count[stack]:
                growth = owed.wall[stack] / sample.wall[stack] - owed.hits[stack] / sample.hits[stack]
                more = max(working * growth, 0) * value / backlog[stack]
                self.tables["blocked"][key[:3]] += more
                self.tables["waited_on"][key] += more
