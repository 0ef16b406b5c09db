"""Callbacks before each sync, event record and allocation, from the GPU trace in torch's C++.

torch's own way to Python, `torch.cuda._gpu_trace`, is not safe to leave on. It enters Python at
every free, and a free in the middle of an exception replaces that exception with a SystemError.
It also swallows a Ctrl-C, costs 2 µs an allocation, and cannot be switched off.

c10 makes these calls through one exported pointer to a table of virtual functions, so it gets a
table of ours. Each slot's first call is passed on to torch, which shows what
the slot is. From then on a slot that nobody listens to does nothing.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import threading
from array import array
from collections.abc import Callable
from typing import Any

from syncprof.device import torch_private
from syncprof.device.torch_private import Unavailable
from syncprof.lines import recorder_name

Callbacks = dict[str, Callable[..., None]]
SLOTS = 128  # as in relay.c; torch 2.14 has 44
_SIGNATURE = None, ctypes.c_void_p, ctypes.c_int8, ctypes.c_size_t, ctypes.c_size_t
_ARGUMENT_COUNTS = {"DeviceSynchronization": 0, "EventRecord": 2, "EventWait": 2}  # the others have one
_NEXT_SLOTS = {"MemoryAllocation": "MemoryDeallocation", "EventCreation": "EventDeletion"}


def _pointer_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _relay() -> Any:
    try:
        return importlib.import_module("syncprof.device._relay") if recorder_name() == "c" else None
    except ImportError:
        return None


class _Switchboard:
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(os.path.join(os.path.dirname(torch_private.torch().__file__), "lib", "libc10.so"))
            self._is_on = ctypes.c_bool.in_dll(library, "_ZN3c104impl8GPUTrace9haveStateE")
            self._target = ctypes.c_size_t.in_dll(library, "_ZN3c104impl8GPUTrace13gpuTraceStateE")
            hooks = vars(importlib.import_module("torch.cuda._gpu_trace"))
            was_on = self._is_on.value
            torch_private.torch()._C._activate_gpu_trace()
            self._is_on.value = was_on
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise Unavailable("this torch has no GPU trace callbacks") from error
        self.registries = {n.removesuffix("Callbacks"): value for n, value in hooks.items() if n.endswith("Callbacks")}
        self._torchs_target = self._target.value
        self._names: dict[int, str] = {}
        self._callbacks: dict[str, list[Callable[..., None]]] = {name: [] for name in self.registries}
        self._lock = threading.RLock()
        self._do_nothing = ctypes.cast(ctypes.CDLL(None).pthread_self, ctypes.c_void_p).value or 0

        receive = torch_private.without_dynamo(self._receive)

        def thunk(slot: int, _: int, device_type: int, first: int, second: int) -> None:
            receive(slot, device_type, first, second)

        for function in (receive, thunk, *(registry.fire_callbacks for registry in self.registries.values())):
            torch_private.hide_from_dynamo(function.__code__)
        if relay := _relay():
            self._entries = list(array("Q", relay.connect(receive, threading.main_thread().ident)))
        else:
            self._thunks = [ctypes.CFUNCTYPE(*_SIGNATURE)(functools.partial(thunk, slot)) for slot in range(SLOTS)]
            self._entries = [ctypes.cast(thunk, ctypes.c_void_p).value or 0 for thunk in self._thunks]
        self.keeps_exceptions = relay is not None
        # A PyInterpreter points to an object, which points to its table.
        self._table = (ctypes.c_size_t * SLOTS)(*self._entries)
        self._object = ctypes.c_size_t(ctypes.addressof(self._table))
        self._interpreter = ctypes.c_size_t(ctypes.addressof(self._object))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # torch's threads may outlive this module

    def _pass_on(self, slot: int, *arguments: int) -> None:
        torchs_object = _pointer_at(self._torchs_target)
        function = _pointer_at(_pointer_at(torchs_object) + slot * ctypes.sizeof(ctypes.c_size_t))
        ctypes.PYFUNCTYPE(*_SIGNATURE)(function)(torchs_object, *arguments)

    def _learn(self, slot: int, *arguments: int) -> None:
        thread = threading.get_ident()

        def note(name: str, *_: int) -> None:
            if threading.get_ident() == thread:
                self._names[slot] = name
                if name in _NEXT_SLOTS and not self.keeps_exceptions:  # even one free is too risky to learn from
                    self._names.setdefault(slot + 1, _NEXT_SLOTS[name])

        spies = {name: functools.partial(note, name) for name in self.registries}
        with self._lock:
            try:
                for name, spy in spies.items():
                    self.registries[name].callback_list.append(spy)
                self._pass_on(slot, *arguments)
            finally:
                for name, registry in self.registries.items():
                    registry.callback_list = [other for other in registry.callback_list if other is not spies[name]]
            self._wire()

    def _receive(self, slot: int, device_type: int, first: int, second: int) -> None:
        if slot not in self._names:
            self._learn(slot, device_type, first, second)
        elif self.registries[self._names[slot]].callback_list:  # the program's own, such as the CUDA sanitizer
            self._pass_on(slot, device_type, first, second)
        name = self._names.get(slot, "")
        for callback in self._callbacks.get(name, ()):
            callback(*(first, second)[: _ARGUMENT_COUNTS.get(name, 1)])

    def _wire(self) -> None:
        for slot, name in self._names.items():
            is_heard = self._callbacks[name] or self.registries[name].callback_list
            self._table[slot] = self._entries[slot] if is_heard else self._do_nothing
        is_ours = any(self._callbacks.values())
        self._target.value = ctypes.addressof(self._interpreter) if is_ours else self._torchs_target
        self._is_on.value = is_ours or any(registry.callback_list for registry in self.registries.values())

    def listen(self, callbacks: Callbacks, is_on: bool) -> None:
        with self._lock:
            for name, callback in callbacks.items():
                others = [other for other in self._callbacks[name] if other != callback]
                self._callbacks[name] = others + [callback] * is_on
            self._wire()


_switchboard = functools.cache(_Switchboard)


def add_callbacks(callbacks: Callbacks) -> None:
    """By the names of `torch.cuda._gpu_trace`'s registries, such as "StreamSynchronization"."""
    switchboard = _switchboard()
    if not callbacks.keys() <= switchboard.registries.keys():
        raise Unavailable("this torch has no GPU trace callbacks")
    if "MemoryDeallocation" in callbacks and not switchboard.keeps_exceptions:
        raise Unavailable("following frees needs syncprof's C extension, which a compiler builds at install")
    switchboard.listen(callbacks, True)


def remove_callbacks(callbacks: Callbacks) -> None:
    _switchboard().listen(callbacks, False)
