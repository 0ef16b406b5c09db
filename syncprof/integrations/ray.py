"""Carries decoration to Ray's workers, and their profiles back through Ray's own key-value store."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import zlib
from dataclasses import replace
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from syncprof.device.torch_private import find
from syncprof.errors import Warn
from syncprof.imports import after_import
from syncprof.options import Options

if TYPE_CHECKING:
    from syncprof.profile import Profile
    from syncprof.session import Session

NAMESPACE = b"syncprof"
FREE_NS = 500_000_000  # of sending, before it is rationed
SEND_SHARE = 0.03
QUIET_S = 0.3  # without a call, before a postponed profile is sent
COLLECT_S = 10.0
_untagged: WeakKeyDictionary[FunctionType, Options] = WeakKeyDictionary()


class Tag:
    """Sits in a decorated function's __dict__. Unpickling it in a Ray worker decorates the copy there."""

    def __init__(self, code: CodeType, name: str, options: Options) -> None:
        self.code, self.name, self.options = code, name, options

    def __reduce__(self) -> tuple[Any, ...]:
        import linecache

        # Pickle's memo makes this the very code object that the function's copy gets.
        source = linecache.getlines(self.code.co_filename)
        return _arrive, (self.code, self.name, replace(self.options, output=()), source)

    def __deepcopy__(self, memo: object) -> Tag:
        return self


def tag(function: FunctionType, options: Options) -> None:
    """Programs that never import Ray keep their functions untouched."""
    if not _untagged and "ray" not in sys.modules:
        after_import("ray", _tag_all)
    _untagged[function] = options
    if "ray" in sys.modules:
        _tag_all()


def _tag_all() -> None:
    while _untagged:
        function, options = _untagged.popitem()
        vars(function)["__syncprof__"] = Tag(function.__code__, function.__qualname__, options)


def _arrive(code: CodeType, name: str, options: Options, source: list[str]) -> Tag:
    from syncprof import api, engine, is_enabled

    if is_enabled() and (is_worker() or engine.current()):
        api.choose([(code, name)], options)
        if (running := engine.current()) and source:
            running.selection.sources.setdefault(os.path.abspath(code.co_filename), source)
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
    """A worker is killed without notice, so its profile goes out as each outermost call returns."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._key = _prefix() + f"{socket.gethostname()}-{os.getpid()}-{id(session)}".encode()
        self._began, self._spent = time.monotonic_ns(), 0
        self._sent_calls = 0
        self._called_at = 0.0
        self._is_owed = False

    def on_tick(self, now: int) -> None:
        if self._session.outer_calls == self._sent_calls:
            return
        self._sent_calls, self._called_at = self._session.outer_calls, time.monotonic()
        if self._spent < FREE_NS + SEND_SHARE * (now - self._began):
            self._send_snapshot()
        elif not self._is_owed:
            self._is_owed = True
            _store()._internal_kv_put(self._key + b"/owed", b"1", namespace=NAMESPACE)
            threading.Thread(target=self._session.engine.guarded(self._send_when_quiet), daemon=True).start()

    def _send_when_quiet(self) -> None:
        while time.monotonic() - self._called_at < QUIET_S:
            time.sleep(QUIET_S / 3)
        self._is_owed = False
        if not self._session.is_finished:
            self._send_snapshot()
        _store()._internal_kv_del(self._key + b"/owed", namespace=NAMESPACE)

    def _send_snapshot(self) -> None:
        start = time.monotonic_ns()
        self._send(self._session.snapshot())
        self._spent += time.monotonic_ns() - start

    def _send(self, profile: Profile) -> None:
        profile.host = socket.gethostname()
        _store()._internal_kv_put(self._key, zlib.compress(profile.to_json(), 1), namespace=NAMESPACE)

    def on_finish(self, session: Session) -> None:
        if session.profile and _worker():
            self._send(session.profile)


def serve_driver(session: Session) -> None:
    """In a worker, make the session send its profile instead of printing or saving it."""
    if is_worker():
        sender = _Sender(session)
        session.ticker, session.ticks_on_call = sender.on_tick, True
        session.publishes = lambda finished: False
        session.on_finish.append(sender.on_finish)


def collect(warn: Warn) -> list[Profile]:
    """In the driver, take what the workers have sent."""
    if _worker() is None or is_worker():
        return []
    from syncprof.profile import parse

    store, deadline = _store(), time.monotonic() + COLLECT_S
    while any(key.endswith(b"/owed") for key in store._internal_kv_list(_prefix(), namespace=NAMESPACE)):
        if time.monotonic() > deadline:
            warn("ranks-missing", "a Ray worker ended or was still busy, so its last calls are missing")
            break
        time.sleep(QUIET_S / 3)
    profiles = []
    for key in sorted(store._internal_kv_list(_prefix(), namespace=NAMESPACE)):
        content = store._internal_kv_get(key, namespace=NAMESPACE)
        store._internal_kv_del(key, namespace=NAMESPACE)
        if content and not key.endswith(b"/owed"):
            profiles.append(parse(zlib.decompress(content), "a Ray worker's profile"))
    return profiles


def combine(driver: Profile, workers: list[Profile]) -> tuple[list[Profile], Profile]:
    """Every process's profile under a rank of its own, and their merge."""
    from syncprof.analysis.merge import merge

    profiles = [profile for profile in (*workers, driver) if profile.functions] or [driver]
    taken: set[int] = set()
    for profile in sorted(profiles, key=lambda profile: profile.rank is None):
        if profile.rank is None or profile.rank in taken:  # tasks and actors have none
            profile.rank = next(number for number in range(len(profiles) + 1) if number not in taken)
        taken.add(profile.rank)
    merged = merge(profiles) if len(profiles) > 1 else profiles[0]
    merged.warnings += [notice for notice in driver.warnings if notice.code == "ranks-missing"]
    return profiles, merged
