"""Callbacks before each sync, event record and allocation, from the GPU trace in
torch's C++.

torch's own way to Python, `torch.cuda._gpu_trace`, is not safe to leave on. It enters
Python at every free, and a free in the middle of an exception replaces that exception
with a SystemError. It also swallows a Ctrl-C, costs 2 µs an allocation, and cannot be
switched off.

c10 makes these calls through one exported pointer to a table of virtual functions, so
it gets a table of ours. Each slot's first call is passed on to torch, which shows what
the slot is. From then on a slot that nobody listens to does nothing.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import re
import threading
from array import array
from collections.abc import Callable
from typing import Any

from syncprof.runtime import extensions, torch_internals
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import RLock, get_ident

Callbacks = dict[str, Callable[..., None]]
NEWEST_TORCH = 2, 14
_relay = extensions.load("gpu._relay")
SLOTS = 128  # as in relay.c; torch 2.14 has 44
_SIGNATURE = None, ctypes.c_void_p, ctypes.c_int8, ctypes.c_size_t, ctypes.c_size_t
# The other callbacks take one argument.
_ARGUMENT_COUNTS = {
    "DeviceSynchronization": 0,
    "EventRecord": 2,
    "EventWait": 2,
}
# Each of these has its counterpart in the next slot.
_NEXT_SLOTS = {
    "MemoryAllocation": "MemoryDeallocation",
    "EventCreation": "EventDeletion",
}


_muted: set[int] = set()


def _call_muted(function: Callable[..., Any], *arguments: Any) -> Any:
    _muted.add(get_ident())
    try:
        return function(*arguments)
    finally:
        _muted.discard(get_ident())


# Calls a function of ours, whose CUDA calls torch would report like the program's.
muted: Callable[..., Any] = _relay.muted if _relay else _call_muted


def _pointer_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _check_version() -> None:
    """Refuse a torch that is too new.

    The table's layout is assumed, and a wrong guess would crash the program.
    """
    setting = os.environ.get("SYNCPROF_GPU_TRACE", "").strip()
    version = str(torch_internals.torch().__version__)
    if setting == "0":
        raise Unavailable("SYNCPROF_GPU_TRACE=0 turns torch's GPU trace off")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release > NEWEST_TORCH and setting != "1":
        raise Unavailable(
            f"the GPU trace of torch {version} is newer than this syncprof knows (SYNCPROF_GPU_TRACE=1 tries it)"
        )


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _torch_library(name: str) -> str:
    return os.path.join(os.path.dirname(torch_internals.torch().__file__), "lib", name)


class _TraceTable:
    def __init__(self) -> None:
        try:
            c10 = ctypes.CDLL(_torch_library("libc10.so"))
            self._is_on = ctypes.c_bool.in_dll(c10, "_ZN3c104impl8GPUTrace9haveStateE")
            self._target = ctypes.c_size_t.in_dll(
                c10, "_ZN3c104impl8GPUTrace13gpuTraceStateE"
            )
            # Not through _activate_gpu_trace(), which works once in a process, and is
            # the program's to call.
            bindings = ctypes.PyDLL(_torch_library("libtorch_python.so"))
            interpreter = bindings._Z16getPyInterpreterv
            hooks = vars(importlib.import_module("torch.cuda._gpu_trace"))
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise Unavailable("this torch has no GPU trace callbacks") from error
        self.registries = {
            name.removesuffix("Callbacks"): registry
            for name, registry in hooks.items()
            if name.endswith("Callbacks")
        }
        interpreter.restype = ctypes.c_size_t
        self._torchs_target = interpreter()
        self._program_traces = False
        self._unpatch: Callable[[], None] | None = None
        self._names: dict[int, str] = {}
        self._callbacks: dict[str, list[Callable[..., None]]] = {
            name: [] for name in self.registries
        }
        self._lock = RLock()
        self._do_nothing = _address_of(ctypes.CDLL(None).pthread_self)
        self._entries = self._make_entries()
        self.keeps_exceptions = _relay is not None
        # A PyInterpreter points to an object, which points to its table.
        self._table = (ctypes.c_size_t * SLOTS)(*self._entries)
        self._object = ctypes.c_size_t(ctypes.addressof(self._table))
        self._interpreter = ctypes.c_size_t(ctypes.addressof(self._object))
        # torch's threads may outlive this module.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _make_entries(self) -> list[int]:
        """Return the address of a function for each slot."""
        receive = self._receive

        def thunk(slot: int, _: int, device_type: int, first: int, second: int) -> None:
            receive(slot, device_type, first, second)

        torch_internals.hide_from_dynamo(receive.__code__)
        torch_internals.hide_from_dynamo(thunk.__code__)
        for registry in self.registries.values():
            torch_internals.hide_from_dynamo(registry.fire_callbacks.__code__)
        if _relay:
            return list(
                array("Q", _relay.connect(receive, threading.main_thread().ident))
            )
        as_c_function = ctypes.CFUNCTYPE(*_SIGNATURE)
        self._thunks = [
            as_c_function(functools.partial(thunk, slot)) for slot in range(SLOTS)
        ]
        return [_address_of(function) for function in self._thunks]

    def _pass_on(self, slot: int, *arguments: int) -> None:
        torchs_object = _pointer_at(self._torchs_target)
        torchs_table = _pointer_at(torchs_object)
        function = _pointer_at(torchs_table + slot * ctypes.sizeof(ctypes.c_size_t))
        ctypes.PYFUNCTYPE(*_SIGNATURE)(function)(torchs_object, *arguments)

    def _learn(self, slot: int, *arguments: int) -> None:
        """Pass a call on to torch, and see which of its registries fires."""
        thread = get_ident()

        def note(name: str, *_: int) -> None:
            if get_ident() == thread:
                self._names[slot] = name
                if name in _NEXT_SLOTS and not self.keeps_exceptions:
                    # Even one free is too risky to learn from.
                    self._names.setdefault(slot + 1, _NEXT_SLOTS[name])

        spies = {name: functools.partial(note, name) for name in self.registries}
        with self._lock:
            programs = {
                name: registry.callback_list
                for name, registry in self.registries.items()
            }
            try:
                for name, registry in self.registries.items():
                    wanted = programs[name] if self._program_traces else []
                    registry.callback_list = [*wanted, spies[name]]
                self._pass_on(slot, *arguments)
            finally:
                for name, registry in self.registries.items():
                    registry.callback_list = programs[name]
            self._wire()

    def _receive(self, slot: int, device_type: int, first: int, second: int) -> None:
        if slot not in self._names:
            self._learn(slot, device_type, first, second)
        elif self._program_traces:  # with the CUDA sanitizer, say
            self._pass_on(slot, device_type, first, second)
        if get_ident() in _muted:
            return
        name = self._names.get(slot, "")
        arguments = (first, second)[: _ARGUMENT_COUNTS.get(name, 1)]
        for callback in self._callbacks.get(name, ()):
            callback(*arguments)

    def _activating(self, activate: Callable[[], None]) -> Callable[[], None]:
        def activate_beside_ours() -> None:
            activate()
            self._program_traces = True
            self._wire()

        return activate_beside_ours

    def _wire(self) -> None:
        is_ours = any(self._callbacks.values())
        if is_ours and not self._unpatch:
            self._program_traces = self._is_on.value
            self._unpatch = torch_internals.patch(
                torch_internals.torch()._C, "_activate_gpu_trace", self._activating
            )
        elif self._unpatch and not is_ours:
            self._unpatch()
            self._unpatch = None
        for slot, name in self._names.items():
            is_heard = self._callbacks[name] or self._program_traces
            self._table[slot] = self._entries[slot] if is_heard else self._do_nothing
        self._target.value = (
            ctypes.addressof(self._interpreter) if is_ours else self._torchs_target
        )
        self._is_on.value = is_ours or self._program_traces

    def silence(self) -> None:
        if self._unpatch:
            self._lock = RLock()
            self._callbacks = {name: [] for name in self.registries}
            self._wire()

    def listen(self, callbacks: Callbacks, is_on: bool) -> None:
        with self._lock:
            for name, callback in callbacks.items():
                others = [other for other in self._callbacks[name] if other != callback]
                self._callbacks[name] = [*others, callback] if is_on else others
            self._wire()


_trace_table = functools.cache(_TraceTable)


def add_callbacks(callbacks: Callbacks) -> None:
    """Listen, by the names of `torch.cuda._gpu_trace`'s registries, such as
    "StreamSynchronization".
    """
    _check_version()
    table = _trace_table()
    if not callbacks.keys() <= table.registries.keys():
        raise Unavailable("this torch has no GPU trace callbacks")
    if "MemoryDeallocation" in callbacks and not table.keeps_exceptions:
        raise Unavailable(
            "following frees needs syncprof's C extension, which a compiler builds at install"
        )
    table.listen(callbacks, is_on=True)


def remove_callbacks(callbacks: Callbacks) -> None:
    _trace_table().listen(callbacks, is_on=False)


def let_go() -> None:
    """Stop listening, in a forked child or after a failure."""
    if _trace_table.cache_info().currsize:
        _trace_table().silence()
