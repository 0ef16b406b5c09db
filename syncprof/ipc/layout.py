"""What lies where in the shared memory, and what its rows mean. Every number is a 64-bit integer.

The C files repeat the numbers that they need; tests/unit/test_layout.py holds the two together.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from syncprof.ipc.ring import CONTROL_BYTES, Ring

MIB = 1 << 20
MAX_IDLE_S = 60  # for which a collector waits for its program's next recording

# Words of the header.
COLLECTOR_PID = 0
HEARTBEAT = 1  # the collector's clock, when it last showed that it is alive
FATAL_SIGNAL = 2  # the program is in our handler, and about to die of it
SIGNALLED_AT = 3
DEVICE_FLUSHED = 4  # the GPU reader has answered that signal
FINAL_REPORT_LENGTH = (
    5  # one more than the length of the report that answers it; 0 until there is one
)
NODE_COUNT = 6
THREAD_COUNT = 7
IS_ASKED = 8  # the program waits for an answer
# The rest are for a child: a process whose memory is read by the collector of its job.
NEEDS_ANALYSIS = (
    9  # it has GPU work, a rank or training steps, so its counters alone will not do
)
DISMISSED = 10  # the collector wants it to finish: ASKED_TO_FINISH, and then its own IS_FINISHING
HAS_LEFT = 11  # it will write nothing more
STEPS_SEEN = 12
TICKED_AT = 13
IS_LOADER_WORKER, SAMPLES, LOADING_NS = 14, 15, 16
HAS_STOPPED = 17  # it has ended itself, for --stop
AWAITS_SAVE = (
    18  # it will not exit until the job's collector has saved, and cleared this
)
JOB_COLLECTOR_PID = 19
ASKED_TO_FINISH, IS_FINISHING = 1, 2

# A node is one line under one chain of calling lines, run for one block or for none.
# Its counters only ever grow.
NODE_WORDS = 9
MAX_NODES = 1 << 19
PARENT, CODE, LINE, OWNER, HITS, WALL, CPU, CPU_WALL, DETACHED = range(NODE_WORDS)
# In place of a parent, once there are too many paths. The time of such a line is in its caller's DETACHED.
NO_PATH, NO_PATH_REPEATED = (
    -1,
    -2,
)  # the second: this line is also among its own callers
CALLS = -1  # in place of a line: the node counts its code's calls
MODULE_CODE = 0  # in place of a code id: the line is the number of an nn.Module

# Where each thread is now. A line is logged when it ends, so this is all that is known of the present one.
THREAD_WORDS, MAX_THREADS = 8, 4096
IDENT, NODE, LINE_START, CHARGED_UNTIL, IN_CALLBACK = range(5)

# Rows of `lines`: start, thread << 32 | node.
# Rows of `marks`: time, thread, one of these activities, and a value: 0 where it ends, and a name's number or 1.
OURS, GC, IMPORT, RANGE, FORWARD, BACKWARD, DATA, OPTIMIZER, CLOSURE = range(9)
CAPTURE, COLLECTIVE, CHECKPOINT, COMPILE, PEER_WAIT, SYNC_SITE, PAUSE = range(9, 16)
# Rows of `steps`: key << 32 | how many steps, the first one's start, the last one's end, the time in them,
# and their owner.
STEP_WORDS = 5
# Rows of `device`: one of these, start, end, correlation, and four more that go by the kind.
DEVICE_WORDS = 8
CALL_ROW = 1  # thread, name
WORK_ROW = 2  # device, stream, name, graph node
SYNC_ROW = 3  # device, stream, the awaited event
EVENT_ROW = 4  # -, stream, the event
STALL_ROW = 5  # a full queue held this call up
LOADING_ROW = 6  # GPU code was being loaded or compiled
COMPLETE_ROW = 7  # all records made before its start have been sent; then the number that CUPTI dropped
NODE_ROW = 8  # thread, a graph node that it captured
CLONE_ROW = 9  # a graph node, the one that it is a copy of

_TABLES = {
    "header": CONTROL_BYTES,
    "final_report": MIB,
    "threads": MAX_THREADS * THREAD_WORDS * 8,
    "nodes": MAX_NODES * NODE_WORDS * 8,
}
_RINGS = {
    "lines": 32,
    "marks": 16,
    "steps": 8,
    "device": 64,
    "names": 8,
    "messages": 16,
    "replies": 4,
}  # MiB
SIZE = sum(_TABLES.values()) + sum(
    CONTROL_BYTES + size * MIB for size in _RINGS.values()
)


class Shared:
    """Views of the whole. Pages that are never written take no memory."""

    def __init__(
        self, memory: memoryview, release: Callable[[int, int], None] | None = None
    ) -> None:
        views, rings, at = {}, {}, 0
        for name, size in _TABLES.items():
            views[name], at = memory[at : at + size], at + size
        for name, size in _RINGS.items():
            size = CONTROL_BYTES + size * MIB
            shifted = release and partial(
                lambda base, start, length: release(base + start, length), at
            )
            rings[name], at = Ring(memory[at : at + size], shifted), at + size
        self.header, self.threads, self.nodes = (
            views[name].cast("q") for name in ("header", "threads", "nodes")
        )
        self.final_report = views["final_report"]
        self.lines, self.marks, self.steps = (
            rings["lines"],
            rings["marks"],
            rings["steps"],
        )
        self.device, self.names = rings["device"], rings["names"]
        self.messages, self.replies = rings["messages"], rings["replies"]

    def counters(self) -> bytes:
        return self.nodes[: self.header[NODE_COUNT] * NODE_WORDS].tobytes()
