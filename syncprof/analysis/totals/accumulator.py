"""One recording's running totals, and its three periods: set-up, the loop and the tail.

The loop is made of the steps after warm-up. Without believable steps, it is the stretch
in which the same lines launch work again and again; failing that, all the launches; and
without a GPU, everything.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities.division import Division, Kind
from syncprof.analysis.activities.finder import ActivityFinder
from syncprof.analysis.activities.serving import SourceOf
from syncprof.analysis.activities.tally import Divided
from syncprof.analysis.activities.timing import Timer, kinds_on_path
from syncprof.analysis.hardware import Device
from syncprof.analysis.path.budget import caught_up, main_stream
from syncprof.analysis.path.retime import Unprofiled, without_overhead
from syncprof.analysis.roofline.operators import measure_sample
from syncprof.analysis.savings.line_removal import costliest_lines
from syncprof.analysis.savings.scenarios import find_savings
from syncprof.analysis.sums import (
    ActivitySums,
    Figures,
    HostTime,
)
from syncprof.analysis.totals.measure import measure
from syncprof.analysis.totals.periods import Periods, PeriodTotals
from syncprof.analysis.totals.steps import Batch, StepFigures
from syncprof.analysis.totals.warm_up import count_warm_up
from syncprof.analysis.totals.without_steps import end_of, repeated_work, start_up
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.steps import MARKED
from syncprof.model.timeline import Coverage, Steps, Table, Timeline, Work

MAX_COLLECTIVES = 4096
MANY_STEPS = 5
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
    untypical: Coverage | None = None  # slow steps, and what lies between steps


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


def _first_request_from(time: int, division: Division) -> int:
    """A server's loop begins with a whole request."""
    rounds = division.rounds
    starts = rounds.start[(rounds.kind == Kind.REQUEST) & (rounds.start >= time)]
    return int(starts.min()) if len(starts) else time


