"""Chooses the GPU mode, starts it once the program starts CUDA, and falls back when it cannot go on."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from syncprof.device import torch_private
from syncprof.device.base import Host, Mode
from syncprof.device.torch_private import Unavailable
from syncprof.options import Options

if TYPE_CHECKING:
    from syncprof.device.memory import MemoryTracker
    from syncprof.device.nvtx import LineRanges


class Control:
    def __init__(self, host: Host, yield_profiler: Callable[[], bool]) -> None:
        self._host, self._yield_profiler = host, yield_profiler
        self.mode: Mode | None = None
        self.memory: MemoryTracker | None = None
        self._nvtx: LineRanges | None = None
        self.is_recording = False
        self.cuda_is_starting = False
        self.no_kernels: tuple[str, str] | None = None  # the warning that says why not
        self.has_failed = False
        self._unhook: Callable[[], None] | None = None
        self.listeners: list[Callable[[int, int, bool, int], None]] = []

    @property
    def has_cuda(self) -> bool:
        return self.cuda_is_starting or torch_private.cuda_is_started()

    @property
    def coverage(self) -> str:
        """How Totals.add_host should count the time up to now."""
        if not self.has_cuda or self.cuda_is_starting:
            return "unused"
        return self.mode.name if self.mode and self.is_recording else "unrecorded"

    @property
    def holds_profiler(self) -> bool:
        return self._unhook is not None

    def start(self, options: Options) -> None:
        if self.has_failed or not torch_private.find("torch", "cuda", "nvtx"):
            return
        self._start_extras(options)
        gpu = "off" if options.nvtx and options.gpu == "auto" else options.gpu
        uses_gpu = self.has_cuda and gpu != "off"
        if uses_gpu and self._host.is_capturing():
            self._host.warn("gpu-failed", "recording began inside a graph capture, so the GPU is not measured")
            return
        if uses_gpu or options.ops:
            # Now, on this thread: the helper thread could deadlock on an import that the program has under way.
            for module in ("syncprof.analysis.figures", "numpy.ma"):
                importlib.import_module(module)
        if (uses_gpu and gpu in ("auto", "kernels")) or (options.ops and not uses_gpu):
            self.mode = self._start_kernels(options, uses_gpu)
        if uses_gpu and self.mode is None:
            from syncprof.device.events import EventsMode, SyncMode

            self.mode = SyncMode(self._host) if gpu == "sync" else EventsMode(self._host)
            self.mode.start()
            if options.ops:
                self._host.warn(
                    "ops-unavailable", f"operator names need torch.profiler, which {self.mode.name} mode lacks"
                )
        self.is_recording = self.mode is not None
        self._listen()

    def _start_kernels(self, options: Options, cuda: bool) -> Mode | None:
        from syncprof.device.kernels import KernelsMode

        if torch_private.program_is_profiling():
            self.no_kernels = "profiler-conflict", "the program runs its own torch.profiler"
        if not self.no_kernels:
            mode = KernelsMode(self._host, options.gpu == "auto", options.ops, cuda)
            try:
                self._unhook = torch_private.before_program_profiles(self._yield_profiler)
                mode.start()
                return mode
            except Unavailable as error:
                self.no_kernels = "cupti-unavailable", str(error)
                self._remove_hook()
        code, reason = self.no_kernels
        self._host.warn(code, f"{reason}, so " + ("GPU time comes from CUDA events" if cuda else "--ops is off"))
        return None

    def _start_extras(self, options: Options) -> None:
        if options.memory and self.has_cuda and self.memory is None:
            from syncprof.device.memory import MemoryTracker

            try:
                memory = MemoryTracker(self._host)
                memory.start()
                self.memory = memory
            except Unavailable as error:
                self._host.warn("memory-unavailable", f"{error}, so --memory is off")
        if options.nvtx and self._nvtx is None:
            from syncprof.device.nvtx import LineRanges

            if sys.modules["torch"].backends.cuda.is_built():
                self._nvtx = LineRanges(self._host)
            else:
                self._host.warn("nvtx-unavailable", "this build of torch has no NVTX, so no ranges are emitted")

    def _listen(self) -> None:
        extras: list[Any] = [extra for extra in (self.memory, self._nvtx) if extra]
        self.listeners = [extra.on_boundary for extra in extras]
        self._host.recorder.boundary_ns = 0 if extras else self.mode.boundary_ns if self.mode else -1

    def _remove_hook(self) -> None:
        if self._unhook:
            self._unhook()
        self._unhook = None

    def forget_mode(self) -> None:
        """After its last cut."""
        self.mode, self.is_recording = None, False
        self._remove_hook()
        self._listen()

    def stop_extras(self) -> None:
        for extra in (self.memory, self._nvtx):
            if extra:
                extra.stop()
        self.memory = self._nvtx = None
        self._listen()
