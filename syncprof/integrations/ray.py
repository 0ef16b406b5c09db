"""Carries decoration to Ray's workers, and their profiles back through Ray's own
key-value store.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from syncprof.ipc.messages import WorkerProfile
from syncprof.ipc.settings import Reply, Role
from syncprof.options import Options, is_enabled
from syncprof.runtime import plugins, probe_table
from syncprof.runtime.controller import controller
from syncprof.runtime.process_session import process_session
from syncprof.runtime.session import Session
from syncprof.runtime.torch_internals import find

NAMESPACE = b"syncprof"
FREE_NS = 500_000_000  # of sending, before it is rationed
SEND_SHARE = 0.03
QUIET_S = 0.3  # without a call, before a postponed profile is sent
COLLECT_S = 10.0


class Tag:
    """Sits in a decorated function's __dict__. Unpickling it in a Ray worker decorates
    the copy there.
    """

    def __init__(self, code: CodeType, name: str, options: Options) -> None:
        self.code = code
        self.name = name
        self.options = options

    def __reduce__(self) -> tuple[Any, ...]:
        import linecache

        # Pickle's memo makes this the very code object that the function's copy gets.
        source = linecache.getlines(self.code.co_filename)
        return _arrive, (self.code, self.name, self.options._replace(output=()), source)

    def __deepcopy__(self, memo: object) -> Tag:
        return self


def _arrive(code: CodeType, name: str, options: Options, source: list[str]) -> Tag:
    if is_enabled() and (is_worker() or controller.instruments):
        process_session.choose([(code, name)], options)
        instruments = controller.instruments
        if instruments and source and is_worker():  # the file may be on another machine
            instruments.selection.sources.give(
                os.path.abspath(code.co_filename), "".join(source)
            )
    return Tag(code, name, options)


def _worker() -> Any:
    worker = find("ray._private.worker", "global_worker")
    return worker if getattr(worker, "connected", False) else None


def is_worker() -> bool:
    return _worker() is not None and _worker().mode == find("ray", "WORKER_MODE")


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


def _prefix() -> bytes:
    return f"{sys.modules['ray'].get_runtime_context().get_job_id()}/".encode()


class _Sender:
    """A worker is killed without notice, so its profile goes out as each outermost call
    returns.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._key = (
            _prefix() + f"{socket.gethostname()}-{os.getpid()}-{id(session)}".encode()
        )
        self._began = time.monotonic_ns()
        self._spent = 0
        self._called_at = 0.0
        self._is_owed = False

    def on_call(self) -> None:
        self._called_at = time.monotonic()
        if self._spent < FREE_NS + SEND_SHARE * (time.monotonic_ns() - self._began):
            self._send_snapshot()
        elif not self._is_owed:
            self._is_owed = True
            _store()._internal_kv_put(self._key + b"/owed", b"1", namespace=NAMESPACE)
            threading.Thread(target=self._send_when_quiet, daemon=True).start()

    def _send_when_quiet(self) -> None:
        while time.monotonic() - self._called_at < QUIET_S:
            time.sleep(QUIET_S / 3)
        self._is_owed = False
        instruments = controller.instruments
        if instruments:
            instruments.guard(self._send_snapshot)()
        _store()._internal_kv_del(self._key + b"/owed", namespace=NAMESPACE)

    def _send_snapshot(self) -> None:
        start = time.monotonic_ns()
        if self._session.is_open:
            self._send(controller.snapshot(self._session))
        self._spent += time.monotonic_ns() - start

    def _send(self, reply: Reply) -> None:
        if reply.profile and _worker():
            _store()._internal_kv_put(
                self._key, zlib.compress(reply.profile, 1), namespace=NAMESPACE
            )

    def on_finish(self, session: Session) -> None:
        self._send(session.reply)


def tag(function: FunctionType, options: Options) -> None:
    vars(function)["__syncprof__"] = Tag(
        function.__code__, function.__qualname__, options
    )


def serve_driver(session: Session) -> None:
    """Make a worker's session send its profile instead of printing or saving it."""
    if is_worker():
        sender = _Sender(session)
        session.on_call = sender.on_call
        session.is_private = True
        session.names_host = True
        session.after_finish.append(sender.on_finish)


def _take_sent(warn: Callable[[str, str], None]) -> Iterator[bytes]:
    if _worker() is None or is_worker():
        return
    store = _store()
    deadline = time.monotonic() + COLLECT_S
    while any(
        key.endswith(b"/owed")
        for key in store._internal_kv_list(_prefix(), namespace=NAMESPACE)
    ):
        if time.monotonic() > deadline:
            warn(
                "ranks-missing",
                "a Ray worker ended or was still busy, so its last calls are missing",
            )
            break
        time.sleep(QUIET_S / 3)
    for key in sorted(store._internal_kv_list(_prefix(), namespace=NAMESPACE)):
        content = store._internal_kv_get(key, namespace=NAMESPACE)
        store._internal_kv_del(key, namespace=NAMESPACE)
        if content and not key.endswith(b"/owed"):
            yield zlib.decompress(content)


def _pass_on_sent(session: Session) -> None:
    for profile in _take_sent(session.warn):
        controller.send(WorkerProfile(session.number, profile))


class PlugIn(plugins.PlugIn):
    def __init__(self) -> None:
        probe_table.watch(
            probe_table.Probe.RAY_SHUTDOWN, "ray._private.worker:shutdown"
        )

    def on_decorated(self, function: FunctionType, options: Options) -> None:
        tag(function, options)

    def on_session(self, session: Session) -> None:
        if session.role is not Role.GATE:
            serve_driver(session)
            session.before_finish.append(_pass_on_sent)

    def reports_here(self) -> bool:
        return is_worker()
