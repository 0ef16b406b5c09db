"""GPU memory by line, from the allocator's callbacks.

It reads statistics and never resets them.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from syncprof.ipc.messages import CodePlace, FailedAllocation, MemoryUse
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.gpu.extras.node_paths import path_of
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import RLock

HOLDERS = 8
REPORT_NS = 5_000_000_000


class Where(NamedTuple):
    backward_caller: int  # the node that called backward(), or 0
    node: int


class Block(NamedTuple):
    device: int
    size: int
    where: Where


class MemoryTracker:
    def __init__(self, context: GpuContext) -> None:
        """Raises Unavailable."""
        if not torch_internals.has_native_allocator():
            raise Unavailable("only torch's native allocator reports its allocations")
        self._context = context
        self._recorder = context.tracer.recorder
        nodes = context.client.shared.nodes
        self._path = functools.cache(
            lambda where: [place for node in where for place in path_of(nodes, node)]
        )
        self._places = functools.cache(lambda where: frozenset(self._path(where)))
        self._blocks: dict[int, Block] = {}  # by address
        self._ever_allocated: dict[int, int] = {}
        self._in_use: dict[int, int] = {}
        self._stale: set[int] = set()
        self._alive: Counter[CodePlace] = Counter()
        self._grown: set[CodePlace] = set()
        self._kept: Counter[CodePlace] = Counter()
        self._peaks: Counter[Where] = Counter()
        self._failure: FailedAllocation | None = None
        self._is_on = True
        self._is_observing = False
        self._reported_at = 0
        self._lock = RLock()
        self._callbacks = {
            "MemoryAllocation": context.guard(self._on_allocation),
            "MemoryDeallocation": context.guard(self._on_free),
        }
        for device in torch_internals.devices_with_context():
            self._read(device)
        gpu_trace.add_callbacks(self._callbacks)

    def stop(self) -> None:
        self.report()
        self._is_on = False
        gpu_trace.remove_callbacks(self._callbacks)

    def _read(self, device: int) -> int:
        """Return the bytes allocated since the last reading."""
        statistics = self._recorder.call_untimed(
            torch_internals.allocator_statistics, device
        )
        figures = statistics["allocated_bytes"]["all"]
        before = self._ever_allocated.get(device, 0)
        ever = figures["allocated"]
        self._ever_allocated[device] = ever
        self._in_use[device] = figures["current"]
        # The program may reset that counter.
        return ever - before if ever >= before else ever

    def _where(self) -> Where:
        _, caller = self._context.activities.backward_caller() or (0, 0)
        node, _ = self._recorder.position()
        return Where(caller, node)

    def _on_allocation(self, address: int) -> None:
        device = torch_internals.current_device_reader()()
        where = self._where()
        with self._lock:
            size = self._read(device)
            self._blocks[address] = Block(device, size, where)
            for place in self._places(where):
                self._alive[place] += size
            self._grown |= self._places(where)
            self._peaks[where] = max(self._peaks[where], sum(self._in_use.values()))

    def _on_free(self, address: int) -> None:
        with self._lock:
            if address not in self._blocks:
                # Older than the recording, so of unknown size.
                self._stale.update(self._in_use)
                return
            device, size, where = self._blocks.pop(address)
            self._in_use[device] -= size
            for place in self._places(where):
                self._alive[place] -= size

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        # Attaching starts CUDA, so it cannot be done from inside that start.
        if not self._is_observing and torch_internals.cuda_is_started():
            self._is_observing = True
            torch_internals.observe_out_of_memory(
                self._context.guard(self._on_out_of_memory)
            )
        where = Where(0, node)
        with self._lock:
            while self._stale:
                self._read(self._stale.pop())
            self._peaks[where] = max(self._peaks[where], sum(self._in_use.values()))
            if self._grown:
                self._note_kept(self._grown - self._places(where))

    def _note_kept(self, finished: set[CodePlace]) -> None:
        for place in finished:
            self._kept[place] = max(self._kept[place], self._alive[place])
        self._grown -= finished

    def _on_out_of_memory(self, device: int, requested: int, *_: int) -> None:
        if not self._is_on:
            return
        held: Counter[CodePlace | None] = Counter()
        for block in list(self._blocks.values()):
            if block.device == device:
                held[self._leaf(block.where)] += block.size
        held[None] += max(self._in_use.get(device, 0) - sum(held.values()), 0)
        holders = [(place, size) for place, size in held.most_common(HOLDERS) if size]
        self._failure = FailedAllocation(self._leaf(self._where()), requested, holders)
        self.report()

    def _leaf(self, where: Where) -> CodePlace | None:
        """Return the innermost of the user's lines."""
        scopes = self._context.tracer.selection.scopes
        for code_id, line in reversed(self._path(where)):
            scope = scopes[code_id]
            if not scope.is_followed and scope.kind != "generated":
                return code_id, line
        return None

    def tick(self, now: int) -> None:
        if now - self._reported_at > REPORT_NS:
            self._reported_at = now
            self.report()

    def report(self) -> None:
        with self._lock:
            growing = Counter({place: self._alive[place] for place in self._grown})
            kept = self._kept | growing
            peaks: dict[CodePlace, int] = {}
            for where, peak in self._peaks.items():
                for place in self._places(where):
                    if peak > peaks.get(place, 0):
                        peaks[place] = peak
        self._context.client.send(MemoryUse(dict(kept), peaks, self._failure))
