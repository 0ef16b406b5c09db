"""The work of a cut: what the recorder and the GPU mode hold goes into the sessions' totals."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, TypeVar

from syncprof import process
from syncprof.analysis.totals import HostTime
from syncprof.device.base import Mode, Reading
from syncprof.device.torch_private import Unavailable

if TYPE_CHECKING:
    from syncprof.engine import Engine

T = TypeVar("T")


class Folder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.since = 0  # the end of the last cut
        self._put_off: Callable[[], None] | None = None

    def fold(self, now: int, is_last: bool) -> None:
        engine = self._engine
        coverage, mode, finish = engine.gpu.coverage, engine.gpu.mode, None
        cut = self._attempt(lambda: mode.cut(now, is_last)) if mode else None
        until = monotonic_ns() if cut and cut[1] and (is_last or mode and mode.name == "kernels") else now
        self._fold_host_time(until, coverage if coverage != "off" and (cut or not mode) else "unrecorded")
        if mode and cut and cut[1]:
            finish = self._prepare(mode, cut[1], cut[0], now)
        elif not mode and not engine.gpu.cuda_is_starting:
            self._keep_host_timeline(now)
        is_put_off = bool(mode and mode.is_resting)
        for job in (self._put_off, None if is_put_off else finish):
            if job:
                self._attempt(partial(engine.in_background, job))
        if mode and mode.boundary_ns >= 0:  # reading finds stalls of our own events, which are the lines' time
            self._fold_host_time(self.since, coverage)
        self._put_off = finish if is_put_off else None
        for session in engine.recording if is_last else ():
            session.totals.settle()

    def _attempt(self, job: Callable[[], T]) -> T | None:
        """A failure of the GPU mode still leaves a line profile."""
        try:
            return job()
        except Exception as error:
            if process.came_from_signal_handler(error):
                raise
            self.lose_mode(error)
            return None

    def _prepare(self, mode: Mode, read: Reading, end: int, now: int) -> Callable[[], None]:
        timeline, sessions = self._engine.chunks.cut(end, now), list(self._engine.recording)
        for session in sessions:
            session.pin_steps(timeline.end)

        def finish() -> None:
            try:
                read(timeline)
            except Exception:
                for session in sessions:
                    session.totals.lose_window()
                raise
            for session in sessions:
                session.add_timeline(timeline, mode.name)

        return finish

    def _keep_host_timeline(self, now: int) -> None:
        chunks = self._engine.chunks
        if sessions := [session for session in self._engine.recording if session.wants_host_timeline()]:
            timeline = chunks.cut(chunks.stopped_at or now, now)
            for session in sessions:
                session.keep(timeline)

    def _fold_host_time(self, until: int, coverage: str) -> None:
        """`until` includes the time for which we waited for the GPU, since it was working then."""
        engine, recorder, recorded = self._engine, self._engine.recorder, self._engine.selection.recorded
        host, cpu_times = HostTime(until - self.since), []
        for node, hits, wall, cpu, cpu_wall in recorder.take_counters():
            stack = engine.stack_of(node)
            host.wall[stack] += wall
            if not recorded[recorder.describe_node(node)[1]].is_inline:
                host.hits[stack] += hits
            cpu_times.append((stack, cpu, cpu_wall))
        if coverage not in ("unrecorded", "unused"):
            engine.recorded_stacks.update(host.wall)
        calls = list(zip(recorded, array("q", recorder.take_call_counts())))
        for session in engine.recording:
            session.totals.add_host(host, coverage)
            for stack, cpu, cpu_wall in cpu_times:
                session.totals.tables["cpu"][stack,] += cpu
                session.totals.tables["cpu_wall"][stack,] += cpu_wall
            for entry, count in calls:
                session.calls[entry.scope] += 0 if entry.is_inline else count

    def carry_on(self) -> None:
        engine, mode = self._engine, self._engine.gpu.mode
        assert mode
        engine.gpu.is_recording = engine.recorder.logging = not mode.is_resting
        self._attempt(mode.carry_on)
        if mode.name in ("kernels", "off"):  # events mode's timelines lag behind, and join up
            engine.chunks.restart(monotonic_ns())

    def lose_mode(self, error: Exception) -> None:
        engine, gpu = self._engine, self._engine.gpu
        gpu.forget_mode()
        if isinstance(error, Unavailable) and not gpu.no_kernels:
            gpu.no_kernels = "cupti-unavailable", str(error)
            engine.warn("cupti-unavailable", f"{error}, so GPU time comes from CUDA events")
            engine.after_cut.append(lambda: engine.cut(lambda: None))
        else:
            gpu.has_failed = True
            engine.warn("gpu-failed", f"GPU recording stopped: {process.describe_error(error)}")
