"""The Python recorder's threads: which line each is on, and the time that it spends
there.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType

from syncprof.ipc import layout
from syncprof.ipc.layout import (
    CHARGED_UNTIL,
    IDENT,
    IN_CALLBACK,
    LINE_START,
    NO_PATH,
    NODE,
    THREAD_WORDS,
)
from syncprof.ipc.ring import Ring
from syncprof.runtime.tracing.kinds import NEVER
from syncprof.runtime.tracing.python_tree import Tree
from syncprof.runtime.tracing.recorder import Views
from syncprof.unpatched import RLock, get_ident, monotonic_ns, process_time_ns

SHORT_NS = 1000  # nothing can be launched in less, so the log may merge such lines
MERGE_NS = 20_000  # the longest stretch that one row of the log may cover
CPU_SAMPLE_NS = 200_000  # the CPU clock is slow to read: at most once in this time
# With this many threads, a new one takes the row of one that is idle.
REUSE_THREADS_AT = layout.MAX_THREADS // 16
_LINE_ROW = struct.Struct("qQq")
_MARK_ROW = struct.Struct("4q")


@dataclass(slots=True)
class CallFrame:
    code_address: int
    context: int  # the node that its lines hang under, or NO_PATH
    caller: int
    kind: int
    code_id: int
    entered: int
    started: int = 0  # 0 for a resumption


@dataclass
class Thread:
    at: memoryview  # its row of the shared table
    owner: int = 0  # the number of the block that it runs for
    owner_value: object = None  # of the context variable, when that was asked for
    is_stale: bool = False  # its frames are to be forgotten, which only it may do
    last_was_short: bool = False
    logged_at: int = 0
    tracing_ns: float = 0  # since the last row of the log
    cpu_read_at: int = 0
    cpu_ns: int = 0
    probe_depth: Counter[int] = field(default_factory=Counter)
    frames: list[CallFrame] = field(default_factory=list)


class Threads:
    def __init__(self, views: Views, tree: Tree, give_up: Callable[[], None]) -> None:
        self._views = views
        self._lines = Ring(views.lines)
        self._marks = Ring(views.marks)
        self._tree = tree
        self._give_up = give_up
        self._lock = RLock()
        self._by_ident: dict[int, Thread] = {}
        self.counts_time = True

    def all(self) -> list[Thread]:
        return list(self._by_ident.values())

    def current(self) -> Thread:
        thread = self._by_ident.get(get_ident()) or self._add()
        if thread.is_stale:
            thread.is_stale = False
            self.clear_frames(thread)
        return thread

    def _retire_idle(self) -> Thread | None:
        for ident, thread in self._by_ident.items():
            is_in_probe = any(thread.probe_depth.values())
            if not (thread.frames or thread.at[IN_CALLBACK] or is_in_probe):
                self._log(thread, NEVER)
                return self._by_ident.pop(ident)
        return None

    def _add(self) -> Thread:
        with self._lock:
            count = len(self._by_ident)
            thread = self._retire_idle() if count >= REUSE_THREADS_AT else None
            if thread is None and count >= layout.MAX_THREADS:
                self._give_up()
                return Thread(memoryview(bytearray(8 * THREAD_WORDS)).cast("q"))
            if thread is None:
                start = count * THREAD_WORDS
                thread = Thread(self._views.threads[start : start + THREAD_WORDS])
            now = monotonic_ns()
            thread.at[IDENT] = get_ident() & 0xFFFFFFFF
            thread.at[LINE_START] = now
            thread.at[CHARGED_UNTIL] = now
            self._by_ident[get_ident()] = thread
            self._views.header[layout.THREAD_COUNT] = len(self._by_ident)
            return thread

    def _sample_cpu(self, thread: Thread) -> int:
        """Give the process's CPU time to a line that ran long enough, and return the
        present.
        """
        at = thread.at
        cpu = process_time_ns()
        # A crowded core is often taken away at that system call, and the line has
        # earned it.
        now = monotonic_ns()
        elapsed = now - at[CHARGED_UNTIL]
        unsampled = now - thread.cpu_read_at
        is_long = elapsed >= 5 * CPU_SAMPLE_NS
        is_mostly_this_line = unsampled <= elapsed + 2 * CPU_SAMPLE_NS
        if is_long and is_mostly_this_line and not at[IN_CALLBACK]:
            self._tree.add(at[NODE], layout.CPU, cpu - thread.cpu_ns)
            self._tree.add(at[NODE], layout.CPU_WALL, unsampled)
        thread.cpu_read_at = now
        thread.cpu_ns = cpu
        return now

    def charge(self, thread: Thread) -> int:
        """Give the time so far to the thread's line, and return the present."""
        now = monotonic_ns()
        if not self.counts_time:
            return now
        if now - thread.cpu_read_at >= CPU_SAMPLE_NS:
            now = self._sample_cpu(thread)
        at = thread.at
        elapsed = now - at[CHARGED_UNTIL]
        at[CHARGED_UNTIL] = now
        if not at[IN_CALLBACK] and elapsed > 0:
            self._tree.add(at[NODE], layout.WALL, elapsed)
        return now

    def charge_detached(self, frame: CallFrame, now: int) -> None:
        """Give the time so far of a frame without a path to its caller."""
        if frame.context == NO_PATH:
            self._tree.add(frame.caller, layout.DETACHED, now - frame.entered)
        frame.entered = now

    def _log(self, thread: Thread, now: int) -> None:
        start = thread.at[LINE_START]
        is_short = now - start < SHORT_NS
        is_merged = (
            is_short and thread.last_was_short and start - thread.logged_at < MERGE_NS
        )
        if not is_merged:
            thread_and_node = thread.at[IDENT] << 32 | thread.at[NODE]
            row = _LINE_ROW.pack(start, thread_and_node, int(thread.tracing_ns))
            thread.tracing_ns = 0
            with self._lock:
                self._lines.put(row)
            thread.logged_at = start
        thread.last_was_short = is_short

    def mark(self, time: int, activity: int, value: int) -> None:
        row = _MARK_ROW.pack(time, get_ident() & 0xFFFFFFFF, activity, value)
        with self._lock:
            self._marks.put(row)

    def move_to(self, thread: Thread, node: int) -> int:
        """End the thread's line, and return the present."""
        now = self.charge(thread)
        self._log(thread, now)
        thread.at[LINE_START] = now
        thread.at[NODE] = node
        return now

    def pop_frame(self, thread: Thread) -> int:
        """Return the present."""
        now = monotonic_ns()
        self.charge_detached(thread.frames.pop(), now)
        return now

    def clear_frames(self, thread: Thread) -> None:
        while thread.frames:
            self.pop_frame(thread)
        self.move_to(thread, 0)

    def unwind_to(self, thread: Thread, code: CodeType) -> CallFrame | None:
        """Find the innermost frame of `code`, and drop frames above it whose returns
        were never seen.
        """
        for depth in range(len(thread.frames), 0, -1):
            if thread.frames[depth - 1].code_address == id(code):
                while len(thread.frames) > depth:
                    self.pop_frame(thread)
                return thread.frames[-1]
        return None
