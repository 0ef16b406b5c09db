"""Standard functions that a program's mocks and monkey patches cannot reach.

A program may replace `time.sleep` before syncprof is first used, as gevent and test
fixtures do. Binding it at import is then too late, so these come from private copies
of the built-in modules.
"""

from __future__ import annotations

import _io
import os
from importlib.machinery import BuiltinImporter
from typing import Any


def _private_copy(name: str) -> Any:
    spec = BuiltinImporter.find_spec(name)
    assert spec
    module: Any = BuiltinImporter.create_module(spec)
    BuiltinImporter.exec_module(module)
    return module


_time = _private_copy("time")
_thread = _private_copy("_thread")
system = _private_copy(os.name)  # the functions behind `os`

sleep = _time.sleep
time_ns = _time.time_ns
# Before Python 3.13, the monotonic clock of Windows ticks only every 15.6 ms.
monotonic_ns = _time.perf_counter_ns if os.name == "nt" else _time.monotonic_ns
process_time_ns = _time.process_time_ns
thread_time_ns = _time.thread_time_ns

get_ident = _thread.get_ident
start_new_thread = _thread.start_new_thread
Lock = _thread.allocate_lock
RLock = _thread.RLock
ThreadLocal = _thread._local

_open = _io.open


def read_bytes(path: str, max_bytes: int = -1) -> bytes:
    with _open(path, "rb") as file:
        return file.read(max_bytes)
