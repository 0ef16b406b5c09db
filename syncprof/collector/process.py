"""The collector's own process. It lasts as long as the recording does, however that ends."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import threading
import time
from functools import partial

from syncprof.stream import layout, processes

NAP_S, READ_S, EXEC_CHECK_S = 0.01, 0.1, 2.0
FLUSH_PATIENCE_S = 4.0  # cupti.c waits a little less for the GPU


def _beat(header: memoryview) -> None:
    while True:
        header[layout.HEARTBEAT] = time.monotonic_ns()
        time.sleep(0.2)


def _release(memory: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        memory.madvise(mmap.MADV_REMOVE, start, length)


def _stand_back() -> None:
    # A scheduler signals every process of a job. We end when the program has, and it may need us until then.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.chdir("/")
    with contextlib.suppress(AttributeError, OSError):  # waking up must not take the program's core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main(descriptor: int, program: int) -> None:
    _stand_back()
    memory = mmap.mmap(descriptor, layout.SIZE)
    shared = layout.Shared(memoryview(memory), partial(_release, memory) if hasattr(mmap, "MADV_REMOVE") else None)
    header = shared.header
    threading.Thread(target=_beat, args=(header,), daemon=True).start()
    from syncprof.collector.host import Host  # only now: it takes a while, and the program watches the beat

    host, read_at, checked_at = Host(shared), 0.0, time.monotonic()
    alive_at = time.monotonic_ns()
    while not host.is_dismissed and not header[layout.FATAL_SIGNAL]:
        now = time.monotonic()
        if header[layout.IS_ASKED] or now - read_at >= READ_S:
            if not processes.is_running(program) or (
                now - checked_at > EXEC_CHECK_S and processes.has_replaced_itself(program)
            ):
                break
            alive_at, read_at = time.monotonic_ns(), now
            checked_at = now if now - checked_at > EXEC_CHECK_S else checked_at
            host.serve()
        time.sleep(NAP_S / 10 if header[layout.IS_ASKED] else NAP_S)
    if not host.is_dismissed:
        host.read()
        deadline = time.monotonic() + FLUSH_PATIENCE_S
        fatal_signal, awaits_flush = header[layout.FATAL_SIGNAL], host.reads_cupti
        while fatal_signal and awaits_flush and not header[layout.DEVICE_FLUSHED] and time.monotonic() < deadline:
            time.sleep(NAP_S)
        text = host.conclude(header[layout.SIGNALLED_AT] or alive_at, fatal_signal)
        words = text.encode(errors="replace")[: len(shared.last_words)]
        shared.last_words[: len(words)] = words
        header[layout.LAST_WORDS_LENGTH] = len(words) + 1
        time.sleep(5 * NAP_S)  # so that the program does not take us for dead before it has seen that
    os._exit(0)
