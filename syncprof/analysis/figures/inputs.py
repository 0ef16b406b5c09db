"""What every stage of a profile is built from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from syncprof.analysis.activities.tally import ByKind, by_kind
from syncprof.analysis.rollup import Context, Rollup
from syncprof.analysis.roofline.operators import with_compiled_backward
from syncprof.analysis.sums import Account, Counters, Figures, Pace, Sample
from syncprof.analysis.totals.accumulator import Accumulator


def _loop_pace(totals: Accumulator) -> Pace:
    """Return the loop's pace.

    Where nothing recorded the GPU, it is taken to be like the rest.
    """
    known = totals.loop.pace.copy().add(totals.queued.pace)
    blind = totals.loop.blind_pace
    if not blind.recorded_span:
        return known
    if not totals.loop.figures.recorded.span or not known.span:
        return known.add(blind)
    # The GPU's work hides as much of the overhead there as here.
    exposed = (known.recorded_span - known.span) / (known.cpu_overhead or 1)
    blind_span = blind.recorded_span - blind.cpu_overhead * min(max(exposed, 0), 1)
    pace = Pace().add(known, lambda *_: 1 + blind_span / known.span)
    pace.recorded_span = known.recorded_span + blind.recorded_span
    return pace


@dataclass(frozen=True)
class BuildInputs:
    totals: Accumulator
    counters: Counters
    context: Context
    rollup: Rollup
    # These five are scaled up where the GPU was recorded for only part of the time.
    whole: Figures
    loop: Figures
    loop_account: Account
    pace: Pace  # of the loop
    sample: Sample  # with compiled backward kernels on their forward lines

    @classmethod
    def of(
        cls, totals: Accumulator, counters: Counters, context: Context
    ) -> BuildInputs:
        stacks = totals.stacks
        whole = totals.whole.scaled(stacks)
        loop_account = Account().add(
            totals.loop.account, totals.loop.figures.scaling(stacks)
        )
        return cls(
            totals=totals,
            counters=counters,
            context=context,
            rollup=Rollup(stacks, context.hidden),
            whole=whole,
            loop=totals.loop.figures.scaled(stacks),
            loop_account=loop_account.add(totals.queued.account),
            pace=_loop_pace(totals),
            sample=with_compiled_backward(whole.sample, whole.gpu, stacks),
        )

    @cached_property
    def activities(self) -> ByKind:
        """Those of the loop."""
        activities = by_kind()
        for period in (self.totals.loop, self.totals.queued):
            for kind, sums in period.activities.items():
                activities[kind] += sums
        return activities

    @property
    def idle_s(self) -> float:
        return (self.totals.loop.idle + self.totals.queued.idle) / 1e9

    @property
    def has_gpu(self) -> bool:
        return bool(self.whole.modes)

    @property
    def gpu_mode(self) -> str:
        """The mode that recorded most of the time."""
        modes = self.whole.modes
        return max(modes, key=modes.__getitem__, default="off")

    @property
    def wall_s(self) -> float:
        return self.whole.span / 1e9
