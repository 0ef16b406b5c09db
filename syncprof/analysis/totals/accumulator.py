"""One recording's running totals, and its three periods: set-up, the loop and the tail.

The loop is made of the steps after warm-up. Without believable steps, it is the stretch in which the
same lines launch work again and again; failing that, all the launches; and without a GPU, everything.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.roofline.operators import measure_sample
from syncprof.analysis.savings.kernel_changes import Changes
from syncprof.analysis.savings.scenarios import find_savings
from syncprof.analysis.sums import Account, Figures, HostTime, Sums, number
from syncprof.analysis.totals.budget import (
    account_of,
    account_of_queue,
    caught_up,
    main_stream,
)
from syncprof.analysis.totals.measure import measure
from syncprof.analysis.totals.steps import Batch, StepFigures, count_warm_up
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.steps import MARKED
from syncprof.model.timeline import NONE, Coverage, Mask, Steps, Timeline

MAX_COLLECTIVES = 4096
REPEATS = 3
BELIEVABLE_SHARE = 0.3  # of the GPU's work, that must lie in steps that nobody marked
EVERYTHING, LAUNCHES, REPEATED_LAUNCHES, STEPS = range(
    4
)  # what the loop rests on, the best last


class Series(NamedTuple):
    """The steps that end in a timeline."""

    key: object
    source: str
    start: int  # of the first step of all
    starts_clean: bool  # that step holds no set-up
    first_number: int
    steps: Steps


@dataclass
class Period(Sums):
    figures: Figures = field(default_factory=Figures)
    account: Account = field(default_factory=Account)
    steps: float = number()
    typical_steps: float = number()


def _repeated(timeline: Timeline) -> Mask:
    """The work of stacks that launch on several separate visits."""
    work, visit = timeline.work, np.zeros(len(timeline.work), np.int64)
    for thread, rows in tl.groups(work.thread).items():
        if thread in timeline.lines:
            visit[rows] = np.searchsorted(
                timeline.lines[thread].times, work.launched[rows], side="right"
            )
    stacks, visits = np.unique(
        np.unique(work.stack << 32 | visit) >> 32, return_counts=True
    )
    return np.isin(work.stack, stacks[(visits >= REPEATS) & (stacks != 0)])


class Accumulator:
    def __init__(self, stacks: Stacks) -> None:
        self.stacks, self.device = stacks, Device()
        self.whole = Figures()
        self.set_up = HostTime()
        self.loop, self.tail = Period(), Period()
        self.queued = Account()  # at the loop's end
        self.steps: StepFigures | None = None
        self.warm_up = 0
        self.collectives: list[int] = []
        self.basis = EVERYTHING
        self._key: object = None
        self._began: int | None = None  # the loop, for the host
        self._since = 0  # and for the GPU
        self._work_in_steps = self._work_since_step = 0.0

    def copy(self) -> Accumulator:
        duplicate = copy.copy(self)
        duplicate.whole, duplicate.loop, duplicate.tail = (
            self.whole.copy(),
            self.loop.copy(),
            self.tail.copy(),
        )
        duplicate.steps = self.steps and self.steps.copy()
        return duplicate

    def resume(self, time: int) -> None:
        """After time that was left out, such as a schedule's waiting steps. What was queued before it stands."""
        self.loop.account.add(self.queued)
        self.queued, self.tail = Account(), Period()
        self._since = NONE if self._began is not None else 0
        if self.steps:
            self.steps.resume(time)

    def _rest_on(self, basis: int) -> None:
        self.basis, self._began = basis, None
        self.loop, self.tail, self.queued = Period(), Period(), Account()

    def _believes(self, timeline: Timeline, series: Series, batch: Batch) -> bool:
        assert self.steps
        work = timeline.work.take(timeline.launched_here)
        length, is_stepped = work.length, work.launched < batch.edges[-1]
        if len(batch.host):
            self._work_in_steps += self._work_since_step + int(
                length[is_stepped & (work.launched >= series.start)].sum()
            )
            self._work_since_step = 0
        self._work_since_step += int(length[~is_stepped].sum())
        if self.steps.count < (
            1 if series.starts_clean and series.source in MARKED else 2
        ):
            return False
        total = sum(self.whole.gpu.values()) + int(length.sum())
        if series.source in MARKED or not total:
            return series.source != "calls"
        return self._work_in_steps >= BELIEVABLE_SHARE * total

    def _bounds_by_steps(
        self, timeline: Timeline, series: Series, batch: Batch
    ) -> tuple[int, int]:
        """The first of the batch's rows that is in the loop, and where the loop reaches."""
        if self.basis != STEPS:
            self._rest_on(STEPS)
        first = 0
        if self._began is None:
            first = count_warm_up(
                timeline,
                batch,
                series.starts_clean and batch.edges[0] >= timeline.start,
            )
            if first < len(batch.edges) and len(batch.host):
                self._began, self.warm_up = (
                    int(batch.edges[first]),
                    int(batch.numbers[first]),
                )
        return first, int(batch.edges[-1]) if len(batch.host) else timeline.start

    def _bounds_by_work(self, timeline: Timeline) -> int:
        """Where the loop reaches."""
        work, waits, is_own = timeline.work, timeline.waits, timeline.launched_here
        is_repeated, length = is_own & _repeated(timeline), work.length
        is_mostly_repeated = (
            is_repeated.any() and 2 * length[is_repeated].sum() >= length[is_own].sum()
        )
        basis = (
            REPEATED_LAUNCHES
            if is_mostly_repeated
            else LAUNCHES
            if is_own.any()
            else EVERYTHING
        )
        if basis > self.basis or self.basis == STEPS:
            self._rest_on(basis)
        is_chosen = is_repeated if self.basis == REPEATED_LAUNCHES else is_own
        if self.basis == EVERYTHING:
            self._began = timeline.start if self._began is None else self._began
            return timeline.end
        if not is_chosen.any():
            return timeline.start
        self._began = (
            int(work.launched[is_chosen].min()) if self._began is None else self._began
        )
        last = int(work.launched[is_chosen].max()) + 1
        # The first wait for the last of that work still belongs to it.
        closing = waits.returned[
            (waits.called >= last - 1) & (waits.start < work.end[is_chosen].max())
        ]
        return min(int(closing.min()) if len(closing) else last, timeline.end)

    def add(self, timeline: Timeline, series: Series | None) -> Timeline:
        """Returns the timeline with its steps."""
        batch, slow, first, had_begun = None, None, 0, self._began
        if series:
            if series.key != self._key:
                self._key, self.steps, self.warm_up = (
                    series.key,
                    StepFigures(series.start, series.first_number),
                    0,
                )
                self._work_in_steps = self._work_since_step = 0
                if self.basis == STEPS:
                    self._rest_on(EVERYTHING)
            assert self.steps
            batch = self.steps.add(timeline, series.steps)
            if (series.steps.count == 1).all():
                timeline = replace(
                    timeline, step_edges=batch.edges, first_step=int(batch.numbers[0])
                )
        if series and batch and self.steps and self._believes(timeline, series, batch):
            first, reach = self._bounds_by_steps(timeline, series, batch)
            is_slow = self.steps.find_slow(timeline, batch, first)
            slow, counts = (
                Coverage(batch.edges[:-1][is_slow], batch.edges[1:][is_slow]),
                series.steps.count[first:],
            )
            self.loop.steps += int(counts.sum())
            self.loop.typical_steps += int(counts[~is_slow[first:]].sum())
            if is_slow[:1].any():  # it may have begun in an earlier timeline
                self.tail.figures.typical_count.clear()
        else:
            reach = self._bounds_by_work(timeline)
        begin = (
            timeline.end
            if self._began is None
            else min(max(self._began, timeline.start), timeline.end)
        )
        if self._began is not None and (
            self._began != had_begun or self._since == NONE
        ):
            self._since = int(
                caught_up(
                    timeline.work.take(main_stream(timeline.work)), np.array([begin])
                )[0]
            )
        self._file(
            timeline,
            [timeline.start, begin, max(reach, begin), timeline.end],
            slow,
            self._began != had_begun,
        )
        self.whole.sample.add(measure_sample(timeline, self.stacks))
        if (
            not self.whole.unrecorded.span
        ):  # ranks are matched by position, which a gap would break
            work = timeline.work.take(
                timeline.launched_here & (timeline.work.kind == tl.COLLECTIVE)
            )
            lengths = work.length[np.argsort(work.launched, kind="stable")]
            self.collectives = (self.collectives + lengths.tolist())[:MAX_COLLECTIVES]
        return timeline

    def _file(
        self,
        timeline: Timeline,
        cuts: list[int],
        slow: Coverage | None,
        loop_begins: bool,
    ) -> None:
        savings = find_savings(timeline, self.stacks, cuts, Changes(self.device))
        self.whole.savings.add(savings[0])
        for period, (start, end) in enumerate(zip(cuts, cuts[1:])):
            if period == 1 and loop_begins:
                self.set_up = self.whole.logged()
            if start >= end:
                continue
            piece = timeline.between(start, end)
            figures = measure(piece, self.stacks, slow)
            if period:
                figures.savings = savings[period]
                since = self._since if self.basis != EVERYTHING else start
                self.tail.add(
                    Period(
                        figures,
                        account_of(piece, self.stacks, since, self.basis != STEPS),
                    )
                )
            self.whole.add(figures)
            if period == 1:  # so what seemed to be the tail was not
                self.loop.add(self.tail)
                self.tail, self.queued = (
                    Period(),
                    account_of_queue(piece, self._since, self._began or 0),
                )
