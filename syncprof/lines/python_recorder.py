"""The line recorder in Python: the twin of recorder.c, and the description of what both do.

Hits and time are added up in a tree, in which a node is one line under one chain of calling
lines. While `logging` is set, each thread also logs when it moved to which node.
"""

from __future__ import annotations

import sys
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import RLock, get_ident
from time import monotonic_ns, process_time_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from syncprof.lines.kinds import FUNCTION, IGNORED, NEVER, PROBE, REGION, CodeClass

SHORT_NS = 1000  # nothing can be launched in less, so the log may merge such lines
MERGE_NS = 20_000  # the longest stretch that one merged log entry may cover
CPU_SAMPLE_NS = 200_000  # the CPU clock is slow to read: at most once in this time
HITS, WALL, CPU, CPU_WALL = range(4)
_tree_lock = RLock()


class Frame(NamedTuple):
    code: CodeType
    context: int
    caller: int
    kind: int
    code_id: int
    started: int


@dataclass
class Thread:
    line_start: int
    charged_until: int
    node: int = 0
    in_callback: int = 0
    last_was_short: bool = False
    cpu_read_at: int = 0
    cpu_ns: int = 0
    probe_depth: Counter[int] = field(default_factory=Counter)
    frames: list[Frame] = field(default_factory=list)
    log: array[int] = field(default_factory=lambda: array("q"))


