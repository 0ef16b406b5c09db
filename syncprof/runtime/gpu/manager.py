"""Chooses the source of GPU records, starts it once the program starts CUDA, and falls back when it cannot go on."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from syncprof.errors import describe_error
from syncprof.options import Options
from syncprof.runtime import torch_internals
from syncprof.runtime.error_guard import is_programs
from syncprof.runtime.gpu import cupti, gpu_trace
from syncprof.runtime.gpu.backend import GpuBackend, GpuContext
from syncprof.runtime.gpu.events import Events, Synchronizing
from syncprof.runtime.gpu.kineto import Kineto
from syncprof.runtime.gpu.memory import MemoryTracker
from syncprof.runtime.gpu.nvtx import LineRanges
from syncprof.runtime.gpu.operators import OperatorSampler
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import monotonic_ns

SOURCES = ("cupti", "kineto", "events")  # each is the fallback of the one before
# How long the end of a recording waits for pending work. A gate is worth nothing without its records.
TIMEOUT_S, GATE_TIMEOUT_S, HANDOVER_TIMEOUT_S = 5.0, 60.0, 1.0


def _gpu_mode(options: Options) -> str:
    return "off" if options.nvtx and options.gpu == "auto" else options.gpu


class GpuManager:
    def __init__(
        self, context: GpuContext, lock: Any, update: Callable[[], None]
    ) -> None:
        """`lock` is the controller's. Its holder alone may start or stop anything."""
        self._context = context
        self._lock = lock
        self._update = update
        self.source: GpuBackend | None = None
        self.boundary_listeners: list[Callable[[int, int, bool, int], None]] = []
        self.has_torch = False
        self._cuda_is_starting = self._has_failed = False
        self._refused: set[str] = set()
        self._memory: MemoryTracker | None = None
        self._nvtx: LineRanges | None = None
        self._sampler: OperatorSampler | None = None
        self._unhook: list[Callable[[], None]] = []

    @property
    def _has_cuda(self) -> bool:
        return self._cuda_is_starting or torch_internals.cuda_is_started()

    def on_cuda_start(self) -> None:
        # Another thread that saw the flag first would wait for CUDA, and hold the lock.
        with self._lock:
            self._cuda_is_starting = True
            self._context.tracer.recorder.aside(self._update)

    def provide(self, wishes: list[Options], is_gate: bool) -> None:
        """For the sessions that are recording, the innermost last. One that is `off` takes nothing from the others."""
        if not self.has_torch or not torch_internals.find("torch", "cuda", "nvtx"):
            return
        if self._has_cuda:
            self._context.client.send("cuda", monotonic_ns())
        modes = [
            mode for mode in map(_gpu_mode, wishes) if mode != "off" and self._has_cuda
        ]
        needs_operators = any(options.ops for options in wishes)
        if (modes or needs_operators) and not self._unhook:
            self._watch_programs_profiler()
        while self._name_for(modes) != (self.source.name if self.source else None):
            if self.source:
                self._stop(TIMEOUT_S)
            else:
                self._start(self._name_for(modes), modes[-1], is_gate)
        if self.source:
            self._attempt(self.source.resume)
            # An event around every module would cost more than it tells.
            self._context.tracer.record_modules(self.source.holds_cupti)
        self._provide_extras(wishes, is_gate)

    def _name_for(self, modes: list[str]) -> str | None:
        if not modes or self._has_failed:
            return None
        if modes[-1] in ("events", "sync"):
            return modes[-1]
        forced = os.environ.get("SYNCPROF_GPU_SOURCE", "").strip().lower()
        if forced and forced not in SOURCES:
            self._context.warn(
                "options-conflict",
                f"SYNCPROF_GPU_SOURCE must be one of {', '.join(SOURCES)}; it is ignored",
            )
        is_direct = cupti.is_built() and not torch_internals.torch().version.hip
        first = SOURCES.index(forced) if forced in SOURCES else 0 if is_direct else 1
        return next(name for name in SOURCES[first:] if name not in self._refused)

    def _start(self, name: str | None, mode: str, is_gate: bool) -> None:
        context = self._context
        if context.activities.forbids_cuda_calls():
            self._has_failed = True
            context.warn(
                "gpu-failed",
                "recording began inside a graph capture, so the GPU is not measured",
            )
        elif name in SOURCES[:2] and torch_internals.program_is_profiling():
            self._leave_cupti(
                "profiler-conflict", "the program runs its own torch.profiler"
            )
        else:
            kinds = {"cupti": cupti.Cupti, "events": Events, "sync": Synchronizing}
            self.source = (
                kinds[name](context)
                if name in kinds
                else Kineto(context, mode == "auto", not is_gate)
            )
            self._attempt(self.source.start)

    def _stop(self, timeout_s: float) -> None:
        if source := self.source:
            if not self._context.activities.forbids_cuda_calls():
                self._attempt(lambda: source.catch_up(timeout_s), keeps_records=True)
            self.source = None
            self._listen()
            source.stop()

    def _leave_cupti(self, code: str, reason: str) -> None:
        self._refused |= {"cupti", "kineto"}
        self._context.warn(code, f"{reason}, so GPU time comes from CUDA events")

    def _attempt(self, job: Callable[[], None], keeps_records: bool = False) -> bool:
        """A failure of the source still leaves a line profile. Says whether all went well."""
        try:
            job()
            return True
        except Exception as error:
            source = self.source
            if is_programs(error) or source is None:
                raise
            if isinstance(error, Unavailable):
                self._context.client.send("void")
            if isinstance(error, cupti.Taken):
                self._leave_cupti("profiler-conflict", str(error))
            elif (
                isinstance(error, Unavailable)
                and source.name == "cupti"
                and not isinstance(error, cupti.Held)
            ):
                self._refused.add("cupti")
                self._context.warn(
                    "cupti-fallback",
                    f"{error}, so kernels come from torch.profiler, in windows",
                )
            elif isinstance(error, Unavailable) and source.holds_cupti:
                self._leave_cupti("cupti-unavailable", str(error))
            else:  # a device-side assert, say: what finished before it is on record
                self._has_failed = True
                self._context.warn(
                    "gpu-failed", f"GPU recording stopped: {describe_error(error)}"
                )
            if not keeps_records:
                self.source = None
                self._listen()
                source.stop()
            return False

    def _watch_programs_profiler(self) -> None:
        try:
            self._unhook = torch_internals.before_program_profiles(
                self._context.guard(self._step_aside)
            )
        except Unavailable as error:
            self._leave_cupti("cupti-unavailable", str(error))

    def _step_aside(self, wants_cupti: bool) -> None:
        def step_aside() -> None:
            if sampler := self._sampler:
                sampler.close(keeps=False)
                self._sampler = None
                if sampler.logs_all:
                    self._context.warn(
                        "ops-unavailable",
                        "the program started its own profiler, so --ops is off",
                    )
            self._refused.add("operators")
            if not (wants_cupti and self.source and self.source.holds_cupti):
                return
            with self._context.pause():
                self._leave_cupti(
                    "profiler-conflict", "the program started its own torch.profiler"
                )
                self._stop(HANDOVER_TIMEOUT_S)
                self._update()

        with self._lock:
            self._context.tracer.recorder.aside(step_aside)

    def _provide_extras(self, wishes: list[Options], is_gate: bool) -> None:
        context = self._context
        logs_all = any(options.ops for options in wishes)
        if torch_internals.program_is_profiling():
            self._refused.add("operators")
        if "operators" not in self._refused and (
            logs_all or (self.source and self.source.holds_cupti and not is_gate)
        ):
            self._sampler = self._sampler or OperatorSampler(context)
            self._sampler.logs_all = logs_all
            self._sample(lambda sampler: sampler.tick(0))
        elif self._sampler:
            self._sampler.close(keeps=False)
            self._sampler = None
        elif logs_all:
            context.warn(
                "ops-unavailable", "the program runs its own profiler, so --ops is off"
            )
        wants_memory = (
            any(options.memory for options in wishes)
            and self._has_cuda
            and "memory" not in self._refused
        )
        if wants_memory and not self._memory:
            try:
                self._memory = MemoryTracker(context)
            except Unavailable as error:
                self._refused.add("memory")
                context.warn("memory-unavailable", f"{error}, so --memory is off")
        elif self._memory and not wants_memory:
            self._memory.stop()
            self._memory = None
        wants_nvtx = any(options.nvtx for options in wishes)
        if wants_nvtx and not torch_internals.torch().backends.cuda.is_built():
            context.warn(
                "nvtx-unavailable",
                "this build of torch has no NVTX, so no ranges are emitted",
            )
        elif wants_nvtx and not self._nvtx:
            self._nvtx = LineRanges(context)
        elif self._nvtx and not wants_nvtx:
            self._nvtx.stop()
            self._nvtx = None
        self._listen()

    def _sample(self, job: Callable[[OperatorSampler], None]) -> None:
        try:
            if self._sampler:
                job(self._sampler)
        except Unavailable as error:
            if self._sampler and self._sampler.logs_all:
                self._context.warn("ops-unavailable", f"{error}, so --ops is off")
            self._sampler = None
            self._refused.add("operators")

    def _listen(self) -> None:
        extras: list[Callable[..., None]] = [
            extra.on_boundary for extra in (self._memory, self._nvtx) if extra
        ]
        boundary_ns = self.source.boundary_ns if self.source else -1
        self.boundary_listeners = (
            [self.source.on_boundary, *extras]
            if self.source and boundary_ns >= 0
            else extras
        )
        self._context.tracer.recorder.boundary_ns = 0 if extras else boundary_ns

    def on_pass(self, is_backward: bool) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._sample(lambda sampler: sampler.on_pass(is_backward))
            finally:
                self._lock.release()

    def tick(self, now: int) -> None:
        if self._context.activities.forbids_cuda_calls():
            return
        self._sample(lambda sampler: sampler.tick(now))
        if self._memory:
            self._memory.tick(now)
        if self.source and not self._attempt(partial(self.source.tick, now)):
            self._update()

    def catch_up(self, timeout_s: float = TIMEOUT_S) -> None:
        if (
            source := self.source
        ) and not self._context.activities.forbids_cuda_calls():
            if self._attempt(partial(source.catch_up, timeout_s)):
                self._attempt(source.resume)
        if self._memory:
            self._memory.report()

    def conclude(self, is_last: bool, is_gate: bool) -> None:
        """A session is ending, and needs its records."""
        self._sample(lambda sampler: sampler.close(keeps=False))
        timeout_s = GATE_TIMEOUT_S if is_gate else TIMEOUT_S
        if is_last:
            self._stop(timeout_s)
            self._provide_extras([], False) if self.has_torch else None
        else:
            self.catch_up(timeout_s)

    def give_up(self) -> None:
        """Nobody reads the records any more."""
        if self.source and not self._context.activities.forbids_cuda_calls():
            self._stop(0)
        if self.has_torch:
            self._provide_extras([], False)

    def abandon(self) -> None:
        """Take our hooks out of torch. This makes no CUDA call."""
        if self._sampler:  # a forked worker would log operators for good
            self._sampler.close(keeps=False)
        for unhook in self._unhook:
            unhook()
        self._unhook = []
        gpu_trace.let_go()
