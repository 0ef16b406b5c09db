"""What every stage of a profile is built from."""

from __future__ import annotations

from dataclasses import dataclass

from syncprof.analysis.rollup import Context, Rollup
from syncprof.analysis.roofline.operators import with_compiled_backward
from syncprof.analysis.sums import Account, Counters, Figures, Sample
from syncprof.analysis.totals.accumulator import Accumulator


@dataclass(frozen=True)
class BuildInputs:
    totals: Accumulator
    counters: Counters
    context: Context
    rollup: Rollup
    # These four are scaled up where the GPU was recorded for only part of the time.
    whole: Figures
    loop: Figures
    loop_account: Account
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
            loop_account=loop_account.add(totals.queued),
            sample=with_compiled_backward(whole.sample, whole.gpu, stacks),
        )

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
