"""The line recorder in Python: the twin of recorder.c, and the description of what both do.

Hits and time are added up in a tree in shared memory, in which a node is one line under one chain
of calling lines, run for one owner (see runtime/owners.py). Each thread also logs when it was on which node.
"""

from __future__ import annotations

import struct
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from opcode import opname
from types import CodeType, FrameType
from typing import Any, NamedTuple

from syncprof.ipc import layout
from syncprof.ipc.layout import (
    CHARGED_UNTIL,
    IDENT,
    IN_CALLBACK,
    LINE_START,
    NO_PATH,
    NODE,
)
from syncprof.ipc.ring import Ring
from syncprof.model.steps import FIRST_CALL_KEY
from syncprof.runtime.tracing import kinds
from syncprof.runtime.tracing.kinds import (
    FUNCTION,
    IGNORED,
    MODULE,
    NEVER,
    REGION,
    CodeClass,
)
from syncprof.runtime.tracing.python_tree import Tree
from syncprof.runtime.tracing.weak import ByIdentity
from syncprof.unpatched import RLock, get_ident, monotonic_ns, process_time_ns, system

SHORT_NS = 1000  # nothing can be launched in less, so the log may merge such lines
MERGE_NS = 20_000  # the longest stretch that one merged log entry may cover
CPU_SAMPLE_NS = 200_000  # the CPU clock is slow to read: at most once in this time
NOTABLE_NS = (
    20_000  # a callback this long is marked, so that the log agrees with the counters
)
_LINE_ROW = struct.Struct("qQ")
_ROW = struct.Struct("4q")
_STEP_ROW = struct.Struct("5q")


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
    owner: int = 0  # the number of the block that it runs for
    owner_value: object = None  # of the context variable, when that was asked for
    is_stale: bool = False  # its frames are to be forgotten, which only it may do
    last_was_short: bool = False
    logged_at: int = 0
    cpu_read_at: int = 0
    cpu_ns: int = 0
    probe_depth: Counter[int] = field(default_factory=Counter)
    frames: list[Frame] = field(default_factory=list)


class Steps(NamedTuple):
    number: int
    start: int
    end: int
    busy_ns: int


