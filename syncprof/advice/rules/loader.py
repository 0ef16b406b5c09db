"""The GPU idles while a DataLoader makes a batch.

A loader is named only if it has most of the wait. Workers are not offered to one whose
epochs are over before workers could start.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from syncprof.advice.context import AdviceContext, is_editable, longest
from syncprof.advice.finding import Finding
from syncprof.analysis.observations import NOWHERE, ObservedLoader, Saving, SourceLine
from syncprof.model.text import counted, duration, percent
from syncprof.profile import LOADER_WORKER, Child, Profile

_SAMPLE_FUNCTIONS = "__getitem__", "__getitems__", "__iter__", "collate", "collate_fn"
MIN_SHARE_OF_SAMPLE = 0.2  # for a worker's line to be named
MIN_SHARE_OF_WAIT = 0.7  # for a loader to be named
WORKER_START_S = 0.05


@dataclass(frozen=True, kw_only=True)
class SlowLoader(Finding):
    code = "loader"

    idle_s: float
    num_workers: int | None  # None if it is not known which loader was waited for
    enough_workers: int = 0
    made_at: SourceLine = NOWHERE
    needs_persistence: bool = False  # or new workers would start for each epoch
    line_share: float | None = None  # of the idle time, where the line loads samples

    def _idling(self, context: AdviceContext) -> str:
        text = f"The GPU idles for {context.time(self.idle_s)} while a batch is loaded"
        if self.num_workers is not None:
            text += f" with num_workers={self.num_workers}"
        return text

    def evidence(self, context: AdviceContext) -> str:
        text = self._idling(context)
        if self.num_workers:
            text += ", whose own lines are not seen"
        elif self.line_share is not None:
            text += f", and this line is {self.line_share:.0%} of that"
        return f"{text}."

    def change(self, context: AdviceContext) -> str:
        if self.num_workers is None:
            return "Give the DataLoader more workers, or do less work for each sample."
        where = f" at {context.short(self.made_at)}" if self.made_at[1] else ""
        settings = [f"num_workers={self.enough_workers}"]
        if self.needs_persistence:
            settings.append("persistent_workers=True")
        for_trainer = ", ".join(f"dataloader_{setting}" for setting in settings)
        text = context.for_trainer(
            f"Set {', '.join(settings)}{where}",
            transformers=f"Pass TrainingArguments({for_trainer})",
        )
        cpus = context.profile.environment.get("cpus", "")
        if cpus.isdecimal() and self.enough_workers > int(cpus):
            text += f"; with {counted(int(cpus), 'core')}, that helps only if loading waits for I/O"
        return f"{text}."


@dataclass(frozen=True, kw_only=True)
class IdleWorkers(SlowLoader):
    """The workers keep up, so more of them would not help."""

    busy_share: float
    restarts: int | None  # how many were started, if that is more than the loaders have

    def evidence(self, context: AdviceContext) -> str:
        text = f"{self._idling(context)}, yet the workers are busy for only {percent(self.busy_share)} of their time"
        if self.restarts:
            text += f"; {self.restarts} were started"
        return f"{text}."

    def change(self, context: AdviceContext) -> str:
        if not self.restarts:
            return "Hand over less: fewer and smaller tensors in a batch, or cheap data from the main process."
        return context.for_trainer(
            "Pass persistent_workers=True to the DataLoader, or num_workers=0.",
            transformers="Pass TrainingArguments(dataloader_num_workers=0), or dataloader_persistent_workers=True.",
        )


class _WorkerLine(NamedTuple):
    place: SourceLine
    function: str
    text: str
    share: float  # of a sample


@dataclass(frozen=True, kw_only=True)
class SlowSamples(SlowLoader):
    sample_s: float
    hottest: _WorkerLine | None

    @property
    def _users_line(self) -> _WorkerLine | None:
        return (
            self.hottest if self.hottest and is_editable(self.hottest.place) else None
        )

    def source(self, context: AdviceContext) -> str:
        return self._users_line.text if self._users_line else super().source(context)

    def evidence(self, context: AdviceContext) -> str:
        text = f"{self._idling(context)}; a sample takes {duration(self.sample_s)}"
        line = self.hottest
        if not line:
            return f"{text}."
        if self._users_line:
            return f"{text}, and this line is {percent(line.share)} of it."
        return (
            f"{text}, {percent(line.share)} of it in {line.function}: {line.text[:60]}"
        )

    def change(self, context: AdviceContext) -> str:
        text = super().change(context)
        return f"{text} Or make this line cheaper." if self._users_line else text


def _enough_workers(context: AdviceContext, num_workers: int, idle_s: float) -> int:
    if num_workers:  # workers that cannot keep up are busy for the whole of a step
        loading_s = num_workers * context.span_s
    else:
        loading_s = max(context.observed.data_s, idle_s)
    other_work_s = max(context.span_s - idle_s, 0.02 * context.span_s)
    return max(math.ceil(1.1 * loading_s / other_work_s), num_workers + 1)


def _slow_loader(loaders: list[ObservedLoader]) -> ObservedLoader | None:
    """Return the one that is waited for, or else what they have in common."""
    if not loaders:
        return None
    slowest = max(loaders, key=lambda loader: loader.waited_s)
    total_s = sum(loader.waited_s for loader in loaders)
    if len(loaders) == 1 or slowest.waited_s > MIN_SHARE_OF_WAIT * total_s:
        return slowest
    if all(loader.num_workers == slowest.num_workers for loader in loaders):
        return slowest._replace(made_at=NOWHERE)
    return None


def find(context: AdviceContext) -> Iterator[Finding]:
    idle_s = context.budget["input"]
    if not idle_s:
        return
    idle_at = context.idle_at("input")
    place = longest(idle_at)
    function = context.function_at(place)
    line_share = None
    if function and function.name.endswith(_SAMPLE_FUNCTIONS):
        line_share = min(idle_at[place] / idle_s, 1)
    finding = SlowLoader(
        place=context.users_place(place),
        saving=Saving(0.6 * idle_s, context.best_saving_s(idle_s, place)),
        idle_s=idle_s,
        num_workers=None,
        line_share=line_share,
    )
    loader = _slow_loader(context.observed.loaders)
    if loader is None:
        yield finding
        return
    would_restart = not loader.num_workers and loader.epochs > 1
    if would_restart and loader.waited_s / loader.epochs < WORKER_START_S:
        return
    yield dataclasses.replace(
        finding,
        num_workers=loader.num_workers,
        enough_workers=_enough_workers(context, loader.num_workers, idle_s),
        made_at=loader.made_at,
        needs_persistence=would_restart,
    )


def _hottest_line(
    workers: Child, loading_s: float, profile: Profile
) -> _WorkerLine | None:
    context = AdviceContext(replace_fields(profile, functions=workers.functions))
    rows = [row for row in context.profile.all_lines() if row[0].name != "<module>"]
    if not rows:
        return None
    function, line = max(rows, key=lambda row: row[1].own_s)
    if line.own_s < MIN_SHARE_OF_SAMPLE * loading_s:
        return None
    place = function.file, line.line
    return _WorkerLine(
        place, function.name, context.text_at(place), min(line.own_s / loading_s, 1)
    )


def with_workers(finding: SlowLoader, profile: Profile) -> SlowLoader | None:
    """Return the finding with what the loader's workers recorded, if they did."""
    workers = next(
        (child for child in profile.children if child.role == LOADER_WORKER), None
    )
    if (
        not finding.num_workers
        or not workers
        or not workers.samples
        or not workers.loading_s
    ):
        return None
    facts = dict(vars(finding))
    if workers.keeps_up:
        were_restarted = workers.count > sum(
            loader.num_workers for loader in profile.loaders
        )
        if not were_restarted:
            facts["saving"] = Saving(finding.saving.least_s / 2, finding.saving.most_s)
        busy_share = workers.loading_s / (workers.wall_s or 1)
        return IdleWorkers(
            **facts,
            busy_share=busy_share,
            restarts=workers.count if were_restarted else None,
        )
    hottest = _hottest_line(workers, workers.loading_s, profile)
    if hottest and is_editable(hottest.place):
        facts["place"] = hottest.place
    return SlowSamples(
        **facts, sample_s=workers.loading_s / workers.samples, hottest=hottest
    )