class Recorder:
    def __init__(
        self,
        classify: Callable[[CodeType, FrameType], CodeClass],
        on_probe: Callable[[int, bool, FrameType], None],
        on_tick: Callable[[], None],
        on_boundary: Callable[[int, int, bool, int], None],
        disable: object,
    ) -> None:
        self._classify, self._on_probe, self._on_tick = classify, on_probe, on_tick
        self._on_boundary, self._disable = on_boundary, disable
        self.active = self.logging = False
        self.counting_only = False  # outermost calls are noted, lines are not
        self.tick_on_call = False  # tick after every outermost call
        self.deadline = NEVER  # tick at the first line after this time
        self.boundary_ns = -1  # report the end of every line that took this long; -1 for none
        self._pauses = self._reset_at = 0
        self._nodes = [(0, -1, 0)]
        self._contexts = [0]
        self._counters = [[0, 0, 0, 0]]
        self._children: dict[tuple[int, int, int], int] = {}
        self._codes: dict[int, tuple[CodeClass, CodeType]] = {}
        self._call_counts: Counter[int] = Counter()
        self._outer_calls = array("q")
        self._threads: dict[int, Thread] = {}

    # sys.monitoring callbacks, from Python 3.12.

    def on_start(self, code: CodeType, offset: int) -> object:
        return self._started(sys._getframe(1), resumed=False)

    def on_resume(self, code: CodeType, offset: int) -> object:
        return self._started(sys._getframe(1), resumed=True)

    def on_throw(self, code: CodeType, offset: int, error: BaseException) -> None:
        self._started(sys._getframe(1), resumed=True)

    def on_line(self, code: CodeType, line: int) -> None:
        if self.active:
            self._run_line(sys._getframe(1), line)

    def on_return(self, code: CodeType, offset: int, value: object) -> None:
        if self.active:
            self._leave(sys._getframe(1))

    # The trace function, before Python 3.12.

    def install(self, may_chain: bool) -> None:
        if sys.gettrace() is None:
            sys.settrace(self)

    def uninstall(self) -> None:
        if sys.gettrace() is self:
            sys.settrace(None)

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self.active:
            return None
        if event == "line":
            if frame.f_lineno:
                self._run_line(frame, frame.f_lineno)
        elif event == "return":
            self._leave(frame)
        elif event == "call":
            kind, _, first_offset = self._look_up(frame)
            if kind == IGNORED:
                return None
            frame.f_trace_lines = kind < REGION
            self._started(frame, resumed=frame.f_lasti > first_offset)
        return self

    # Control and results.

    def pause(self) -> None:
        self._charge_all()
        self._pauses += 1

    def resume(self) -> None:
        self._charge_all()
        self._pauses -= 1
        for thread in list(self._threads.values()):
            thread.cpu_read_at, thread.cpu_ns = monotonic_ns(), process_time_ns()

    def forget_codes(self) -> None:
        self._codes = {}

    def reset_frames(self, all_threads: bool) -> None:
        self._charge_all()
        self._reset_at = monotonic_ns()
        for thread in list(self._threads.values()) if all_threads else [self._thread()]:
            thread.frames, thread.node = [], 0
            if all_threads:
                thread.probe_depth.clear()
            if self.logging:
                self._log(thread, self._reset_at)
            thread.line_start = self._reset_at

    def adopt(self, code: CodeType, kind: int, code_id: int, line: int) -> None:
        """Take on a frame of this thread that is already running."""
        self._enter(code, kind, code_id, max(line, 1))

    def current_node(self) -> int:
        return self._thread().node

    def line_start(self) -> int:
        return self._thread().line_start

    def add_time(self, node: int, nanoseconds: int) -> None:
        self._counters[node][WALL] += nanoseconds

    def describe_node(self, node: int) -> tuple[int, int, int]:
        """Its parent, code id and line."""
        return self._nodes[node]

    def take_counters(self) -> list[tuple[int, ...]]:
        """(node, hits, wall, CPU time, wall time over which the CPU was sampled) since the last take."""
        self._charge_all()
        rows = [(node, *row) for node, row in enumerate(self._counters) if node and any(row)]
        for node, *_ in rows:
            self._counters[node] = [0, 0, 0, 0]
        return rows

    def take_call_counts(self) -> bytes:
        counts, self._call_counts = self._call_counts, Counter()
        return array("q", (counts[code_id] for code_id in range(max(counts, default=-1) + 1))).tobytes()

    def take_outer_calls(self) -> bytes:
        """(code id, start, end) of each outermost call. The start is 0 if it was a resumption."""
        calls, self._outer_calls = self._outer_calls, array("q")
        return calls.tobytes()

    def take_logs(self) -> list[tuple[int, bytes]]:
        """Each thread's (time, node) pairs."""
        logs = []
        for ident, thread in list(self._threads.items()):
            logs.append((ident, thread.log.tobytes()))
            thread.log = array("q", [monotonic_ns(), thread.node] if thread.node else [])
        return logs

    # Events.

    def _thread(self) -> Thread:
        thread = self._threads.get(get_ident())
        if thread is None:
            thread = self._threads[get_ident()] = Thread(self._reset_at, monotonic_ns())
        return thread

    def _charge_all(self) -> None:
        now = monotonic_ns()
        for thread in list(self._threads.values()):
            self._charge(thread, now)

    def _charge(self, thread: Thread, now: int) -> None:
        elapsed, thread.charged_until = now - thread.charged_until, now
        if self._pauses or thread.in_callback or elapsed < 0:
            return
        counters = self._counters[thread.node]
        counters[WALL] += elapsed
        unsampled = now - thread.cpu_read_at
        if unsampled >= CPU_SAMPLE_NS:
            cpu = process_time_ns()
            if elapsed >= 5 * CPU_SAMPLE_NS and unsampled <= elapsed + 2 * CPU_SAMPLE_NS:
                counters[CPU] += cpu - thread.cpu_ns
                counters[CPU_WALL] += unsampled
            thread.cpu_read_at, thread.cpu_ns = now, cpu

    def _call_back(self, callback: Callable[..., Any], *arguments: object) -> Any:
        thread = self._thread()
        self._charge(thread, monotonic_ns())
        thread.in_callback += 1
        try:
            return callback(*arguments)
        finally:
            thread.in_callback -= 1
            thread.charged_until = monotonic_ns()

    def _tick(self) -> None:
        self.deadline = NEVER
        self._call_back(self._on_tick)

    def _look_up(self, frame: FrameType) -> CodeClass:
        code = frame.f_code
        known = self._codes.get(id(code))
        if known is None:
            known = self._codes[id(code)] = self._call_back(self._classify, code, frame), code
        return known[0]

    def _child(self, *key: int) -> int:
        parent, code_id, line = key
        node = self._children.get((parent, code_id, line))
        if node is None:
            # A line that is among its own callers is not added again: recursion stays small.
            caller = parent
            while caller and self._nodes[caller][1:] != (code_id, line):
                caller = self._nodes[caller][0]
            with _tree_lock:
                node = self._children[parent, code_id, line] = len(self._nodes)
                self._contexts.append(parent if caller else node)
                self._counters.append([0, 0, 0, 0])
                self._nodes.append((parent, code_id, line))
        return node

    def _log(self, thread: Thread, now: int) -> None:
        is_short, log = now - thread.line_start < SHORT_NS, thread.log
        if is_short and thread.last_was_short and log and now - log[-2] < MERGE_NS:
            log[-1] = thread.node
        else:
            log.extend((now, thread.node))
        thread.last_was_short = is_short

    def _move_to(self, thread: Thread, node: int, is_line: bool) -> None:
        now, previous, start = monotonic_ns(), thread.node, thread.line_start
        self._charge(thread, now)
        thread.node = node
        if self.logging:
            self._log(thread, now)
        thread.line_start = now
        if 0 <= self.boundary_ns <= now - start:
            self._call_back(self._on_boundary, previous, node, is_line, start)
            thread.line_start = thread.charged_until

    def _started(self, frame: FrameType, resumed: bool) -> object:
        if not self.active:
            return None
        kind, code_id, _ = self._look_up(frame)
        if kind == IGNORED:
            return self._disable
        if kind == PROBE:
            depth = self._thread().probe_depth
            depth[code_id] += 1
            if depth[code_id] == 1:
                self._call_back(self._on_probe, code_id, True, frame)
        else:
            line = frame.f_lineno or frame.f_code.co_firstlineno
            self._enter(frame.f_code, kind, code_id, line if resumed else 0)
        return None

    def _enter(self, code: CodeType, kind: int, code_id: int, resumed_line: int) -> None:
        thread = self._thread()
        context, started = self._contexts[thread.node], 0 if resumed_line else monotonic_ns()
        thread.frames.append(Frame(code, context, thread.node, kind, code_id, started))
        if self.counting_only:
            return
        self._call_counts[code_id] += not resumed_line
        if kind == REGION or resumed_line:
            node = self._child(context, code_id, 0 if kind == REGION else resumed_line)
            self._counters[node][HITS] += not resumed_line
            self._move_to(thread, node, False)

    @staticmethod
    def _unwind_to(thread: Thread, code: CodeType) -> Frame | None:
        """Find the innermost frame of `code`, and drop frames above it whose returns were never seen."""
        for depth in range(len(thread.frames), 0, -1):
            if thread.frames[depth - 1].code is code:
                del thread.frames[depth:]
                return thread.frames[-1]
        return None

    def _run_line(self, frame: FrameType, line: int) -> None:
        if monotonic_ns() >= self.deadline:
            self._tick()
        if not self.active or self.counting_only:
            return
        thread = self._thread()
        top = self._unwind_to(thread, frame.f_code)
        if top is None:  # it was running before recording began
            kind, code_id, _ = self._look_up(frame)
            if kind == IGNORED or kind >= REGION:
                return
            top = Frame(frame.f_code, self._contexts[thread.node], thread.node, kind, code_id, 0)
            thread.frames.append(top)
        if top.kind != REGION:
            node = self._child(top.context, top.code_id, line)
            self._counters[node][HITS] += 1
            self._move_to(thread, node, True)

    def _leave(self, frame: FrameType) -> None:
        thread = self._thread()
        kind, code_id, _ = self._look_up(frame)
        if kind == PROBE and thread.probe_depth[code_id]:
            thread.probe_depth[code_id] -= 1
            if not thread.probe_depth[code_id]:
                self._call_back(self._on_probe, code_id, False, frame)
        top = self._unwind_to(thread, frame.f_code)
        if top is None:
            return
        thread.frames.pop()
        now = monotonic_ns()
        self._move_to(thread, top.caller, False)
        if top.kind in (FUNCTION, REGION) and not any(f.kind in (FUNCTION, REGION) for f in thread.frames):
            self._outer_calls.extend((top.code_id, top.started, now))
            if self.tick_on_call or now >= self.deadline:
                self._tick()
                # A tick that starts recording adopts the running frames, and this one is among them still.
                if adopted := self._unwind_to(thread, frame.f_code):
                    thread.frames.pop()
                    self._move_to(thread, adopted.caller, False)