class Accumulator:
    def __init__(self, stacks: Stacks, source_of: SourceOf = lambda _: "") -> None:
        self.stacks = stacks
        self.division: Division | None = None  # the latest
        self.first_prefill = 0  # how long it took, which may be in the warm-up
        self._finder = ActivityFinder(stacks, source_of)
        self._timer = Timer()
        self._origin = 0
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
        duplicate._finder = self._finder.copy()
        duplicate._timer = copy.copy(self._timer)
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
        if count >= MANY_STEPS:  # so what came before them was set-up
            total = self._work_in_steps + self._work_since_step
        return (
            self._work_in_steps > 0 and self._work_in_steps >= BELIEVABLE_SHARE * total
        )

    def _loop_by_steps(
        self,
        timeline: Timeline,
        series: Series,
        batch: Batch,
        steps: StepFigures,
        division: Division,
    ) -> _Loop:
        if self.basis != Basis.STEPS:
            self._rest_on(Basis.STEPS)
        first = 0  # of the batch's rows that is in the loop
        if self._began is None:
            starts_clean = series.starts_clean and batch.edges[0] >= timeline.start
            first = count_warm_up(timeline, batch, division, starts_clean=starts_clean)
            if first < len(batch.edges) and len(batch.host):
                self._began = int(batch.edges[first])
                self.warm_up = int(batch.numbers[first])

        is_slow = np.zeros(len(batch.host), bool)
        # Between two passes of these lies the wait for a request, or a new prompt.
        if division.usual not in (Kind.REQUEST, Kind.DECODE):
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
        if self.basis == Basis.EVERYTHING:
            is_own &= ~start_up(timeline)
        is_repeated = is_own & repeated_work(timeline)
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
        return _Loop(end_of(timeline, work))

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

    def _divide(self, timeline: Timeline, series: Series | None) -> Division:
        if not series:
            return self._finder.divide(timeline, Steps.of(), 0, has_marked_steps=False)
        steps = self._steps_for(series)
        edges = steps.edges_of(series.steps)
        return self._finder.divide(
            timeline,
            Steps(edges[:-1], edges[1:], series.steps.count),
            steps.count + int(series.steps.count.sum()),
            has_marked_steps=series.source in ("trainer", "explicit"),
        )

    def _with_last_rounds(
        self, loop: _Loop, timeline: Timeline, division: Division
    ) -> _Loop:
        """Let the loop go on to the end of the last request, evaluation or rollout.

        A last checkpoint is part of it only if there were others.
        """
        if self._began is None:
            return loop
        segments = division.segments(timeline.end)
        segments = segments.take(segments.end > self._began)
        kinds = [Kind.REQUEST, Kind.EVALUATION, Kind.ROLLOUT]
        if np.count_nonzero(segments.kind == Kind.CHECKPOINT) > 1:
            kinds.append(Kind.CHECKPOINT)
        later = segments.take(np.isin(segments.kind, kinds) & (segments.end > loop.end))
        filled = np.cumsum(later.end - np.maximum(later.start, loop.end))
        is_close = (2 * filled >= later.end - loop.end) | (later.kind == Kind.REQUEST)
        end = int(later.end[is_close].max(initial=loop.end))
        untypical = Coverage.of(
            loop.untypical or Table.of(),
            division.coverage([Kind.EVALUATION, Kind.CHECKPOINT], timeline.end),
            Table.of(start=[loop.end], end=end),
        )
        return _Loop(end, untypical)

    def _add_steps(
        self, timeline: Timeline, series: Series, division: Division
    ) -> tuple[Timeline, _Loop | None]:
        """Return the timeline with its steps, and the loop if they make one."""
        steps = self._steps_for(series)
        batch = steps.add(timeline, series.steps, division.inputs_of_steps)
        if (series.steps.count == 1).all():
            timeline = replace(
                timeline, step_edges=batch.edges, first_step=int(batch.numbers[0])
            )
        work = timeline.work.take(timeline.launched_here)
        self._count_work_in_steps(work, series, batch)
        if not self._are_steps_believable(work, series, steps.count):
            return timeline, None
        return timeline, self._loop_by_steps(timeline, series, batch, steps, division)

    def add(self, timeline: Timeline, series: Series | None) -> Timeline:
        """Add a timeline to the totals, and return it with its steps."""
        earlier_beginning = self._began
        if not self.division:
            self._origin = timeline.start
        division = self._divide(timeline, series)
        self.division = division
        loop = None
        if series:
            timeline, loop = self._add_steps(timeline, series, division)
        loop = loop or self._loop_by_work(timeline)
        if self._began is not None and self._began != earlier_beginning:
            self._began = _first_request_from(self._began, division)
        loop = self._with_last_rounds(loop, timeline, division)

        begins_here = self._began != earlier_beginning
        start = timeline.end
        if self._began is not None:
            start = min(max(self._began, timeline.start), timeline.end)
            if begins_here or self._gpu_began is None:
                work = timeline.work.take(main_stream(timeline.work))
                self._gpu_began = int(caught_up(work, np.array([start]))[0])
        self.whole.sample.add(measure_sample(timeline, self.stacks))
        self._add_periods(timeline, division, start, loop, loop_begins=begins_here)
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

    def _periods_of(
        self, timeline: Timeline, division: Division, loop: _Loop
    ) -> Periods:
        on_path = self._finder.for_the_path(timeline, division)
        unprofiled = without_overhead(on_path, self.stacks)
        rounds = self._timer.time(division, unprofiled, timeline.start, timeline.end)
        prefills = rounds.time[rounds.kind == Kind.PREFILL]
        if len(prefills) and not self.first_prefill:
            self.first_prefill = int(prefills[0])
        main = self.loop.activities.get(division.usual, ActivitySums())
        is_whole_run = self.basis == Basis.EVERYTHING
        return Periods(
            stacks=self.stacks,
            unprofiled=unprofiled,
            divided=Divided(division, kinds_on_path(division, unprofiled), rounds),
            origin=self._origin,
            loop_began=self._began or 0,
            gpu_began=timeline.start if is_whole_run else self._gpu_began or 0,
            untypical=loop.untypical,
            without_imports=self.basis != Basis.STEPS,
            earlier_lengths=main.by_length,
        )

    def _add_periods(
        self,
        timeline: Timeline,
        division: Division,
        loop_start: int,
        loop: _Loop,
        *,
        loop_begins: bool,
    ) -> None:
        loop_end = max(loop.end, loop_start)
        periods = self._periods_of(timeline, division, loop)
        unprofiled = periods.unprofiled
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
            in_loop = periods.totals_of(piece, max(since, start), end)
            self.queued = periods.queue_after(piece, since)
        if loop_end < timeline.end or end < unprofiled.end:
            piece = timeline.between(loop_end, timeline.end)
            in_tail = periods.totals_of(
                piece, max(since, end), max(unprofiled.end, end)
            )

        paces = self.loop.pace, in_loop.pace, self.queued.pace
        lines = costliest_lines(
            paces, timeline.work.stack, self.whole.sample, self.stacks
        )
        in_set_up, in_loop.figures.savings, in_tail.figures.savings = find_savings(
            periods.for_replay(), self.stacks, cuts, self.device, lines
        )

        self.whole.savings.add(in_set_up)
        if timeline.start < loop_start:
            piece = timeline.between(timeline.start, loop_start)
            self.whole.add(measure(piece, self.stacks, loop.untypical))
        if loop_begins:
            self.set_up = self.whole.logged()
        self.whole.add(in_loop.figures).add(in_tail.figures)
        if loop_start < loop_end:
            # The loop has gone on, so what seemed to be the tail was part of it.
            self.loop.add(self.tail).add(in_loop)
            self.tail = PeriodTotals()
        self.tail.add(in_tail)
