"""One recording's running totals, and its three periods: set-up, the loop and the tail.

The loop is made of the steps after warm-up. Without believable steps, it is the stretch
in which the same lines launch work again and again; failing that, all the launches; and
without a GPU, everything.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.path.retime import Unprofiled, without_overhead
from syncprof.analysis.roofline.operators import measure_sample
from syncprof.analysis.savings.line_removal import costliest_lines
from syncprof.analysis.savings.scenarios import find_savings
from syncprof.analysis.sums import (
    Account,
    Figures,
    HostTime,
    Pace,
    Sums,
    number,
)
from syncprof.analysis.totals.account import account_of, account_of_queue
from syncprof.analysis.totals.budget import caught_up, main_stream
from syncprof.analysis.totals.measure import measure
from syncprof.analysis.totals.pace import pace_of, pace_of_queue
from syncprof.analysis.totals.steps import Batch, StepFigures, count_warm_up
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.steps import MARKED
from syncprof.model.timeline import Coverage, Mask, Steps, Timeline, Work

MAX_COLLECTIVES = 4096
REPEATS = 3
BELIEVABLE_SHARE = 0.3  # of the GPU's work, that must lie in steps that nobody marked


class Basis(IntEnum):
    """What the loop's bounds rest on, the best last."""

    EVERYTHING = auto()
    LAUNCHES = auto()
    REPEATED_LAUNCHES = auto()
    STEPS = auto()


class _Loop(NamedTuple):
    """The loop's part in one timeline."""

    end: int
    slow_steps: Coverage | None = None


class SlowestStep(NamedTuple):
    length: int
    number: int
    timeline: Timeline


class Series(NamedTuple):
    """The steps that end in a timeline."""

    key: object
    source: str
    start: int  # of the first step of all
    starts_clean: bool  # that step holds no set-up
    first_number: int
    steps: Steps


@dataclass
class PeriodTotals(Sums):
    figures: Figures = field(default_factory=Figures)
    account: Account = field(default_factory=Account)
    pace: Pace = field(default_factory=Pace)
    blind_pace: Pace = field(default_factory=Pace)  # while nothing recorded the GPU
    steps: float = number()
    typical_steps: float = number()


def _repeated(timeline: Timeline) -> Mask:
    """Return the work of stacks that launch on several separate visits."""
    work = timeline.work
    visit = np.zeros(len(work), np.int64)
    for thread, rows in tl.groups(work.thread).items():
        if thread in timeline.lines:
            times = timeline.lines[thread].times
            visit[rows] = np.searchsorted(times, work.launched[rows], side="right")
    stacks_of_visits = np.unique(work.stack << 32 | visit) >> 32
    stacks, visits = np.unique(stacks_of_visits, return_counts=True)
    return np.isin(work.stack, stacks[(visits >= REPEATS) & (stacks != 0)])