class Recorder:
    def __init__(self, objects: tuple[Any, ...], views: tuple[memoryview, ...]) -> None:
        (
            self._classify,
            self._on_probe,
            self._on_tick,
            self._on_boundary,
            self._on_call,
        ) = objects[:5]
        self._on_module, self._on_owner = objects[5:7]
        self._module_numbers, self._owner_variable, self._disable = objects[7:]
        self._header, self._positions, nodes = views[:3]
        self._lines, self._marks, self._steps = map(Ring, views[3:])
        self._tree = Tree(self._header, nodes, self._give_up)
        self.active = False
        self.counting_only = (
            False  # calls and probes are reported, lines are not recorded
        )
        self.reports_calls = False  # call back after every outermost call
        self.follows_owners = False  # without it, every node's owner is 0
        self.failed_at = 0  # when it ran out of room
        self.uncaught_exit: SystemExit | None = None  # that left the outermost frame
        self._exiting_frame = 0
        self._revision = 0  # counts the changes that make a callback's answer stale
        self._unsent_steps: dict[tuple[int, int], Steps] = {}  # by key and owner
        self.deadline = NEVER  # tick at the first line after this time
        self.boundary_ns = (
            -1
        )  # report the end of every line that took this long; -1 for none
        self._pid = system.getpid()
        self._lock = RLock()  # of what threads share
        self._classes: ByIdentity[CodeClass] = ByIdentity()
        self._threads: dict[int, Thread] = {}

    @property
    def _is_on(self) -> bool:
        return self.active and self._pid == system.getpid()

    def _give_up(self) -> None:
        self.active = False
        self.failed_at = self.failed_at or monotonic_ns()

    # sys.monitoring callbacks, from Python 3.12.

    def on_start(self, code: CodeType, offset: int) -> object:
        return self._enter(sys._getframe(1), resumed=False)

    def on_resume(self, code: CodeType, offset: int) -> object:
        return self._enter(sys._getframe(1), resumed=True)

    def on_throw(self, code: CodeType, offset: int, error: BaseException) -> None:
        self._enter(sys._getframe(1), resumed=True)

    def on_line(self, code: CodeType, line: int) -> object:
        if not self._is_on:
            return None
        is_wanted = self._run_line(sys._getframe(1), line)
        return None if is_wanted else self._disable

    def on_return(self, code: CodeType, offset: int, value: object) -> None:
        if self._is_on:
            self._leave(sys._getframe(1))

    def on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        frame = sys._getframe(1)
        if isinstance(error, SystemExit) and not frame.f_back:
            self.uncaught_exit = error
        if self._is_on:
            self._leave(frame)

    # The trace function, before Python 3.12.

    def install(self, may_chain: bool) -> None:
        # An earlier recording cannot take its trace function from other threads.
        if sys.gettrace() is None or isinstance(sys.gettrace(), Recorder):
            sys.settrace(self)

    def uninstall(self) -> None:
        if sys.gettrace() is self:
            sys.settrace(None)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_on:
            self.uninstall()
            return None
        if not frame.f_back:
            self._follow_exit(frame, event, argument)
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

    def _follow_exit(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "exception" and isinstance(argument[1], SystemExit):
            self.uncaught_exit = argument[1]
            self._exiting_frame = id(frame)
        elif event == "return" and id(frame) == self._exiting_frame:
            self._exiting_frame = 0
            if opname[frame.f_code.co_code[frame.f_lasti]] == "RETURN_VALUE":
                self.uncaught_exit = None  # it was caught

    # Control.

    def forget_codes(self) -> None:
        self._revision += 1
        self._classes = ByIdentity()

    def forget_owners(self) -> None:
        self._revision += 1
        for thread in list(self._threads.values()):
            thread.owner_value = None

    def reclassify(self, code: CodeType, found: CodeClass) -> None:
        self._revision += 1
        self._classes.set(code, found)

    def settle(self) -> int:
        """Bring every counter up to the present, and return it."""
        for thread in list(self._threads.values()):
            now = self._charge(thread)
            for frame in list(thread.frames):
                self._charge_detached(frame, now)
        self._send_steps()
        return self.failed_at or monotonic_ns()

    def reset(self) -> None:
        """Forget every thread's frames, whose returns will not be seen."""
        for thread in list(self._threads.values()):
            thread.is_stale = True
            self._move_to(thread, 0, False, is_reported=False)
            thread.probe_depth.clear()

    def adopt(self, frames: list[tuple[CodeType, int, int, int]]) -> None:
        """Take on this thread's running frames: their code, kind, id, and line or module, outermost first."""
        thread = self._thread()
        self._update_owner(thread)
        outermost = next(
            (frame for frame in thread.frames if frame.kind == FUNCTION), None
        )
        self._clear_frames(thread)
        for code, kind, code_id, line in frames:
            self._begin(
                thread,
                code,
                kind,
                code_id,
                line * (kind == MODULE),
                max(line, 1),
                is_reported=False,
            )
            if outermost and outermost.code_address == id(code):
                thread.frames[-1].started = outermost.started

    def position(self) -> tuple[int, int]:
        """This thread's node, and when it came there."""
        at = self._thread().at
        return at[NODE], at[LINE_START]

    def call_untimed(self, function: Callable[..., Any], *arguments: object) -> Any:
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
                self._put(
                    self._marks,
                    _ROW.pack(start, thread.at[IDENT], layout.OURS, end - start),
                )

    def swap_depths(self, callbacks: int, tracing: int) -> tuple[int, int]:
        """Set how deep this thread is in our callbacks, and return what that was.

        The second is the interpreter's own count, which stops all tracing. Only C can set it.
        """
        thread = self._thread()
        self._charge(thread)
        before = thread.at[IN_CALLBACK]
        thread.at[IN_CALLBACK] = callbacks
        return before, tracing

    def mark(self, activity: int, value: int) -> None:
        self._put(
            self._marks,
            _ROW.pack(monotonic_ns(), get_ident() & 0xFFFFFFFF, activity, value),
        )

    def step(self, key: int, start: int) -> None:
        """One has ended now. `start` is 0 where only its end is known."""
        now = monotonic_ns()
        thread = self._thread()
        self._update_owner(thread)
        steps = Steps(1, start or now, now, now - (start or now))
        with self._lock:
            earlier = self._unsent_steps.get((key, thread.owner))
            if earlier:
                steps = Steps(
                    earlier.number + 1,
                    earlier.start,
                    now,
                    earlier.busy_ns + steps.busy_ns,
                )
            self._unsent_steps[key, thread.owner] = steps
        self._send_steps()

    # Events.

    def _send_steps(self) -> None:
        """Those that do not fit wait, and go several to a row."""
        with self._lock:
            for (key, owner), steps in list(self._unsent_steps.items()):
                row = _STEP_ROW.pack(key << 32 | steps.number, *steps[1:], owner)
                if self._steps.put(row):
                    self._unsent_steps.pop((key, owner), None)

    def _update_owner(self, thread: Thread) -> None:
        """Tasks and greenlets take turns in a thread unannounced, but each has a context."""
        if not self.follows_owners:
            thread.owner = 0
            return
        value = self._owner_variable.get(None)
        if value is not None and value is thread.owner_value:
            return
        revision = None
        while revision != self._revision:
            revision = self._revision
            thread.owner = self.call_untimed(self._on_owner)
            thread.owner_value = self._owner_variable.get(None)

    def _put(self, ring: Ring, row: bytes) -> None:
        with self._lock:
            ring.put(row)

    def _thread(self) -> Thread:
        thread = self._threads.get(get_ident()) or self._add_thread()
        if thread.is_stale:
            thread.is_stale = False
            self._clear_frames(thread)
        return thread

    def _retire_idle_thread(self) -> Thread | None:
        for ident, thread in self._threads.items():
            if not (thread.frames or thread.at[IN_CALLBACK] or +thread.probe_depth):
                self._log(thread, NEVER)
                return self._threads.pop(ident)
        return None

    def _add_thread(self) -> Thread:
        with self._lock:
            count = len(self._threads)
            thread = None
            if count >= layout.MAX_THREADS // 16:
                thread = self._retire_idle_thread()
            if thread is None and count >= layout.MAX_THREADS:
                self._give_up()
                return Thread(memoryview(bytearray(8 * layout.THREAD_WORDS)).cast("q"))
            if thread is None:
                thread = Thread(
                    self._positions[count * layout.THREAD_WORDS :][
                        : layout.THREAD_WORDS
                    ]
                )
            thread.at[IDENT] = get_ident() & 0xFFFFFFFF
            thread.at[LINE_START] = thread.at[CHARGED_UNTIL] = monotonic_ns()
            self._threads[get_ident()] = thread
            self._header[layout.THREAD_COUNT] = len(self._threads)
            return thread

    def _charge(self, thread: Thread) -> int:
        """Give the time so far to the thread's line, and return the present."""
        at, now = thread.at, monotonic_ns()
        if self.failed_at:
            return now
        if now - thread.cpu_read_at >= CPU_SAMPLE_NS:
            # A crowded core is often taken away at that system call, and the line has earned it.
            cpu, now = process_time_ns(), monotonic_ns()
            elapsed, unsampled = now - at[CHARGED_UNTIL], now - thread.cpu_read_at
            if (
                not at[IN_CALLBACK]
                and elapsed >= 5 * CPU_SAMPLE_NS
                and unsampled <= elapsed + 2 * CPU_SAMPLE_NS
            ):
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
        revision = None
        while revision != self._revision:  # another thread may change the selection
            revision = self._revision
            found = self.call_untimed(self._classify, frame.f_code, frame)
            self._classes.set(frame.f_code, found)
        return found

    def _log(self, thread: Thread, now: int) -> None:
        start = thread.at[LINE_START]
        is_short = now - start < SHORT_NS
        if not (
            is_short and thread.last_was_short and start - thread.logged_at < MERGE_NS
        ):
            self._put(
                self._lines,
                _LINE_ROW.pack(start, thread.at[IDENT] << 32 | thread.at[NODE]),
            )
            thread.logged_at = start
        thread.last_was_short = is_short

    def _move_to(
        self, thread: Thread, node: int, is_line: bool, is_reported: bool = True
    ) -> None:
        at = thread.at
        previous, start, now = at[NODE], at[LINE_START], self._charge(thread)
        self._log(thread, now)
        at[LINE_START], at[NODE] = now, node
        if is_reported and 0 <= self.boundary_ns <= now - start:
            self.call_untimed(self._on_boundary, previous, node, is_line, start)

    def _clear_frames(self, thread: Thread) -> None:
        while thread.frames:
            self._charge_detached(thread.frames.pop(), monotonic_ns())
        self._move_to(thread, 0, False, is_reported=False)

    def _tick(self) -> None:
        self.deadline = (
            monotonic_ns() + 1_000_000_000
        )  # the callback sets the next, unless an exception cuts it short
        self.call_untimed(self._on_tick)

    def _probe(
        self, thread: Thread, number: int, entering: bool, frame: FrameType
    ) -> None:
        before = thread.probe_depth[number]
        thread.probe_depth[number] = max(before + (1 if entering else -1), 0)
        if before == (not entering):
            self.call_untimed(self._on_probe, number, entering, frame)

    def _enter(self, frame: FrameType, resumed: bool) -> object:
        if not self._is_on:
            return None
        revision = self._revision
        kind, code_id, probe, _ = self._look_up(frame)
        if kind == IGNORED and not probe:
            return self._disable if revision == self._revision else None
        thread, module = self._thread(), 0
        if kind == MODULE and not self.counting_only:
            called = frame.f_locals.get("self")
            module = self._module_numbers.get(id(called))
            module = (
                self.call_untimed(self._on_module, called, frame)
                if module is None
                else module
            )
        if probe:
            self._probe(thread, probe, True, frame)
        if kind != IGNORED:
            self._update_owner(thread)
        if kind != IGNORED and self._is_on:
            line = frame.f_lineno or frame.f_code.co_firstlineno
            self._begin(
                thread, frame.f_code, kind, code_id, module, line if resumed else 0
            )
        return None

    def _push(
        self, thread: Thread, code: CodeType, kind: int, code_id: int, module: int
    ) -> Frame:
        caller = thread.at[NODE]
        context = self._tree.context_under(caller, code_id, module, thread.owner)
        thread.frames.append(
            Frame(id(code), context, caller, kind, code_id, 0, monotonic_ns())
        )
        return thread.frames[-1]

    def _line_node(self, thread: Thread, frame: Frame, line: int) -> int:
        callers = (outer.caller for outer in thread.frames)
        return self._tree.line_node(
            frame.context, frame.code_id, line, thread.owner, callers
        )

    def _begin(
        self,
        thread: Thread,
        code: CodeType,
        kind: int,
        code_id: int,
        module: int,
        resumed_line: int,
        is_reported: bool = True,
    ) -> None:
        frame = self._push(thread, code, kind, code_id, module)
        frame.started = 0 if resumed_line else frame.entered
        if self.counting_only or (kind == MODULE and not module):
            return
        if not resumed_line and kind != MODULE:
            self._tree.add(
                self._tree.child(0, code_id, layout.CALLS, thread.owner), layout.HITS, 1
            )
        if kind >= REGION or resumed_line:
            node = self._line_node(
                thread,
                frame,
                module if kind == MODULE else 0 if kind == REGION else resumed_line,
            )
            self._tree.add(node, layout.HITS, not resumed_line)
            self._move_to(thread, node, False, is_reported)

    def _unwind_to(self, thread: Thread, code: CodeType) -> Frame | None:
        """Find the innermost frame of `code`, and drop frames above it whose returns were never seen."""
        for depth in range(len(thread.frames), 0, -1):
            if thread.frames[depth - 1].code_address == id(code):
                while len(thread.frames) > depth:
                    self._charge_detached(thread.frames.pop(), monotonic_ns())
                return thread.frames[-1]
        return None

    def _run_line(self, frame: FrameType, line: int) -> bool:
        """Returns False if such lines are not recorded at present."""
        if monotonic_ns() >= self.deadline:
            self._tick()
        revision = self._revision
        if not self._is_on:
            return True
        if self.counting_only:
            return revision != self._revision
        thread = self._thread()
        self._update_owner(thread)
        top = self._unwind_to(thread, frame.f_code)
        if top is None:  # it was running before recording began
            kind, code_id, *_ = self._look_up(frame)
            if kind == IGNORED or kind >= REGION:
                return revision != self._revision
            top = self._push(thread, frame.f_code, kind, code_id, 0)
        if top.kind < REGION:
            node = self._line_node(thread, top, line)
            self._tree.add(node, layout.HITS, 1)
            self._move_to(thread, node, True)
        return True

    def _end(self, thread: Thread, top: Frame) -> None:
        now = monotonic_ns()
        self._charge_detached(thread.frames.pop(), now)
        self._move_to(thread, top.caller, False)
        if top.kind not in (FUNCTION, REGION) or any(
            frame.kind in (FUNCTION, REGION) for frame in thread.frames
        ):
            return
        depth = thread.probe_depth
        is_step = (
            top.started
            and not depth[kinds.USER_IMPORT]
            and not depth[kinds.LIBRARY_IMPORT]
        )
        if is_step and not self.counting_only:
            self.step(FIRST_CALL_KEY + top.code_id, top.started)
        if self.reports_calls:
            self.call_untimed(
                self._on_call, top.code_id, now - top.started if is_step else -1
            )

    def _leave(self, frame: FrameType) -> None:
        thread = self._thread()
        kind, _, probe, _ = self._look_up(frame)
        # Code that another thread has taken out of the selection may still have a frame.
        is_innermost = thread.frames and thread.frames[-1].code_address == id(
            frame.f_code
        )
        if kind != IGNORED or is_innermost:
            top = self._unwind_to(thread, frame.f_code)
            if top:
                self._end(thread, top)
        if probe and self._is_on:
            self._probe(thread, probe, False, frame)
        # One line may hold the whole training loop, and never give a tick of its own.
        if probe and self._is_on and monotonic_ns() >= self.deadline:
            self._tick()
