"""Watches a few of torch's own functions, for phases, ranges, graph capture and collectives.

The recorder reports their calls as it does any other, so nothing in torch is patched.
"""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic_ns, sleep, thread_time_ns
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from syncprof.device import torch_private

if TYPE_CHECKING:
    from syncprof.engine import Engine

_C10D = "torch.distributed.distributed_c10d"
_COLLECTIVES = """all_reduce all_reduce_coalesced all_gather all_gather_into_tensor all_gather_single all_gather_object
    broadcast broadcast_object_list reduce reduce_scatter reduce_scatter_tensor reduce_scatter_single gather
    gather_object scatter scatter_object_list all_to_all all_to_all_single barrier monitored_barrier send recv
    send_object_list recv_object_list init_process_group new_group destroy_process_group""".split()
_DDP = "torch.nn.parallel.distributed", "DistributedDataParallel"
_WATCHED: dict[str, list[tuple[str, ...]]] = {
    "range_opens": [("torch.autograd.profiler", "record_function", "__enter__")],
    "range_closes": [("torch.autograd.profiler", "record_function", "__exit__")],
    "forward": [("torch.nn.modules.module", "Module", "_call_impl")],
    "backward": [("torch.autograd", "backward"), ("torch.autograd", "grad")],
    "data": [("torch.utils.data.dataloader", "_BaseDataLoaderIter", "__next__")],
    "loader": [("torch.utils.data.dataloader", "DataLoader", "__iter__")],
    "stream": [("torch.cuda", "set_stream")],
    "capture_begins": [("torch.cuda.graphs", "CUDAGraph", "capture_begin")],
    "capture_ends": [("torch.cuda.graphs", "CUDAGraph", "capture_end")],
    "empty_cache": [("torch.cuda.memory", "empty_cache"), ("torch.accelerator.memory", "empty_cache")],
    "collective": [*((_C10D, name) for name in _COLLECTIVES), (*_DDP, "__init__"), (*_DDP, "_pre_forward")],
    "ray_shutdown": [("ray._private.worker", "shutdown")],
}
_BY_NAME: dict[str, list[tuple[int, tuple[str, ...]]]] = defaultdict(list)
for _number, _paths in enumerate(_WATCHED.values()):
    for _path in _paths:
        _BY_NAME[_path[-1]].append((_number, _path))

Interval = tuple[int, int, int, str]  # start, end, thread, name


def probe_number(code: CodeType) -> int | None:
    for number, path in _BY_NAME.get(code.co_name, ()):
        function = torch_private.find(*path)
        if function is not None and getattr(inspect.unwrap(function), "__code__", None) is code:
            return number
    return None


