"""The line recorder in Python: the twin of recorder.c, and the description of what both do.

Hits and time are added up in a tree in shared memory, in which a node is one line under one chain
of calling lines. Each thread also logs when it was on which node.
"""

from __future__ import annotations

import os
import struct
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import RLock, get_ident
from time import monotonic_ns, process_time_ns
from types import CodeType, FrameType
from typing import Any

from syncprof.model.steps import FIRST_CALL_KEY
from syncprof.recording.lines import kinds
from syncprof.recording.lines.kinds import FUNCTION, IGNORED, MODULE, NEVER, REGION, CodeClass
from syncprof.recording.lines.python_tree import Tree
from syncprof.recording.lines.weak import ByIdentity
from syncprof.stream import layout
from syncprof.stream.layout import CHARGED_UNTIL, IDENT, IN_CALLBACK, LINE_START, NO_PATH, NODE
from syncprof.stream.ring import Ring

SHORT_NS = 1000  # nothing can be launched in less, so the log may merge such lines
MERGE_NS = 20_000  # the longest stretch that one merged log entry may cover
CPU_SAMPLE_NS = 200_000  # the CPU clock is slow to read: at most once in this time
NOTABLE_NS = 20_000  # a callback this long is marked, so that the log agrees with the counters
_LINE_ROW, _ROW = struct.Struct("qQ"), struct.Struct("4q")


@dataclass(slots=True)
class Frame:
    code_address: int
    context: int
    caller: int
    kind: int
    code_id: int
    started: int  # 0 for a resumption
    entered: int


@dataclass
class Thread:
    at: memoryview  # its row of the shared table
    last_was_short: bool = False
    logged_at: int = 0
    cpu_read_at: int = 0
    cpu_ns: int = 0
    probe_depth: Counter[int] = field(default_factory=Counter)
    frames: list[Frame] = field(default_factory=list)


