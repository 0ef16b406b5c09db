"""Chooses the GPU backend, starts it once the program starts CUDA, and falls back when
it cannot go on.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from syncprof.errors import describe_error
from syncprof.ipc import backends
from syncprof.ipc.backends import BACKENDS, Backend, with_fallbacks
from syncprof.ipc.messages import CudaStarted, SegmentVoided
from syncprof.options import Options
from syncprof.runtime import console, torch_internals
from syncprof.runtime.error_guard import is_programs
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import (
    NO_BOUNDARIES,
    CuptiHeld,
    CuptiStopped,
    GpuBackend,
    GpuContext,
    Needs,
    ProgramProfiles,
)
from syncprof.runtime.gpu.cupti import Cupti
from syncprof.runtime.gpu.events import Events, Synchronizing
from syncprof.runtime.gpu.extras.switch import Extras
from syncprof.runtime.gpu.kineto import Kineto
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import monotonic_ns

_CLASSES: dict[Backend, type[GpuBackend]] = {
    cls.spec: cls for cls in (Cupti, Kineto, Events, Synchronizing)
}
# The values of SYNCPROF_GPU_SOURCE.
BACKEND_NAMES = [backend.name for backend in with_fallbacks(backends.CUPTI)]

# How long to wait for pending work before recording ends.
TIMEOUT_S = 5.0
GATE_TIMEOUT_S = 60.0  # a gate is worth nothing without its records
HANDOVER_TIMEOUT_S = 1.0  # the program is starting its own profiler


def _measures_gpu(options: Options) -> bool:
    """Tell whether to record the GPU.

    With NVTX ranges, Nsight has the GPU unless a mode is named.
    """
    return options.gpu != "off" and not (options.nvtx and options.gpu == "auto")


class GpuManager:
    def __init__(
        self, context: GpuContext, lock: Any, update: Callable[[], None]
    ) -> None:
        """`lock` is the controller's. Its holder alone may start or stop anything."""
        self._context = context
        self._lock = lock
        self._update = update
        self.backend: GpuBackend | None = None
        self.boundary_listeners: list[Callable[[int, int, bool, int], None]] = []
        self.has_torch = False
        self._extras = Extras(context)
        self._cuda_is_starting = False
        self._has_failed = False
        self._refusals: dict[Backend, str] = {}  # why each cannot be used
        self._unhook: list[Callable[[], None]] = []

    @property
    def _has_cuda(self) -> bool:
        return self._cuda_is_starting or torch_internals.cuda_is_started()

    @property
    def _uses_cupti(self) -> bool:
        return self.backend is not None and self.backend.spec.uses_cupti

    def on_cuda_start(self) -> None:
        # Another thread that saw the flag first would wait for CUDA, and hold the lock.
        with self._lock:
            self._cuda_is_starting = True
            self._context.tracer.recorder.call_untimed(self._update)

    # Choosing

    def provide(self, sessions: list[Options], *, is_gate: bool) -> None:
        """Record what these sessions ask for.

        The last one that measures the GPU picks the mode.
        """
        if not self.has_torch or not torch_internals.find("torch", "cuda", "nvtx"):
            return
        gpu = None
        if self._has_cuda:
            self._context.client.send(CudaStarted(monotonic_ns()))
            measuring = [options for options in sessions if _measures_gpu(options)]
            gpu = measuring[-1].gpu if measuring else None
        if (gpu or any(options.ops for options in sessions)) and not self._unhook:
            self._watch_programs_profiler()
        self._switch_to(gpu, Needs(may_skip_time=gpu == "auto", is_gate=is_gate))
        if self.backend:
            self._attempt(self.backend.resume)
        if self.backend:
            # An event around every module would cost more than it tells.
            self._context.tracer.record_modules(self._uses_cupti)
        self._extras.provide(
            sessions,
            has_cuda=self._has_cuda,
            wants_samples=self._uses_cupti and not is_gate,
        )
        self._listen()

    def _switch_to(self, gpu: str | None, needs: Needs) -> None:
        """Change the backend.

        A backend that fails to start is refused, so the next pass tries its fallback.
        """
        while True:
            wanted, reason = self._choose(gpu)
            running = self.backend.spec if self.backend else None
            if wanted is running:
                return
            if self.backend:
                self._stop(TIMEOUT_S)
            elif wanted:
                console.debug(f"GPU backend: {wanted.name}, since {reason}")
                self._start(wanted, needs)

    def _choose(self, gpu: str | None) -> tuple[Backend | None, str]:
        """Return the backend for a value of the `gpu` option, and the reason."""
        if gpu is None or self._has_failed:
            return None, ""
        if gpu in ("events", "sync"):
            return BACKENDS[gpu], f"gpu is {gpu}"
        forced = BACKENDS.get(gpu) or self._forced_backend()
        reasons = [f"gpu is {gpu}"]
        if forced and forced.name != gpu:
            reasons = [f"SYNCPROF_GPU_SOURCE is {forced.name}"]
        for backend in with_fallbacks(forced or backends.CUPTI):
            refusal = self._refusals.get(backend)
            if not refusal and backend is not forced:
                refusal = _CLASSES[backend].why_unusable()
            if not refusal:
                return backend, ", and ".join(reasons)
            reasons.append(f"{backend.name} cannot be used ({refusal})")
        return None, ""

    def _forced_backend(self) -> Backend | None:
        name = os.environ.get("SYNCPROF_GPU_SOURCE", "").strip().lower()
        if name in BACKEND_NAMES:
            return BACKENDS[name]
        if name:
            self._context.warn(
                "options-conflict",
                f"SYNCPROF_GPU_SOURCE must be one of {', '.join(BACKEND_NAMES)}; it is ignored",
            )
        return None

    # Starting, stopping and falling back

    def _start(self, backend: Backend, needs: Needs) -> None:
        if self._context.activities.forbids_cuda_calls():
            self._fail(
                "recording began inside a graph capture, so the GPU is not measured"
            )
        elif backend.uses_cupti and torch_internals.program_is_profiling():
            self._leave_cupti(
                "profiler-conflict", "the program runs its own torch.profiler"
            )
        else:
            self.backend = _CLASSES[backend](self._context, needs)
            self._attempt(self.backend.start)

    def _stop(self, timeout_s: float) -> None:
        backend = self.backend
        if backend and not self._context.activities.forbids_cuda_calls():
            self._attempt(partial(backend.catch_up, timeout_s))
        self._drop_backend()

    def _drop_backend(self) -> None:
        backend = self.backend
        if backend:
            self.backend = None
            self._listen()
            backend.stop()

    def _fail(self, message: str) -> None:
        self._has_failed = True
        self._context.warn("gpu-failed", message)

    def _leave_cupti(self, code: str, reason: str) -> None:
        for backend in BACKENDS.values():
            if backend.uses_cupti:
                self._refusals[backend] = reason
        self._context.warn(code, f"{reason}, so GPU time comes from CUDA events")

    def _fall_back(self, backend: Backend, error: Exception) -> None:
        if isinstance(error, Unavailable):
            self._context.client.send(SegmentVoided())
        if not isinstance(error, Unavailable) or backend.fallback is None:
            # A device-side assert, say. What finished before it is on record.
            self._fail(f"GPU recording stopped: {describe_error(error)}")
        elif isinstance(error, ProgramProfiles):
            self._leave_cupti("profiler-conflict", str(error))
        elif isinstance(error, CuptiStopped):
            self._leave_cupti("cupti-stopped", str(error))
        elif isinstance(error, CuptiHeld) or not BACKENDS[backend.fallback].uses_cupti:
            self._leave_cupti("cupti-unavailable", str(error))
        else:
            self._refusals[backend] = str(error)
            self._context.warn(
                "cupti-fallback",
                f"{error}, so kernels come from torch.profiler, in windows",
            )

    def _attempt(self, job: Callable[[], None]) -> bool:
        """Run a method of the backend, and drop the backend if it fails.

        Return whether it worked.
        """
        try:
            job()
        except Exception as error:
            if is_programs(error) or self.backend is None:
                raise
            self._fall_back(self.backend.spec, error)
            self._drop_backend()
            return False
        return True

    def _listen(self) -> None:
        """Have the recorder report the ends of lines to whatever needs them."""
        listeners = self._extras.boundary_listeners
        boundary_ns = 0 if listeners else NO_BOUNDARIES
        if self.backend and self.backend.boundary_ns != NO_BOUNDARIES:
            if not listeners:
                boundary_ns = self.backend.boundary_ns
            listeners = [self.backend.on_boundary, *listeners]
        self.boundary_listeners = listeners
        self._context.tracer.recorder.boundary_ns = boundary_ns

    # The program's own torch.profiler

    def _watch_programs_profiler(self) -> None:
        try:
            callback = self._context.guard(self._before_program_profiles)
            self._unhook = torch_internals.before_program_profiles(callback)
        except Unavailable as error:
            self._leave_cupti("cupti-unavailable", str(error))

    def _before_program_profiles(self, wants_cupti: bool) -> None:
        with self._lock:
            self._context.tracer.recorder.call_untimed(self._make_way, wants_cupti)

    def _make_way(self, wants_cupti: bool) -> None:
        self._extras.give_up_operators()
        if wants_cupti and self._uses_cupti:
            with self._context.pause():
                self._leave_cupti(
                    "profiler-conflict", "the program started its own torch.profiler"
                )
                self._stop(HANDOVER_TIMEOUT_S)
                self._update()

    # While recording

    def on_pass(self, is_backward: bool) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._extras.on_pass(is_backward)
            finally:
                self._lock.release()

    def tick(self, now: int) -> None:
        if self._context.activities.forbids_cuda_calls():
            return
        self._extras.tick(now)
        if self.backend and not self._attempt(partial(self.backend.tick, now)):
            self._update()

    def catch_up(self, timeout_s: float = TIMEOUT_S) -> None:
        """Send the records of all that has been launched, and go on recording."""
        backend = self.backend
        if backend and not self._context.activities.forbids_cuda_calls():
            if self._attempt(partial(backend.catch_up, timeout_s)):
                self._attempt(backend.resume)
        self._extras.report_memory()

    # Ending

    def conclude(self, *, is_last: bool, is_gate: bool) -> None:
        """Send the records of a session that is ending."""
        self._extras.end_sample()
        timeout_s = GATE_TIMEOUT_S if is_gate else TIMEOUT_S
        if is_last:
            self._stop(timeout_s)
            self._stop_extras()
        else:
            self.catch_up(timeout_s)

    def give_up(self) -> None:
        """Stop at once, since nobody reads the records any more."""
        if self.backend and not self._context.activities.forbids_cuda_calls():
            self._stop(0)
        self._stop_extras()

    def _stop_extras(self) -> None:
        if self.has_torch:
            self._extras.provide([], has_cuda=self._has_cuda, wants_samples=False)
            self._listen()

    def abandon(self) -> None:
        """Take our hooks out of torch. This makes no CUDA call."""
        self._extras.end_sample()  # a forked worker would log operators for good
        for unhook in self._unhook:
            unhook()
        self._unhook = []
        gpu_trace.let_go()
