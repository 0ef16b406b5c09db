"""Starts and stops the optional measurements as the sessions ask."""

from __future__ import annotations

from collections.abc import Callable

from syncprof.options import Options
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.gpu.extras.memory import MemoryTracker
from syncprof.runtime.gpu.extras.nvtx import LineRanges
from syncprof.runtime.gpu.extras.operators import OperatorSampler
from syncprof.runtime.torch_internals import Unavailable


class Extras:
    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._sampler: OperatorSampler | None = None
        self._memory: MemoryTracker | None = None
        self._nvtx: LineRanges | None = None
        self._may_log_operators = True
        self._may_track_memory = True

    @property
    def boundary_listeners(self) -> list[Callable[[int, int, bool, int], None]]:
        return [extra.on_boundary for extra in (self._memory, self._nvtx) if extra]

    def provide(
        self, sessions: list[Options], *, has_cuda: bool, wants_samples: bool
    ) -> None:
        """Start and stop the extras as the options say.

        `wants_samples` asks for the operators of a few steps, even without the `ops`
        option.
        """
        logs_all = any(options.ops for options in sessions)
        self._provide_operators(logs_all=logs_all, wants_samples=wants_samples)
        self._provide_memory(has_cuda and any(options.memory for options in sessions))
        self._provide_nvtx(any(options.nvtx for options in sessions))

    def _provide_operators(self, *, logs_all: bool, wants_samples: bool) -> None:
        if torch_internals.program_is_profiling():
            self._may_log_operators = False
        if self._may_log_operators and (logs_all or wants_samples):
            self._sampler = self._sampler or OperatorSampler(self._context)
            self._sampler.logs_all = logs_all
            self._with_sampler(lambda sampler: sampler.tick(0))
        elif self._sampler:
            self._sampler.close(keeps=False)
            self._sampler = None
        elif logs_all:
            self._context.warn(
                "ops-unavailable", "the program runs its own profiler, so --ops is off"
            )

    def _provide_memory(self, is_wanted: bool) -> None:
        if is_wanted and self._may_track_memory and not self._memory:
            try:
                self._memory = MemoryTracker(self._context)
            except Unavailable as error:
                self._may_track_memory = False
                self._context.warn("memory-unavailable", f"{error}, so --memory is off")
        elif self._memory and not is_wanted:
            self._memory.stop()
            self._memory = None

    def _provide_nvtx(self, is_wanted: bool) -> None:
        if is_wanted and not torch_internals.torch().backends.cuda.is_built():
            self._context.warn(
                "nvtx-unavailable",
                "this build of torch has no NVTX, so no ranges are emitted",
            )
        elif is_wanted and not self._nvtx:
            self._nvtx = LineRanges(self._context)
        elif self._nvtx and not is_wanted:
            self._nvtx.stop()
            self._nvtx = None

    def _with_sampler(self, job: Callable[[OperatorSampler], None]) -> None:
        if not self._sampler:
            return
        try:
            job(self._sampler)
        except Unavailable as error:
            self._drop_sampler(str(error))

    def _drop_sampler(self, reason: str) -> None:
        if self._sampler and self._sampler.logs_all:
            self._context.warn("ops-unavailable", f"{reason}, so --ops is off")
        self._sampler = None
        self._may_log_operators = False

    def give_up_operators(self) -> None:
        """Make way for the program's own profiler."""
        self.end_sample()
        self._drop_sampler("the program started its own profiler")

    def end_sample(self) -> None:
        self._with_sampler(lambda sampler: sampler.close(keeps=False))

    def on_pass(self, is_backward: bool) -> None:
        self._with_sampler(lambda sampler: sampler.on_pass(is_backward))

    def tick(self, now: int) -> None:
        self._with_sampler(lambda sampler: sampler.tick(now))
        if self._memory:
            self._memory.tick(now)

    def report_memory(self) -> None:
        if self._memory:
            self._memory.report()