class Recorder:
    def __init__(self, objects: tuple[Any, ...], views: tuple[memoryview, ...]) -> None:
        self._classify, self._on_probe, self._on_tick, self._on_boundary, self._on_call = objects[:5]
        self._on_module, self._module_numbers, self._disable = objects[5:]
        self._header, self._positions, nodes = views[:3]
        self._lines, self._marks, self._steps = map(Ring, views[3:])
        self._tree = Tree(self._header, nodes)
        self.active = False
        self.counting_only = False  # calls and probes are reported, lines are not recorded
        self.reports_calls = False  # call back after every outermost call
        self.deadline = NEVER  # tick at the first line after this time
        self.boundary_ns = -1  # report the end of every line that took this long; -1 for none
        self._pid = os.getpid()
        self._lock = RLock()  # of what threads share
        self._classes: ByIdentity[CodeClass] = ByIdentity()
        self._threads: dict[int, Thread] = {}

    @property
    def _is_on(self) -> bool:
        return self.active and self._pid == os.getpid()

    # sys.monitoring callbacks, from Python 3.12.

    def on_start(self, code: CodeType, offset: int) -> object:
        return self._enter(sys._getframe(1), resumed=False)

    def on_resume(self, code: CodeType, offset: int) -> object:
        return self._enter(sys._getframe(1), resumed=True)

    def on_throw(self, code: CodeType, offset: int, error: BaseException) -> None:
        self._enter(sys._getframe(1), resumed=True)

    def on_line(self, code: CodeType, line: int) -> None:
        if self._is_on:
            self._run_line(sys._getframe(1), line)

    def on_return(self, code: CodeType, offset: int, value: object) -> None:
        if self._is_on:
            self._leave(sys._getframe(1))

    # The trace function, before Python 3.12.

    def install(self, may_chain: bool) -> None:
        if sys.gettrace() is None:
            sys.settrace(self)

    def uninstall(self) -> None:
        if sys.gettrace() is self:
            sys.settrace(None)

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._is_on:
            return None
        if event == "line":
            if frame.f_lineno:
                self._run_line(frame, frame.f_lineno)
        elif event == "return":
            self._leave(frame)
        elif event == "call":
            kind, _, probe, first_offset = self._look_up(frame)
            if kind == IGNORED and not probe:
                return None
            frame.f_trace_lines = IGNORED < kind < REGION
            self._enter(frame, resumed=frame.f_lasti > first_offset)
        return self

    # Control.

    def forget_codes(self) -> None:
        self._classes = ByIdentity()

    def reclassify(self, code: CodeType, found: CodeClass) -> None:
        self._classes.set(code, found)

    def settle(self) -> int:
        """Bring every counter up to the present, and return it."""
        for thread in list(self._threads.values()):
            now = self._charge(thread)
            for frame in thread.frames:
                self._charge_detached(frame, now)
        return monotonic_ns()

    def reset(self) -> None:
        """Forget every thread's frames, whose returns will not be seen."""
        for thread in list(self._threads.values()):
            self._clear_frames(thread)
            thread.probe_depth.clear()

    def adopt(self, frames: list[tuple[CodeType, int, int, int]]) -> None:
        """Take on this thread's running frames: their code, kind, id, and line or module, outermost first."""
        thread = self._thread()
        outermost = next((frame for frame in thread.frames if frame.kind == FUNCTION), None)
        self._clear_frames(thread)
        boundary_ns, self.boundary_ns = self.boundary_ns, -1
        for code, kind, code_id, line in frames:
            self._begin(thread, code, kind, code_id, line * (kind == MODULE), max(line, 1))
            if outermost and outermost.code_address == id(code):
                thread.frames[-1].started = outermost.started
        self.boundary_ns = boundary_ns

    def position(self) -> tuple[int, int]:
        """This thread's node, and when it came there."""
        at = self._thread().at
        return at[NODE], at[LINE_START]

    def aside(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call it on no line's time."""
        thread = self._thread()
        start = self._charge(thread)
        thread.at[IN_CALLBACK] += 1
        try:
            return function(*arguments)
        finally:
            thread.at[IN_CALLBACK] -= 1
            end = thread.at[CHARGED_UNTIL] = monotonic_ns()
            if not thread.at[IN_CALLBACK] and end - start >= NOTABLE_NS:
                self._put(self._marks, _ROW.pack(start, thread.at[IDENT], layout.OURS, end - start))

    def mark(self, activity: int, value: int) -> None:
        self._put(self._marks, _ROW.pack(monotonic_ns(), get_ident() & 0xFFFFFFFF, activity, value))

    def step(self, key: int, start: int) -> None:
        """One has ended now. `start` is 0 where only its end is known."""
        now = monotonic_ns()
        self._put(self._steps, _ROW.pack(key << 32 | 1, start or now, now, now - (start or now)))

    # Events.

    def _put(self, ring: Ring, row: bytes) -> None:
        with self._lock:
            ring.put(row)

    def _thread(self) -> Thread:
        thread = self._threads.get(get_ident())
        if thread is None:
            with self._lock:
                count, now = len(self._threads), monotonic_ns()
                idle = (n for n, t in self._threads.items() if not (t.frames or t.at[IN_CALLBACK] or +t.probe_depth))
                if count >= layout.MAX_THREADS // 16 and (retired := next(idle, None)):
                    thread = self._threads.pop(retired)
                    self._log(thread, NEVER)
                else:
                    thread = Thread(self._positions[count * layout.THREAD_WORDS :][: layout.THREAD_WORDS])
                thread.at[IDENT], thread.at[LINE_START], thread.at[CHARGED_UNTIL] = get_ident() & 0xFFFFFFFF, now, now
                self._threads[get_ident()] = thread
                self._header[layout.THREAD_COUNT] = len(self._threads)
        return thread

    def _charge(self, thread: Thread) -> int:
        """Give the time so far to the thread's line, and return the present."""
        at, now = thread.at, monotonic_ns()
        if now - thread.cpu_read_at >= CPU_SAMPLE_NS:
            # A crowded core is often taken away at that system call, and the line has earned it.
            cpu, now = process_time_ns(), monotonic_ns()
            elapsed, unsampled = now - at[CHARGED_UNTIL], now - thread.cpu_read_at
            if not at[IN_CALLBACK] and elapsed >= 5 * CPU_SAMPLE_NS and unsampled <= elapsed + 2 * CPU_SAMPLE_NS:
                self._tree.add(at[NODE], layout.CPU, cpu - thread.cpu_ns)
                self._tree.add(at[NODE], layout.CPU_WALL, unsampled)
            thread.cpu_read_at, thread.cpu_ns = now, cpu
        elapsed, at[CHARGED_UNTIL] = now - at[CHARGED_UNTIL], now
        if not at[IN_CALLBACK] and elapsed > 0:
            self._tree.add(at[NODE], layout.WALL, elapsed)
        return now

    def _charge_detached(self, frame: Frame, now: int) -> None:
        if frame.context == NO_PATH:
            self._tree.add(frame.caller, layout.DETACHED, now - frame.entered)
        frame.entered = now

    def _look_up(self, frame: FrameType) -> CodeClass:
        if known := self._classes.get(frame.f_code):
            return known
        found = self.aside(self._classify, frame.f_code, frame)
        self.reclassify(frame.f_code, found)
        return found

    def _log(self, thread: Thread, now: int) -> None:
        start = thread.at[LINE_START]
        is_short = now - start < SHORT_NS
        if not (is_short and thread.last_was_short and start - thread.logged_at < MERGE_NS):
            self._put(self._lines, _LINE_ROW.pack(start, thread.at[IDENT] << 32 | thread.at[NODE]))
            thread.logged_at = start
        thread.last_was_short = is_short

    def _move_to(self, thread: Thread, node: int, is_line: bool, is_reported: bool = True) -> None:
        at = thread.at
        previous, start, now = at[NODE], at[LINE_START], self._charge(thread)
        self._log(thread, now)
        at[LINE_START], at[NODE] = now, node
        if is_reported and 0 <= self.boundary_ns <= now - start:
            self.aside(self._on_boundary, previous, node, is_line, start)

    def _clear_frames(self, thread: Thread) -> None:
        while thread.frames:
            self._charge_detached(thread.frames.pop(), monotonic_ns())
        self._move_to(thread, 0, False, is_reported=False)

    def _tick(self) -> None:
        self.deadline = monotonic_ns() + 1_000_000_000  # the callback sets the next, unless an exception cuts it short
        self.aside(self._on_tick)

    def _probe(self, thread: Thread, number: int, entering: bool, frame: FrameType) -> None:
        before = thread.probe_depth[number]
        thread.probe_depth[number] = max(before + (1 if entering else -1), 0)
        if before == (not entering):
            self.aside(self._on_probe, number, entering, frame)

    def _enter(self, frame: FrameType, resumed: bool) -> object:
        if not self._is_on:
            return None
        kind, code_id, probe, _ = self._look_up(frame)
        if kind == IGNORED and not probe:
            return self._disable
        thread, module = self._thread(), 0
        if kind == MODULE and not self.counting_only:
            called = frame.f_locals.get("self")
            module = self._module_numbers.get(id(called))
            module = self.aside(self._on_module, called, frame) if module is None else module
        if probe:
            self._probe(thread, probe, True, frame)
        if kind != IGNORED and self._is_on:
            line = frame.f_lineno or frame.f_code.co_firstlineno
            self._begin(thread, frame.f_code, kind, code_id, module, line if resumed else 0)
        return None

    def _push(self, thread: Thread, code: CodeType, kind: int, code_id: int, module: int) -> Frame:
        caller = thread.at[NODE]
        context = self._tree.context_under(caller, code_id, module)
        thread.frames.append(Frame(id(code), context, caller, kind, code_id, 0, monotonic_ns()))
        return thread.frames[-1]

    def _line_node(self, thread: Thread, frame: Frame, line: int) -> int:
        callers = (outer.caller for outer in thread.frames)
        return self._tree.line_node(frame.context, frame.code_id, line, callers)

    def _begin(self, thread: Thread, code: CodeType, kind: int, code_id: int, module: int, resumed_line: int) -> None:
        frame = self._push(thread, code, kind, code_id, module)
        frame.started = 0 if resumed_line else frame.entered
        if self.counting_only or (kind == MODULE and not module):
            return
        if not resumed_line and kind != MODULE:
            self._tree.add(self._tree.child(0, code_id, layout.CALLS), layout.HITS, 1)
        if kind >= REGION or resumed_line:
            node = self._line_node(thread, frame, module if kind == MODULE else 0 if kind == REGION else resumed_line)
            self._tree.add(node, layout.HITS, not resumed_line)
            self._move_to(thread, node, False)

    def _unwind_to(self, thread: Thread, code: CodeType) -> Frame | None:
        """Find the innermost frame of `code`, and drop frames above it whose returns were never seen."""
        for depth in range(len(thread.frames), 0, -1):
            if thread.frames[depth - 1].code_address == id(code):
                while len(thread.frames) > depth:
                    self._charge_detached(thread.frames.pop(), monotonic_ns())
                return thread.frames[-1]
        return None

    def _run_line(self, frame: FrameType, line: int) -> None:
        if monotonic_ns() >= self.deadline:
            self._tick()
        if not self._is_on or self.counting_only:
            return
        thread = self._thread()
        top = self._unwind_to(thread, frame.f_code)
        if top is None:  # it was running before recording began
            kind, code_id, *_ = self._look_up(frame)
            if kind == IGNORED or kind >= REGION:
                return
            top = self._push(thread, frame.f_code, kind, code_id, 0)
        if top.kind < REGION:
            node = self._line_node(thread, top, line)
            self._tree.add(node, layout.HITS, 1)
            self._move_to(thread, node, True)

    def _end(self, thread: Thread, top: Frame) -> None:
        now = monotonic_ns()
        self._charge_detached(thread.frames.pop(), now)
        self._move_to(thread, top.caller, False)
        if top.kind not in (FUNCTION, REGION) or any(frame.kind in (FUNCTION, REGION) for frame in thread.frames):
            return
        depth = thread.probe_depth
        is_step = top.started and not depth[kinds.USER_IMPORT] and not depth[kinds.LIBRARY_IMPORT]
        if is_step and not self.counting_only:
            self.step(FIRST_CALL_KEY + top.code_id, top.started)
        if self.reports_calls:
            self.aside(self._on_call, top.code_id, now - top.started if is_step else -1)

    def _leave(self, frame: FrameType) -> None:
        thread = self._thread()
        kind, _, probe, _ = self._look_up(frame)
        if kind != IGNORED and (top := self._unwind_to(thread, frame.f_code)):
            self._end(thread, top)
        if probe and self._is_on:
            self._probe(thread, probe, False, frame)
        # One line may hold the whole training loop, and never give a tick of its own.
        if probe and self._is_on and monotonic_ns() >= self.deadline:
            self._tick()
