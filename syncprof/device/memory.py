"""GPU memory by line, from the allocator's callbacks. It reads statistics and never resets them."""

from __future__ import annotations

import functools
from collections import Counter
from threading import RLock

from syncprof.device import gpu_trace, torch_private
from syncprof.device.base import Host
from syncprof.profile import OutOfMemory, Place, Profile
from syncprof.stacks import Location

HOLDERS = 8


class MemoryTracker:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._path = functools.cache(lambda stack: frozenset(host.stacks.path(stack)))
        self._blocks: dict[int, tuple[int, int, int]] = {}  # address: device, bytes, stack
        self._ever_allocated: dict[int, int] = {}
        self._in_use: dict[int, int] = {}
        self._stale: set[int] = set()
        self._alive: Counter[Location] = Counter()
        self._grown: set[Location] = set()
        self._kept: Counter[Location] = Counter()
        self._peaks: Counter[int] = Counter()
        self._out_of_memory: OutOfMemory | None = None
        self._is_on = self._is_observing = False
        self._lock = RLock()
        self._callbacks = {
            "MemoryAllocation": host.guarded(self._on_allocation),
            "MemoryDeallocation": host.guarded(self._on_free),
        }

    def start(self) -> None:
        for device in torch_private.devices_with_context() if torch_private.cuda_is_started() else ():
            self._read(device)
        gpu_trace.add_callbacks(self._callbacks)
        self._is_on = True

    def stop(self) -> None:
        self._is_on = False
        gpu_trace.remove_callbacks(self._callbacks)

    def _read(self, device: int) -> int:
        """Returns the bytes allocated since the last reading."""
        self._host.recorder.pause()
        try:
            figures = torch_private.allocator_statistics(device)["allocated_bytes"]["all"]
        finally:
            self._host.recorder.resume()
        before, ever = self._ever_allocated.get(device, 0), figures["allocated"]
        self._ever_allocated[device], self._in_use[device] = ever, figures["current"]
        return ever - before if ever >= before else ever  # the program may reset that counter

    def _stack(self) -> int:
        stack, caller = self._host.stack_of(self._host.recorder.current_node()), self._host.backward_caller()
        return self._host.stacks.graft(self._host.stack_of(caller[1]), stack) if caller else stack

    def _on_allocation(self, address: int) -> None:
        device, stack = torch_private.current_device_reader()(), self._stack()
        with self._lock:
            size = self._read(device)
            self._blocks[address] = device, size, stack
            for location in self._path(stack):
                self._alive[location] += size
            self._grown |= self._path(stack)
            self._peaks[stack] = max(self._peaks[stack], sum(self._in_use.values()))

    def _on_free(self, address: int) -> None:
        with self._lock:
            if address not in self._blocks:  # older than the recording, so of unknown size
                self._stale.update(self._in_use)
                return
            device, size, stack = self._blocks.pop(address)
            self._in_use[device] -= size
            for location in self._path(stack):
                self._alive[location] -= size

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        # Attaching starts CUDA, so it cannot be done from inside that start.
        if not self._is_observing and torch_private.cuda_is_started():
            self._is_observing = True
            torch_private.observe_out_of_memory(self._host.guarded(self._on_out_of_memory))
        stack = self._host.stack_of(node)
        with self._lock:
            while self._stale:
                self._read(self._stale.pop())
            self._peaks[stack] = max(self._peaks[stack], sum(self._in_use.values()))
            if self._grown:
                self._note_kept(self._grown - self._path(stack))

    def _note_kept(self, finished: set[Location]) -> None:
        for location in finished:
            self._kept[location] = max(self._kept[location], self._alive[location])
        self._grown -= finished

    def _on_out_of_memory(self, device: int, requested: int, *_: int) -> None:
        if not self._is_on:
            return
        held: Counter[Location | None] = Counter()
        for block_device, size, stack in list(self._blocks.values()):
            held[self._host.stacks.leaves[stack]] += size * (block_device == device)
        held[None] += max(self._in_use.get(device, 0) - sum(held.values()), 0)
        holders = [(_place(location), size) for location, size in held.most_common(HOLDERS) if size]
        location = self._host.stacks.leaves[self._stack()]
        self._out_of_memory = OutOfMemory(_place(location) if location else None, requested, holders)

    def add_to(self, profile: Profile) -> None:
        self._note_kept(set(self._grown))
        peaks: Counter[tuple[str, str, int]] = Counter()
        for stack, peak in list(self._peaks.items()):
            for location in self._path(stack):
                peaks[_key(location)] = max(peaks[_key(location)], peak)
        kept = {_key(location): size for location, size in self._kept.items()}
        for function, line in profile.all_lines():
            key = function.file, function.name, line.line
            line.allocated_bytes, line.peak_bytes = kept.get(key, 0), peaks[key]
        profile.out_of_memory = self._out_of_memory


def _key(location: Location) -> tuple[str, str, int]:
    return location.scope.file, location.scope.name, location.line


def _place(location: Location | None) -> Place:
    return Place(location.scope.file, location.line) if location else Place("", 0)
