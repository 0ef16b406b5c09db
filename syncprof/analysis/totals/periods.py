"""Adds up the parts of one timeline that lie in the loop and in the tail."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities import tally
from syncprof.analysis.activities.division import Kind
from syncprof.analysis.activities.tally import ByKind, Divided, by_kind
from syncprof.analysis.path.pace import CriticalPath, QueuedPath
from syncprof.analysis.path.retime import Unprofiled
from syncprof.analysis.sums import Account, Binned, Figures, Pace, Sums, number
from syncprof.analysis.totals.account import account_of, account_of_queue
from syncprof.analysis.totals.measure import measure
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import Coverage, Timeline


@dataclass
class PeriodTotals(Sums):
    figures: Figures = field(default_factory=Figures)
    account: Account = field(default_factory=Account)
    pace: Pace = field(default_factory=Pace)  # without a server's idle time
    blind_pace: Pace = field(default_factory=Pace)  # while nothing recorded the GPU
    activities: ByKind = field(default_factory=by_kind)
    steps: float = number()
    typical_steps: float = number()

    @property
    def idle(self) -> float:
        return (
            self.activities[Kind.IDLE].pace.span if Kind.IDLE in self.activities else 0
        )


class Periods(NamedTuple):
    """What the parts of one timeline have in common."""

    stacks: Stacks
    unprofiled: Unprofiled
    divided: Divided
    origin: int  # of the recording
    loop_began: int
    gpu_began: int  # to work for the loop
    untypical: Coverage | None
    without_imports: bool
    earlier_lengths: Binned  # of the main activity's rounds

    def _activities(
        self, piece: Timeline, path: CriticalPath, pace: Pace, figures: Figures
    ) -> ByKind:
        division, _, rounds = self.divided
        segments = self.divided.segments(path.since, path.until)
        has_ended_here = (rounds.recorded_end > piece.start) & (
            rounds.recorded_end <= piece.end
        )
        is_mostly_in_loop = (
            rounds.recorded_start + rounds.recorded_end >= 2 * self.loop_began
        )
        rounds = rounds.take(has_ended_here & is_mostly_in_loop)
        activities = by_kind()
        tally.add_paces(activities, segments, pace, path.pace)
        tally.add_along_run(activities, segments, self.origin)
        tally.add_gpu_use(activities, piece, division.kinds, figures)
        tally.add_items(activities, piece, division)
        tally.add_lengths(activities, rounds)
        tally.add_comparisons(
            activities, rounds, division.usual, path, segments, self.earlier_lengths
        )
        return activities

    def totals_of(self, piece: Timeline, since: int, until: int) -> PeriodTotals:
        """Add up a piece. `since` and `until` bound it on the unprofiled clock."""
        without_imports = self.without_imports
        path = CriticalPath(
            self.unprofiled, since, until, without_imports=without_imports
        )
        pace = path.pace(without=self.divided.idle(path.since, path.until))
        figures = measure(piece, self.stacks, self.untypical)
        totals = PeriodTotals(
            figures,
            account_of(
                piece, self.stacks, self.gpu_began, without_imports=without_imports
            ),
            activities=self._activities(piece, path, pace, figures),
        )
        pace.recorded_span = totals.account.span - totals.idle
        before, after = self.unprofiled.overhead.at(np.array([piece.start, piece.end]))
        pace.cpu_overhead = float(after - before)
        if piece.mode == tl.UNRECORDED:
            totals.blind_pace = pace
        else:
            totals.pace = pace
        return totals

    def for_replay(self) -> Unprofiled:
        """Return the timeline so that no saving comes from a server's idle time.

        The last sync of a request gets its answer, so it cannot be removed.
        """
        division, _, rounds = self.divided
        timeline = self.unprofiled.timeline
        if division.usual is not Kind.REQUEST:
            return self.unprofiled
        waits = timeline.waits
        by_time = waits.take(np.argsort(waits.called, kind="stable"))
        last = (
            np.searchsorted(by_time.called, rounds.end[rounds.kind == Kind.REQUEST]) - 1
        )
        is_answer = np.isin(waits.stack, by_time.stack[last[last >= 0]]) & (
            waits.kind != tl.ON_QUEUE
        )
        idle = self.divided.idle(timeline.start, timeline.end)
        timeline = replace(
            timeline,
            waits=replace(waits, kind=np.where(is_answer, tl.ON_POLL, waits.kind)),
            pauses=tl.Pauses.concatenate(
                [timeline.pauses, tl.Pauses.of(start=idle.start, end=idle.end)]
            ),
        )
        return self.unprofiled._replace(timeline=timeline)

    def queue_after(self, piece: Timeline, since: int) -> PeriodTotals:
        """Add up the loop's work that is still queued when the piece ends."""
        time_of = self.unprofiled.time_of
        path = QueuedPath(
            self.unprofiled, since, time_of(self.loop_began), time_of(piece.end)
        )
        totals = PeriodTotals(
            account=account_of_queue(piece, self.gpu_began, self.loop_began),
            pace=path.pace(without=self.divided.idle(path.since, path.until)),
        )
        segments = self.divided.segments(path.since, path.until)
        tally.add_paces(totals.activities, segments, totals.pace, path.pace)
        tally.add_along_run(totals.activities, segments, self.origin)
        totals.pace.recorded_span = totals.account.span - totals.idle
        return totals
