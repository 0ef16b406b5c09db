"""The entry point of the collector's own process."""

from __future__ import annotations

import _socket
import os
import stat

from syncprof.collector.serve_loop import Heartbeat, detach_from_job
from syncprof.ipc.memory import SharedMemory

SLOW_WRITE_TIMEOUT_S = 60


def main(descriptor: int, listener_descriptor: int, program: int) -> None:
    detach_from_job()
    shared = SharedMemory(descriptor).for_collector()
    os.close(descriptor)
    heartbeat = Heartbeat(shared.header)
    # Only now: these take a while, and the program watches the heartbeat.
    from syncprof.collector.supervisor import Supervisor
    from syncprof.reports.saving import wait_for_slow_writes

    listener = None
    if stat.S_ISSOCK(os.fstat(listener_descriptor).st_mode):
        listener = _socket.socket(fileno=listener_descriptor)
    supervisor = Supervisor(listener, program, heartbeat, shared)
    del shared  # so that it is unmapped when its recording has ended
    supervisor.run()
    wait_for_slow_writes(SLOW_WRITE_TIMEOUT_S)
    os._exit(0)
