"""What a line recorder does, and the choice between the one in C and the one in Python.

A recorder adds up hits and time in a tree in shared memory. A node is one line under
one chain of calling lines, run for one owner (see runtime/owners.py). Each thread also
logs when it was on which node.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from syncprof.importing import import_ours
from syncprof.ipc.layout import Shared
from syncprof.runtime import console, extensions
from syncprof.runtime.tracing.kinds import CodeClass


class Callbacks(NamedTuple):
    """What a recorder asks of the rest of syncprof. Their time is on no line."""

    classify: Callable[[CodeType, FrameType], CodeClass]
    # The probe, whether it is entered or left, and its frame.
    on_probe: Callable[[int, bool, FrameType], None]
    on_tick: Callable[[], None]
    # The node that was left, the next, whether that is a new line, and when the first
    # began.
    on_boundary: Callable[[int, int, bool, int], None]
    # The code id, and the call's duration or -1 if it is no step.
    on_call: Callable[[int, int], None]
    # Numbers an nn.Module that is not in `module_numbers`.
    on_module: Callable[[Any, FrameType], int]
    owner_number: Callable[[], int]
    module_numbers: dict[int, int]  # by id()
    owner_variable: ContextVar[Any]
    disable: object  # sys.monitoring.DISABLE


class Views(NamedTuple):
    """The parts of the shared memory that a recorder writes."""

    header: memoryview
    threads: memoryview
    nodes: memoryview
    lines: memoryview
    marks: memoryview
    steps: memoryview


class RunningFrame(NamedTuple):
    code: CodeType
    kind: int
    code_id: int
    line: int  # or the number of the nn.Module


class Recorder(Protocol):
    is_native: bool
    active: bool
    counting_only: bool  # calls and probes are reported, but lines are not recorded
    reports_calls: bool  # on_call follows every outermost call
    follows_owners: bool  # without it, every node's owner is 0
    deadline: int  # on_tick comes at the first line after this time
    boundary_ns: int  # on_boundary follows every line that took this long; -1 for none
    # What tracing costs the program, which the log passes on. See calibration.py.
    line_cost_ns: float
    instruction_cost_ns: float
    call_cost_ns: float
    other_call_cost_ns: float  # of code that is not recorded
    failed_at: int  # when it ran out of room, or 0
    uncaught_exit: SystemExit | None  # the one that left the outermost frame

    def forget_codes(self) -> None:
        """Classify all code again."""

    def forget_owners(self) -> None:
        """Ask for each thread's owner again."""

    def reclassify(self, code: CodeType, found: CodeClass) -> None: ...

    def settle(self) -> int:
        """Bring every counter up to the present, and return that time."""

    def reset(self) -> None:
        """Forget every thread's frames, whose returns will not be seen."""

    def adopt(self, frames: list[RunningFrame]) -> None:
        """Take on this thread's running frames, outermost first."""

    def position(self) -> tuple[int, int]:
        """Return this thread's node, and when it came there."""

    def call_untimed(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a function on no line's time."""

    def swap_depths(self, callbacks: int, tracing: int) -> tuple[int, int]:
        """Set how deep this thread is in our callbacks, and return what that was.

        `tracing` is the interpreter's own count, which stops all tracing. Only C can
        set it.
        """

    def mark(self, activity: int, value: int) -> None:
        """Log that an activity of this thread begins or ends now."""

    def step(self, key: int, start: int) -> None:
        """Log a step that ends now. `start` is 0 where only its end is known."""

    # Callbacks for sys.monitoring, from Python 3.12.

    def on_start(self, code: CodeType, offset: int) -> object: ...
    def on_resume(self, code: CodeType, offset: int) -> object: ...
    def on_throw(self, code: CodeType, offset: int, error: BaseException) -> None: ...
    def on_line(self, code: CodeType, line: int) -> object: ...
    def on_return(self, code: CodeType, offset: int, value: object) -> None: ...
    def on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None: ...

    # The trace function, before Python 3.12.

    def install(self, may_chain: bool) -> None: ...
    def uninstall(self) -> None: ...
    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any: ...


def create_recorder(callbacks: Callbacks, shared: Shared) -> Recorder:
    module = extensions.load("tracing._recorder")
    if module:
        choice = "C"
    elif extensions.are_turned_off():
        choice = "Python, since SYNCPROF_RECORDER is python"
    else:
        choice = "Python, since the C extension cannot be imported"
    hook = "sys.monitoring" if callbacks.disable else "a trace function"
    console.debug(f"line recorder: {choice}, through {hook}")

    views = Views(
        header=shared.header,
        threads=shared.threads,
        nodes=shared.nodes,
        lines=shared.lines.view,
        marks=shared.marks.view,
        steps=shared.steps.view,
    )
    if module:
        return module.Recorder(callbacks, views)
    return import_ours("syncprof.runtime.tracing.python_recorder").PythonRecorder(
        callbacks, views
    )
