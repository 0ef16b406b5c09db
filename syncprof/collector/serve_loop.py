"""Serves one process from another for as long as its recording lasts, however that
ends.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from syncprof.ipc import layout, processes

if TYPE_CHECKING:
    from syncprof.collector.server import CollectorServer

NAP_S = 0.01
READ_S = 0.1
EXEC_CHECK_S = 2.0
FLUSH_TIMEOUT_S = 4.0  # cupti.c waits a little less for the GPU


def detach_from_job() -> None:
    # A scheduler signals every process of a job. We end when the program has, and it
    # may need us until then.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.chdir("/")
    with contextlib.suppress(AttributeError, OSError):
        # Waking up must not take the program's core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Heartbeat:
    """Shows in a header that this process is alive, also while it is busy."""

    def __init__(self, header: memoryview) -> None:
        self.header = header
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while True:
            self.header[layout.HEARTBEAT] = time.monotonic_ns()
            time.sleep(0.2)


class Liveness:
    """Whether a process still writes to its memory, and when it was last seen to."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.seen_at = time.monotonic_ns()
        self._checked_at = time.monotonic()

    def holds(self) -> bool:
        if not processes.is_running(self.pid):
            return False
        if time.monotonic() - self._checked_at > EXEC_CHECK_S:
            if processes.has_replaced_itself(self.pid):
                return False
            self._checked_at = time.monotonic()
        self.seen_at = time.monotonic_ns()
        return True


def serve_until_exit(
    server: CollectorServer,
    header: memoryview,
    liveness: Liveness,
    goes_on: Callable[[], bool],
) -> None:
    """Return when the program leaves or dies, or when `goes_on` says so."""
    read_at = 0.0
    asked_at = time.monotonic()
    while not server.is_dismissed and not header[layout.FATAL_SIGNAL]:
        is_awaited = header[layout.IS_ASKED] or header[layout.HAS_LEFT]
        if is_awaited or time.monotonic() - read_at >= READ_S:
            if not liveness.holds() or not goes_on():
                break
            read_at = time.monotonic()
            server.serve()
        if is_awaited:
            asked_at = time.monotonic()
        if not server.is_dismissed:
            # A short block asks soon after it has begun, and the next soon after that.
            is_busy = time.monotonic() - asked_at < READ_S
            time.sleep(NAP_S / 10 if is_busy else NAP_S)
    server.read()


def report_for_program(
    server: CollectorServer, shared: layout.Shared, liveness: Liveness, reason: str = ""
) -> None:
    """Save what a program has left unfinished. Its signal handler prints the report."""
    header = shared.header
    fatal_signal = header[layout.FATAL_SIGNAL]
    deadline = time.monotonic() + FLUSH_TIMEOUT_S
    while fatal_signal and server.reads_cupti and time.monotonic() < deadline:
        if header[layout.DEVICE_FLUSHED]:
            break
        time.sleep(NAP_S)
    until = header[layout.SIGNALLED_AT] or liveness.seen_at
    report = server.conclude(until, fatal_signal, reason)
    words = report.encode(errors="replace")[: len(shared.final_report)]
    shared.final_report[: len(words)] = words
    header[layout.FINAL_REPORT_LENGTH] = len(words) + 1
    # Or the program could take us for dead before it has seen that.
    time.sleep(5 * NAP_S)
