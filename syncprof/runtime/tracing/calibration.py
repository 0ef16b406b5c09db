"""Measures what tracing costs in this process, so that the analysis can take it out.

Small loops are timed with and without a recorder of their own. Before Python 3.12, a
trace function also slows each instruction, and each call of code that is not recorded.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

from syncprof.ipc.ring import CONTROL_BYTES
from syncprof.runtime.tracing.hook import DISABLE, TOOL_IDS, monitoring
from syncprof.runtime.tracing.kinds import BODY, NOT_RESUMABLE, UNRECORDED, CodeClass
from syncprof.runtime.tracing.recorder import Callbacks, Recorder, Views
from syncprof.unpatched import monotonic_ns

ROUNDS = 5
# Turns of each loop, for the recorder in C and for the one in Python.
NATIVE_TURNS = 150
PYTHON_TURNS = 20


class TracingCosts(NamedTuple):
    line_ns: float = 0
    instruction_ns: float = 0
    call_ns: float = 0
    other_call_ns: float = 0


class _Thing:
    def __init__(self) -> None:
        self.size = 1
        self.table = {"key": 1}

    def typical(self, value: int, scale: int = 1) -> int:
        if self.size is None or not isinstance(value, int):
            return 0
        return len(self.table) * scale + self.table["key"]


def _short_lines(turns: int, thing: _Thing) -> None:
    for turn in range(turns):
        _ = turn


def _long_lines(turns: int, thing: _Thing) -> None:
    for turn in range(turns):
        _ = thing.table.get("key", thing.size) + len(thing.table) + turn


def _one_line(turn: int) -> int:
    return turn


def _recorded_calls(turns: int, thing: _Thing) -> None:
    for turn in range(turns):
        _one_line(turn)


def _other_calls(turns: int, thing: _Thing) -> None:
    for turn in range(turns):
        thing.typical(turn)


_LOOPS = _short_lines, _long_lines, _recorded_calls, _other_calls
_RECORDED = [
    each.__code__ for each in (_short_lines, _long_lines, _recorded_calls, _one_line)
]
# What each loop has in a turn, on Python 3.11.
SHORT_INSTRUCTIONS = 5
LONG_INSTRUCTIONS = 20
CALL_INSTRUCTIONS = 10


def _classify(code: CodeType, frame: FrameType) -> CodeClass:
    if code not in _RECORDED:
        return UNRECORDED
    return CodeClass(BODY, _RECORDED.index(code) + 1, 0, NOT_RESUMABLE)


def _private_recorder(kind: Any) -> Recorder:
    def ignore(*_: object) -> Any:
        return 0

    def memory(size: int) -> memoryview:
        return memoryview(bytearray(size))

    callbacks = Callbacks(
        classify=_classify,
        on_probe=ignore,
        on_tick=ignore,
        on_boundary=ignore,
        on_call=ignore,
        on_module=ignore,
        owner_number=ignore,
        module_numbers={},
        owner_variable=ContextVar("unused"),
        disable=DISABLE,
    )
    # These hold one thread, and the few lines above.
    header, threads, nodes = (memory(4096).cast("q") for _ in range(3))
    lines, marks, steps = (memory(2 * CONTROL_BYTES) for _ in range(3))
    recorder = kind(callbacks, Views(header, threads, nodes, lines, marks, steps))
    recorder.active = True
    return recorder


@contextlib.contextmanager
def _under_monitoring(recorder: Recorder, tool: int) -> Iterator[None]:
    events = monitoring.events
    callbacks = {
        events.PY_START: recorder.on_start,
        events.LINE: recorder.on_line,
        events.PY_RETURN: recorder.on_return,
    }
    monitoring.use_tool_id(tool, "syncprof")
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, callback)
        for code in _RECORDED:
            monitoring.set_local_events(tool, code, sum(callbacks))
        yield
    finally:
        for code in _RECORDED:
            monitoring.set_local_events(tool, code, 0)
        for event in callbacks:
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


@contextlib.contextmanager
def _under_trace_function(recorder: Recorder) -> Iterator[None]:
    sys.settrace(recorder)
    try:
        yield
    finally:
        sys.settrace(None)


def _turn_times(turns: int) -> list[float]:
    """Time a turn of each loop.

    The median leaves out the first round, and any stall.
    """
    thing = _Thing()
    times: list[list[int]] = [[] for _ in _LOOPS]
    for _ in range(ROUNDS):
        for loop, own_times in zip(_LOOPS, times):
            start = monotonic_ns()
            loop(turns, thing)
            own_times.append(monotonic_ns() - start)
    return [sorted(own_times)[ROUNDS // 2] / turns for own_times in times]


def _costs(short: float, long: float, recorded: float, other: float) -> TracingCosts:
    """Work out the costs from what tracing adds to a turn of each loop."""
    instruction_ns = 0.0
    if not monitoring:
        instruction_ns = max(
            (long - short) / (LONG_INSTRUCTIONS - SHORT_INSTRUCTIONS), 0
        )
    line_ns = max((short - SHORT_INSTRUCTIONS * instruction_ns) / 2, 0)
    call_ns = max(recorded - 3 * line_ns - CALL_INSTRUCTIONS * instruction_ns, 0)
    return TracingCosts(
        line_ns,
        instruction_ns,
        call_ns,
        other_call_ns=0 if monitoring else max(other, 0),
    )


@functools.cache
def _measure(kind: Any) -> TracingCosts:
    recorder = _private_recorder(kind)
    if monitoring:
        free = [tool for tool in TOOL_IDS if monitoring.get_tool(tool) is None]
        if not free:
            return TracingCosts()
        traced = _under_monitoring(recorder, free[0])
    elif sys.gettrace() is None:
        traced = _under_trace_function(recorder)
    else:
        return TracingCosts()  # another tool slows the program already
    turns = NATIVE_TURNS if recorder.is_native else PYTHON_TURNS
    plain_times = _turn_times(turns)
    with traced:
        traced_times = _turn_times(turns)
    recorder.active = False
    added = [after - before for before, after in zip(plain_times, traced_times)]
    if not recorder.is_native:  # which counts no instructions
        added[1] = added[0]
    return _costs(*added)


def calibrate(recorder: Recorder) -> None:
    costs = _measure(type(recorder))
    recorder.line_cost_ns = costs.line_ns
    recorder.instruction_cost_ns = costs.instruction_ns
    recorder.call_cost_ns = costs.call_ns
    recorder.other_call_cost_ns = costs.other_call_ns
