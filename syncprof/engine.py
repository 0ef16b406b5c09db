"""The one recorder and the one GPU mode of a process, feeding every open session.

Everything that is costly happens in a cut: the clocks of all lines stop, what has been recorded
is folded into the sessions' totals, and recording goes on.
"""

from __future__ import annotations

import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from syncprof import process
from syncprof.analysis.source import statement_at
from syncprof.background import Background
from syncprof.chunks import Chunks
from syncprof.device import torch_private
from syncprof.device.control import Control
from syncprof.environment import Rank
from syncprof.folding import Folder
from syncprof.imports import after_import
from syncprof.lines import recorder_type
from syncprof.lines.hook import DISABLE, hook_for
from syncprof.lines.kinds import IGNORED, PROBE, CodeClass
from syncprof.lines.probes import Probes, probe_number
from syncprof.lines.selection import Selection
from syncprof.stacks import Stacks

if TYPE_CHECKING:
    from syncprof.session import Session

TICK_NS = 20_000_000
_current: Engine | None = None


def current() -> Engine | None:
    return _current


def get() -> Engine:
    global _current
    if _current is None:
        _current = Engine()
        after_import("torch", _current.guarded(_current.meet_torch), _current.untraced)
    return _current


class Engine:
    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.recording: list[Session] = []
        self.selection, self.stacks, self.rank = Selection(), Stacks(), Rank()
        self.recorded_stacks: set[int] = set()
        self.paused_ns = 0
        self.has_failed = False
        self._cutter: int | None = None
        classify = self.guarded(self._classify, (IGNORED, 0, 0))
        on_probe, on_tick = self.guarded(self._on_probe), self.guarded(self._on_tick)
        self.recorder = recorder_type()(classify, on_probe, on_tick, self.guarded(self._on_boundary), DISABLE)
        self.hook = hook_for(self.recorder, self.warn)
        self.probes, self.chunks = Probes(self), Chunks(self)
        self.gpu = Control(self, self.guarded(self._yield_profiler, False))
        self.after_cut: list[Callable[[], None]] = []
        self._background = Background()
        self.in_background = self._background.run
        self._lock = threading.RLock()
        self._node_stacks = {0: 0}
        self._folder = Folder(self)
        self._ticked_at = 0

    @property
    def is_cutting_here(self) -> bool:
        return self._cutter == threading.get_ident()

    # Failure

    def guarded(self, callback: Callable[..., Any], fallback: Any = None) -> Callable[..., Any]:
        """For whatever the program calls without knowing it: our errors must not become its own."""

        def guard(*arguments: Any) -> Any:
            if self.has_failed:
                return fallback
            try:
                return callback(*arguments)
            except RecursionError:
                return fallback  # the program is about to meet its own
            except Exception as error:
                if process.came_from_signal_handler(error):
                    raise
                self.fail(error)
                return fallback

        return torch_private.without_dynamo(guard)

    def fail(self, error: Exception) -> None:
        self.has_failed, self.recorder.active = True, False
        self.warn("internal-error", f"syncprof failed and has stopped recording: {process.describe_error(error)}")

    def warn(self, code: str, message: str) -> None:
        for position, session in enumerate(self.sessions):
            session.warn(code, message, is_printed=position == 0)

    def abandon(self) -> None:
        """In a forked child, which must not touch the parent's CUDA state."""
        global _current
        self.has_failed, self.recorder.active, self.sessions, _current = True, False, [], None
        self.hook.detach()

    # What modes and probes ask for

    def stack_of(self, node: int) -> int:
        missing = []
        while node not in self._node_stacks:
            missing.append(node)
            node = self.recorder.describe_node(node)[0]
        stack = self._node_stacks[node]
        for node in reversed(missing):
            _, code_id, line = self.recorder.describe_node(node)
            stack = self._node_stacks[node] = self.stacks.child(stack, self.selection.recorded[code_id].location(line))
        return stack

    def statement_of(self, node: int) -> str:
        leaf = self.stacks.leaves[self.stack_of(node)]
        return statement_at(self.selection.sources.get(leaf.scope.file, []), leaf.line) if leaf else ""

    def after_sync(self) -> None:
        """The GPU will have drained by the next line, which makes it a good place for a cut."""
        self.recorder.deadline = 0

    def is_capturing(self) -> bool:
        return self.probes.is_capturing or torch_private.stream_is_capturing()

    def backward_caller(self) -> tuple[int, int] | None:
        return self.probes.backward_caller()

    def mark(self, tag: str) -> None:
        if self.gpu.mode:
            self.gpu.mode.mark(tag)

    # Callbacks

    def _classify(self, code: CodeType, frame: FrameType) -> CodeClass:
        number = probe_number(code)
        found = self.selection.classify(code, frame)
        if number is not None and found[0] == IGNORED:
            found = PROBE, number, 2**31 - 1
        self.hook.watch(code, found[0])
        return found

    def _on_probe(self, number: int, entering: bool, frame: FrameType) -> None:
        self.probes.handlers[number](entering, frame)
        # One line may hold the whole training loop, and never give a tick of its own.
        if not entering and monotonic_ns() - self._ticked_at > 5 * TICK_NS:
            self._on_tick()

    def _on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        if self.gpu.mode and 0 <= self.gpu.mode.boundary_ns:
            self.gpu.mode.on_boundary(previous, node, is_line, start)
        for listener in self.gpu.listeners:
            listener(previous, node, is_line, start)

    def _on_tick(self) -> None:
        now = self._ticked_at = monotonic_ns()
        self.recorder.deadline = now + TICK_NS
        if self.is_cutting_here or not self._lock.acquire(blocking=False):
            return
        try:
            self._take_calls()
            if self.is_capturing() or self.backward_caller():
                return
            if any(session.wants_change() for session in self.sessions):
                self.cut(lambda: None)
            elif self.gpu.mode and self.gpu.mode.is_due(now):
                self.cut()
            elif not self.gpu.is_recording:
                self._between_windows(now)
            for session in self.sessions:
                session.on_tick(now)
        finally:
            self._lock.release()

    def _between_windows(self, now: int) -> None:
        if self.recorder.logging:
            self.chunks.bound_host_only_log(now)
        else:
            for session in self.recording:
                session.forget_steps(now)

    def _take_calls(self) -> None:
        calls = array("q", self.recorder.take_outer_calls())
        for session in self.sessions:
            for code_id, start, end in zip(calls[::3], calls[1::3], calls[2::3]):
                session.note_step("calls", code_id, start, end)

    def step(self, source: str, key: object = None) -> None:
        if not self.sessions or self.is_cutting_here:
            return
        self.mark("step")
        now = monotonic_ns()
        with self._lock:
            self._take_calls()
            for session in self.sessions:
                session.note_step(source, key, now, now)
        if now - self._ticked_at > TICK_NS or any(session.wants_change() for session in self.sessions):
            self._on_tick()
        # Otherwise the next tick falls just after the step's sync, when the GPU stands idle for it.
        if self.gpu.mode and not self.gpu.mode.wants_drained_gpu:
            self.recorder.deadline = self._ticked_at + 10 * TICK_NS

    def untraced(self) -> AbstractContextManager[None]:
        """For `import torch`, which a trace function makes twice as slow. The time stays on the importing line."""
        return nullcontext() if self.selection.has_patterns else self.hook.suspended()

    def meet_torch(self) -> None:
        if _current is not self:
            return
        # Every guard shares one code object, and the Python recorder's methods are entered without one.
        for function in (self.guarded(print), *vars(type(self.recorder)).values()):
            if hasattr(function, "__code__"):
                torch_private.hide_from_dynamo(function.__code__)
        process.count_optimizer_steps()
        process.watch_for_stuck_termination()
        if not torch_private.cuda_is_started():
            torch_private.when_cuda_starts(self.guarded(self._on_cuda_start))
        if any(session.options.ops or session.options.nvtx for session in self.recording):
            self.cut(lambda: None)

    def _on_cuda_start(self) -> None:
        self.gpu.cuda_is_starting = True
        try:
            if self.recording:
                self.cut(lambda: None)
        finally:
            self.gpu.cuda_is_starting = False

    def _yield_profiler(self) -> bool:
        if not self.gpu.holds_profiler:
            return False
        self.gpu.no_kernels = "profiler-conflict", "the program started its own torch.profiler"
        self.cut(lambda: None)
        return True

    # Cuts

    def reselect(self) -> None:
        """Something else was chosen. No cut is needed: the totals are by line, and hold either way."""
        if self.recorder.active:
            self.recorder.forget_codes()
            self.hook.reconsider()
            self._adopt_running_frames(False)

    def _adopt_running_frames(self, all_threads: bool) -> None:
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            frames.append(frame)
            frame = frame.f_back
        classes = [self.selection.classify(frame.f_code, frame) for frame in reversed(frames)]
        self.recorder.reset_frames(all_threads)
        for frame, (kind, code_id, _) in zip(reversed(frames), classes):
            if kind != IGNORED:
                self.hook.watch_running(frame, kind)
                self.recorder.adopt(frame.f_code, kind, code_id, frame.f_lineno or 0)

    def cut(self, change: Callable[[], None] | None = None) -> None:
        """With `change`, the GPU mode ends, `change` runs, and everything starts again as the sessions ask."""
        with self._lock:
            self._cutter, now = threading.get_ident(), monotonic_ns()
            self.recorder.pause()
            try:
                self.hook.check()
                if self.recording and not (self.recorder.active or self.has_failed):
                    self.fail(MemoryError("the line recorder ran out of memory"))
                self._take_calls()
                self._folder.fold(now, is_last=change is not None)
                if change:
                    self.gpu.forget_mode()
                    change()
                    self._restart()
                elif self.gpu.mode:
                    self._folder.carry_on()
            finally:
                self._folder.since = monotonic_ns()
                self.paused_ns += self._folder.since - now
                self.recorder.resume()
                self._cutter = None
            for session in self.recording:
                session.begin_steps(self._folder.since)
        while self.after_cut:
            self.after_cut.pop(0)()
        interruption, self._background.interruption = self._background.interruption, None
        if interruption:
            raise interruption

    def _restart(self) -> None:
        for session in list(self.sessions):
            session.apply_change()
        was_counting, was_recording = self.recorder.counting_only, bool(self.recording)
        self.recording = [session for session in self.sessions if session.is_recording]
        is_needed = bool(self.recording) or any(session.counts_calls for session in self.sessions)
        recorder = self.recorder
        recorder.counting_only, recorder.logging = not self.recording, bool(self.recording)
        recorder.tick_on_call = any(session.counts_calls for session in self.sessions)
        if recorder.active and not is_needed or self.has_failed:
            recorder.active = False
            self.hook.detach()
        elif is_needed and not (recorder.active and was_counting == recorder.counting_only):
            recorder.forget_codes()
            self.hook.reconsider() if recorder.active else self.hook.attach()
            recorder.active, recorder.deadline = True, monotonic_ns() + TICK_NS
            self.probes.reset()
            self._adopt_running_frames(True)
        if was_recording and not self.recording:
            self.gpu.stop_extras()
        if self.recording and not self.has_failed:
            try:
                self.gpu.start(self.recording[-1].options)
            except Exception as error:
                self._folder.lose_mode(error)
        self.chunks.restart(monotonic_ns())

    def release(self) -> None:
        """Once no session is open, the next one starts afresh."""
        global _current
        if not self.sessions and _current is self:
            _current = None