class Accumulator:
    def __init__(self, stacks: Stacks) -> None:
        self.stacks = stacks
        self.device = Device()
        self.whole = Figures()
        self.set_up = HostTime()
        self.loop = PeriodTotals()
        self.tail = PeriodTotals()
        self.queued = PeriodTotals()  # at the loop's end
        self.slowest: SlowestStep | None = None
        self.steps: StepFigures | None = None
        self.warm_up = 0
        self.collectives: list[int] = []
        self.basis = Basis.EVERYTHING
        self._key: object = None
        self._began: int | None = None  # the loop, for the CPU
        self._gpu_began: int | None = 0  # None until the next timeline tells
        self._work_in_steps = 0.0
        self._work_since_step = 0.0

    def copy(self) -> Accumulator:
        duplicate = copy.copy(self)
        duplicate.whole = self.whole.copy()
        duplicate.loop = self.loop.copy()
        duplicate.tail = self.tail.copy()
        duplicate.steps = self.steps and self.steps.copy()
        return duplicate

    def resume(self, time: int) -> None:
        """Go on after time that was left out, such as a schedule's waiting steps.

        What was queued before it stands.
        """
        self.loop.add(self.queued)
        self.queued = PeriodTotals()
        self.tail = PeriodTotals()
        self._gpu_began = 0 if self._began is None else None
        if self.steps:
            self.steps.resume(time)

    def _rest_on(self, basis: Basis) -> None:
        self.basis = basis
        self._began = None
        self.slowest = None
        self.loop = PeriodTotals()
        self.tail = PeriodTotals()
        self.queued = PeriodTotals()

    def _count_work_in_steps(self, work: Work, series: Series, batch: Batch) -> None:
        is_in_steps = work.launched < batch.edges[-1]
        if len(batch.host):
            in_these = int(
                work.length[is_in_steps & (work.launched >= series.start)].sum()
            )
            self._work_in_steps += self._work_since_step + in_these
            self._work_since_step = 0
        self._work_since_step += int(work.length[~is_in_steps].sum())

    def _are_steps_believable(self, work: Work, series: Series, count: int) -> bool:
        is_marked = series.source in MARKED
        min_count = 1 if is_marked and series.starts_clean else 2
        if count < min_count:
            return False
        total = sum(self.whole.gpu.values()) + int(work.length.sum())
        if is_marked or not total:
            return series.source != "calls"
        return self._work_in_steps >= BELIEVABLE_SHARE * total

    def _loop_by_steps(
        self, timeline: Timeline, series: Series, batch: Batch, steps: StepFigures
    ) -> _Loop:
        if self.basis != Basis.STEPS:
            self._rest_on(Basis.STEPS)
        first = 0  # of the batch's rows that is in the loop
        if self._began is None:
            starts_clean = series.starts_clean and batch.edges[0] >= timeline.start
            first = count_warm_up(timeline, batch, starts_clean=starts_clean)
            if first < len(batch.edges) and len(batch.host):
                self._began = int(batch.edges[first])
                self.warm_up = int(batch.numbers[first])

        is_slow = steps.find_slow(timeline, batch, first)
        self._keep_slowest(timeline, batch, first)
        counts = series.steps.count[first:]
        self.loop.steps += int(counts.sum())
        self.loop.typical_steps += int(counts[~is_slow[first:]].sum())
        if is_slow[:1].any():  # it may have begun in an earlier timeline
            self.tail.figures.typical_count.clear()
        end = int(batch.edges[-1]) if len(batch.host) else timeline.start
        return _Loop(end, Coverage(batch.edges[:-1][is_slow], batch.edges[1:][is_slow]))

    def _keep_slowest(self, timeline: Timeline, batch: Batch, first: int) -> None:
        """Keep the timeline of the loop's slowest step, so that it can be drawn."""
        is_whole = batch.edges[first:-1] >= timeline.start
        if not len(timeline.step_edges) or not is_whole.any():
            return
        row = first + int(np.argmax(np.where(is_whole, batch.pace[first:], -1)))
        if not self.slowest or batch.pace[row] > self.slowest.length:
            self.slowest = SlowestStep(
                int(batch.pace[row]), int(batch.numbers[row]), timeline
            )

    def _loop_by_work(self, timeline: Timeline) -> _Loop:
        work = timeline.work
        is_own = timeline.launched_here
        is_repeated = is_own & _repeated(timeline)
        if (
            is_repeated.any()
            and 2 * work.length[is_repeated].sum() >= work.length[is_own].sum()
        ):
            basis = Basis.REPEATED_LAUNCHES
        elif is_own.any():
            basis = Basis.LAUNCHES
        else:
            basis = Basis.EVERYTHING
        if basis > self.basis or self.basis == Basis.STEPS:
            self._rest_on(basis)

        if self.basis == Basis.EVERYTHING:
            if self._began is None:
                self._began = timeline.start
            return _Loop(timeline.end)
        work = work.take(
            is_repeated if self.basis == Basis.REPEATED_LAUNCHES else is_own
        )
        if not len(work):
            return _Loop(timeline.start)
        if self._began is None:
            self._began = int(work.launched.min())
        # The first wait for the last of that work still belongs to it.
        last_launch = int(work.launched.max())
        waits = timeline.waits
        closing = waits.returned[
            (waits.called >= last_launch) & (waits.start < work.end.max())
        ]
        end = int(closing.min()) if len(closing) else last_launch + 1
        return _Loop(min(end, timeline.end))

    def _steps_for(self, series: Series) -> StepFigures:
        """Return the steps so far, which begin anew when better ones have turned up."""
        if self.steps is None or series.key != self._key:
            self._key = series.key
            self.steps = StepFigures(series.start, series.first_number)
            self.warm_up = 0
            self._work_in_steps = 0
            self._work_since_step = 0
            if self.basis == Basis.STEPS:
                self._rest_on(Basis.EVERYTHING)
        return self.steps

    def _add_steps(
        self, timeline: Timeline, series: Series
    ) -> tuple[Timeline, _Loop | None]:
        """Return the timeline with its steps, and the loop if they make one."""
        steps = self._steps_for(series)
        batch = steps.add(timeline, series.steps)
        if (series.steps.count == 1).all():
            timeline = replace(
                timeline, step_edges=batch.edges, first_step=int(batch.numbers[0])
            )
        work = timeline.work.take(timeline.launched_here)
        self._count_work_in_steps(work, series, batch)
        if not self._are_steps_believable(work, series, steps.count):
            return timeline, None
        return timeline, self._loop_by_steps(timeline, series, batch, steps)

    def add(self, timeline: Timeline, series: Series | None) -> Timeline:
        """Add a timeline to the totals, and return it with its steps."""
        earlier_beginning = self._began
        loop = None
        if series:
            timeline, loop = self._add_steps(timeline, series)
        loop = loop or self._loop_by_work(timeline)

        begins_here = self._began != earlier_beginning
        start = timeline.end
        if self._began is not None:
            start = min(max(self._began, timeline.start), timeline.end)
            if begins_here or self._gpu_began is None:
                work = timeline.work.take(main_stream(timeline.work))
                self._gpu_began = int(caught_up(work, np.array([start]))[0])
        self.whole.sample.add(measure_sample(timeline, self.stacks))
        self._add_periods(timeline, start, loop, loop_begins=begins_here)
        self._add_collectives(timeline)
        return timeline

    def _add_collectives(self, timeline: Timeline) -> None:
        if self.whole.unrecorded.span:
            return  # ranks are matched by position, which a gap would break
        work = timeline.work.take(
            timeline.launched_here & (timeline.work.kind == tl.COLLECTIVE)
        )
        lengths = work.length[np.argsort(work.launched, kind="stable")]
        self.collectives = (self.collectives + lengths.tolist())[:MAX_COLLECTIVES]

    def _gpu_since(
        self, unprofiled: Unprofiled, loop_start: int, *, loop_begins: bool
    ) -> int:
        """Return from when the unprofiled GPU works for the loop."""
        if self.basis == Basis.EVERYTHING:
            return unprofiled.timeline.start
        if not loop_begins:
            return unprofiled.time_of(
                max(self._gpu_began or 0, unprofiled.timeline.start)
            )
        work = unprofiled.timeline.work
        start = unprofiled.clock(np.array([loop_start]))
        return int(caught_up(work.take(main_stream(work)), start)[0])

    def _period(
        self,
        piece: Timeline,
        unprofiled: Unprofiled,
        since: int,
        until: int,
        slow_steps: Coverage | None,
    ) -> PeriodTotals:
        """Add up a piece of a timeline.

        `since` and `until` bound it on the unprofiled clock.
        """
        without_imports = self.basis != Basis.STEPS
        recorded_since = (
            piece.start if self.basis == Basis.EVERYTHING else self._gpu_began or 0
        )
        account = account_of(
            piece, self.stacks, recorded_since, without_imports=without_imports
        )
        pace = pace_of(unprofiled, since, until, without_imports=without_imports)
        pace.recorded_span = account.span
        before, after = unprofiled.overhead.at(np.array([piece.start, piece.end]))
        pace.cpu_overhead = float(after - before)
        figures = measure(piece, self.stacks, slow_steps)
        if piece.mode == tl.UNRECORDED:
            return PeriodTotals(figures, account, blind_pace=pace)
        return PeriodTotals(figures, account, pace)

    def _queue_after(
        self, piece: Timeline, unprofiled: Unprofiled, since: int
    ) -> PeriodTotals:
        began = self._began or 0
        account = account_of_queue(piece, self._gpu_began or 0, began)
        pace = pace_of_queue(
            unprofiled, since, unprofiled.time_of(began), unprofiled.time_of(piece.end)
        )
        pace.recorded_span = account.span
        return PeriodTotals(account=account, pace=pace)

    def _add_periods(
        self, timeline: Timeline, loop_start: int, loop: _Loop, *, loop_begins: bool
    ) -> None:
        loop_end = max(loop.end, loop_start)
        unprofiled = without_overhead(timeline, self.stacks)
        times = unprofiled.clock(
            np.array([timeline.start, loop_start, loop_end, timeline.end])
        )
        cuts = np.maximum.accumulate(times).tolist()
        _, start, end, _ = cuts
        since = self._gpu_since(unprofiled, loop_start, loop_begins=loop_begins)

        in_loop = PeriodTotals()
        in_tail = PeriodTotals()
        if loop_start < loop_end:
            piece = timeline.between(loop_start, loop_end)
            in_loop = self._period(
                piece, unprofiled, max(since, start), end, loop.slow_steps
            )
            self.queued = self._queue_after(piece, unprofiled, since)
        if loop_end < timeline.end or end < unprofiled.end:
            piece = timeline.between(loop_end, timeline.end)
            in_tail = self._period(
                piece,
                unprofiled,
                max(since, end),
                max(unprofiled.end, end),
                loop.slow_steps,
            )

        paces = self.loop.pace, in_loop.pace, self.queued.pace
        lines = costliest_lines(
            paces, timeline.work.stack, self.whole.sample, self.stacks
        )
        in_set_up, in_loop.figures.savings, in_tail.figures.savings = find_savings(
            unprofiled, self.stacks, cuts, self.device, lines
        )

        self.whole.savings.add(in_set_up)
        if timeline.start < loop_start:
            piece = timeline.between(timeline.start, loop_start)
            self.whole.add(measure(piece, self.stacks, loop.slow_steps))
        if loop_begins:
            self.set_up = self.whole.logged()
        self.whole.add(in_loop.figures).add(in_tail.figures)
        if loop_start < loop_end:
            # The loop has gone on, so what seemed to be the tail was part of it.
            self.loop.add(self.tail).add(in_loop)
            self.tail = PeriodTotals()
        self.tail.add(in_tail)