class Probes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.handlers: list[Callable[[bool, FrameType], None]] = [getattr(self, f"_on_{name}") for name in _WATCHED]
        self.intervals: dict[str, list[Interval]] = {"range": [], "phase": []}  # kept while there is a timeline
        self.loaders: set[tuple[int, bool]] = set()
        self.is_capturing = self._has_met_autograd = False
        self._capture_start = 0
        self.backward_callers: dict[int, int] = {}  # thread: its node
        self._ranges: dict[int, tuple[int, int, str, int]] = {}
        self._phases: dict[int, list[tuple[str, int, int]]] = defaultdict(list)
        self._blocking_since: dict[tuple[int, str], int] = {}
        self._is_foreign: dict[int, bool] = {}

    def reset(self) -> None:
        """What was open when the recorder left will never be seen to close."""
        self.is_capturing = False
        for state in (self._ranges, self._phases, self.backward_callers, self._blocking_since):
            state.clear()

    def backward_caller(self) -> tuple[int, int] | None:
        """In one of autograd's threads, the thread and node that it works for."""
        callers, ident = self.backward_callers, threading.get_ident()
        if not callers or ident in callers:
            return None
        if ident not in self._is_foreign:
            started = (thread for thread in threading.enumerate() if "Dummy" not in type(thread).__name__)
            self._is_foreign[ident] = all(thread.ident != ident for thread in started)
        return next(reversed(list(callers.items())), None) if self._is_foreign[ident] else None

    def open_intervals(self, table: str, now: int) -> list[Interval]:
        if table == "range":
            return [(start, now, thread, name) for start, thread, name, _ in list(self._ranges.values())]
        return [(stack[-1][1], now, thread, stack[-1][0]) for thread, stack in list(self._phases.items()) if stack]

    def _close(self, table: str, name: str, start: int, paused: int, now: int, count: int) -> None:
        engine = self._engine
        for session in engine.recording:
            session.totals.add_range(table, name, count, max(now - start - engine.paused_ns + paused, 0))
        if engine.recorder.logging:
            self.intervals[table].append((start, now, threading.get_ident(), name))

    def _phase(self, name: str, entering: bool) -> None:
        """The innermost phase has the time, except that a module called by the other phases is part of them."""
        stack = self._phases[threading.get_ident()]
        if not (entering or stack) or self.backward_caller():
            return
        self._engine.mark(name)
        now, paused = monotonic_ns(), self._engine.paused_ns
        if stack:
            self._close("phase", *stack[-1], now, not entering and stack[-1][0] == name)
        if entering:
            is_part = name == "forward" and stack and stack[-1][0] in ("data", "backward")
            stack.append((stack[-1][0] if is_part else name, now, paused))
        else:
            stack.pop()
            if stack:
                stack[-1] = stack[-1][0], now, paused

    def _on_range_opens(self, entering: bool, frame: FrameType) -> None:
        if not entering:
            return
        owner = frame.f_locals["self"]
        if owner.name.startswith("Optimizer."):
            self._phase("optimizer", True)
        elif not owner.name.startswith("enumerate(DataLoader)"):
            self._engine.mark("range")
            name = owner.name.rstrip("0123456789").removesuffix("#") if "#" in owner.name else owner.name
            self._ranges[id(owner)] = monotonic_ns(), threading.get_ident(), name[:200], self._engine.paused_ns

    def _on_range_closes(self, entering: bool, frame: FrameType) -> None:
        if not entering:
            return
        owner = frame.f_locals["self"]
        if owner.name.startswith("Optimizer."):
            self._phase("optimizer", False)
        elif opened := self._ranges.pop(id(owner), None):
            self._engine.mark("range")
            self._close("range", opened[2], opened[0], opened[3], monotonic_ns(), 1)

    def _on_forward(self, entering: bool, frame: FrameType) -> None:
        self._phase("forward", entering)

    def _on_data(self, entering: bool, frame: FrameType) -> None:
        self._phase("data", entering)
        if entering:
            iterator = frame.f_locals["self"]
            self.loaders.add((getattr(iterator, "_num_workers", 0), bool(getattr(iterator, "_pin_memory", False))))

    def _on_loader(self, entering: bool, frame: FrameType) -> None:
        self._phase("data", entering)  # starting workers is part of it

    def _on_backward(self, entering: bool, frame: FrameType) -> None:
        if self.backward_caller():
            return
        if entering:
            self._meet_autograd_threads()
            self.backward_callers[threading.get_ident()] = self._engine.recorder.current_node()
        self._phase("backward", entering)
        if not entering:
            self.backward_callers.pop(threading.get_ident(), None)
        # On the CPU, DDP waits for its peers inside backward(), which shows as time without CPU use.
        if self._engine.rank.world_size > 1 and not torch_private.cuda_is_started():
            self._note_blocking("backward", entering, monotonic_ns() - thread_time_ns())

    def _meet_autograd_threads(self) -> None:
        """Before Python 3.12 a thread needs its own trace function, and autograd starts its threads lazily."""
        if self._has_met_autograd or not torch_private.cuda_is_started() or self._engine.hook.covers_all_threads:
            return
        self._has_met_autograd = True
        self._engine.in_background(torch_private.start_autograd_threads)
        sleep(0.002)  # they register with Python a moment after they start
        self._engine.hook.reach_new_threads()

    def _on_collective(self, entering: bool, frame: FrameType) -> None:
        self._engine.rank.refresh()
        self._note_blocking("collective", entering, monotonic_ns())

    def _note_blocking(self, what: str, entering: bool, clock: int) -> None:
        engine, key = self._engine, (threading.get_ident(), what)
        if entering:
            self._blocking_since[key] = clock
        elif key in self._blocking_since:
            waited = max(clock - self._blocking_since.pop(key), 0)
            for session in engine.recording:
                session.totals.tables["collective_wait"][engine.stack_of(engine.recorder.current_node()),] += waited

    def _on_stream(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._engine.mark("stream")

    def _on_capture_begins(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._engine.mark("capture")
            self.is_capturing, self._capture_start = True, monotonic_ns()

    def _on_capture_ends(self, entering: bool, frame: FrameType) -> None:
        self.is_capturing = entering
        if not entering and self._engine.recorder.logging:
            self.intervals["phase"].append((self._capture_start, monotonic_ns(), 0, "capture"))

    def _on_empty_cache(self, entering: bool, frame: FrameType) -> None:
        if (mode := self._engine.gpu.mode) and torch_private.cuda_is_started():
            mode.on_empty_cache(entering)

    def _on_ray_shutdown(self, entering: bool, frame: FrameType) -> None:
        if entering:
            for session in self._engine.sessions:
                session.collect_remote()
