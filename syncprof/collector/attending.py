"""Serves one process from another for as long as its recording lasts, however that ends."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from syncprof.stream import layout, processes

if TYPE_CHECKING:
    from syncprof.collector.host import Host

NAP_S, READ_S, EXEC_CHECK_S = 0.01, 0.1, 2.0
FLUSH_PATIENCE_S = 4.0  # cupti.c waits a little less for the GPU


def _release(memory: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        memory.madvise(mmap.MADV_REMOVE, start, length)


def view_of(memory: mmap.mmap) -> layout.Shared:
    return layout.Shared(memoryview(memory), partial(_release, memory) if hasattr(mmap, "MADV_REMOVE") else None)


def stand_back() -> None:
    # A scheduler signals every process of a job. We end when the program has, and it may need us until then.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.chdir("/")
    with contextlib.suppress(AttributeError, OSError):  # waking up must not take the program's core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def start_heartbeat(header: memoryview) -> None:
    def beat() -> None:
        while True:
            header[layout.HEARTBEAT] = time.monotonic_ns()
            time.sleep(0.2)

    threading.Thread(target=beat, daemon=True).start()


class Presence:
    """Whether a process still writes to its memory, and when it was last seen to."""

    def __init__(self, pid: int) -> None:
        self.pid, self.seen_at, self._checked_at = pid, time.monotonic_ns(), time.monotonic()

    def holds(self) -> bool:
        is_due = time.monotonic() - self._checked_at > EXEC_CHECK_S
        if not processes.is_running(self.pid) or (is_due and processes.has_replaced_itself(self.pid)):
            return False
        self.seen_at = time.monotonic_ns()
        self._checked_at = time.monotonic() if is_due else self._checked_at
        return True


def attend(host: Host, shared: layout.Shared, program: int, goes_on: Callable[[], bool]) -> None:
    """`goes_on` is called in each round."""
    header, presence, read_at, reason = shared.header, Presence(program), 0.0, ""
    while not host.is_dismissed and not header[layout.FATAL_SIGNAL]:
        if header[layout.IS_ASKED] or header[layout.HAS_LEFT] or time.monotonic() - read_at >= READ_S:
            if not presence.holds():
                break
            if not goes_on():
                reason = "a process was still busy when the report was made"
                break
            read_at = time.monotonic()
            host.serve()
        time.sleep(NAP_S / 10 if header[layout.IS_ASKED] else NAP_S)
    if host.is_dismissed:
        return
    host.read()
    deadline = time.monotonic() + FLUSH_PATIENCE_S
    fatal_signal, awaits_flush = header[layout.FATAL_SIGNAL], host.reads_cupti
    while fatal_signal and awaits_flush and not header[layout.DEVICE_FLUSHED] and time.monotonic() < deadline:
        time.sleep(NAP_S)
    text = host.conclude(header[layout.SIGNALLED_AT] or presence.seen_at, fatal_signal, reason)
    words = text.encode(errors="replace")[: len(shared.last_words)]
    shared.last_words[: len(words)] = words
    header[layout.LAST_WORDS_LENGTH] = len(words) + 1
    time.sleep(5 * NAP_S)  # so that the program does not take us for dead before it has seen that
