"""Follows one process through its recordings and its execs, until it ends.

A process hands over new memory for each recording, so that a program with many blocks
starts one collector. After an exec, the new program takes the run over if it is a
Python with syncprof. Otherwise it is a command, whose subprocesses do the recording.
"""

from __future__ import annotations

import contextlib
import gc
import os
import time

from syncprof.collector.children import NO_STDERR, ChildRegistry
from syncprof.collector.serve_loop import (
    NAP_S,
    Heartbeat,
    Liveness,
    report_for_program,
    serve_until_exit,
)
from syncprof.collector.server import CollectorServer
from syncprof.ipc import handoff, layout, processes


class Supervisor:
    def __init__(
        self,
        listener: handoff.Listener | None,
        program: int,
        heartbeat: Heartbeat,
        shared: layout.Shared,
    ) -> None:
        self._can_wait = listener is not None
        self._program = program
        self._heartbeat = heartbeat
        self._children = ChildRegistry(listener, program)
        self._children.next_recordings.append(shared)
        gc.freeze()  # collecting is then quick, and forks share more pages

    def run(self) -> None:
        while self._children.next_recordings:
            self._serve(self._children.next_recordings.pop(0))
            gc.collect()  # which unmaps its memory
        self._children.close()

    def _serve(self, shared: layout.Shared) -> None:
        children = self._children
        shared.header[layout.COLLECTOR_PID] = os.getpid()
        self._heartbeat.header = shared.header
        server = CollectorServer(shared, children)
        liveness = Liveness(self._program)
        was_command = children.command_stderr is not None

        def has_announced_exec() -> bool:
            return children.command_stderr is not None and not was_command

        def goes_on() -> bool:
            children.serve(wants_leader=not server.has_code, stops=server.stops_program)
            if has_announced_exec() and processes.has_replaced_itself(self._program):
                return False
            return not children.next_recordings

        serve_until_exit(server, shared.header, liveness, goes_on)
        children.accept()
        is_replaced = (
            children.next_recordings
            or has_announced_exec()
            or processes.is_running(self._program)
        )
        if server.is_dismissed:
            children.begin_new_job()
            self._wait_for_next_recording()
        elif is_replaced and not shared.header[layout.FATAL_SIGNAL]:
            self._serve_after_exec(server)
        else:
            report_for_program(server, shared, liveness)

    def _wait_for_next_recording(self) -> None:
        deadline = time.monotonic() + layout.MAX_IDLE_S
        while self._can_wait and time.monotonic() < deadline:
            if self._children.next_recordings or not processes.is_running(
                self._program
            ):
                return
            self._children.turn_away(timeout_s=5 * NAP_S)

    def _serve_after_exec(self, server: CollectorServer) -> None:
        children = self._children
        before = server.note_exec()
        while not children.next_recordings and processes.is_running(self._program):
            children.serve(wants_leader=not server.has_code, stops=server.stops_program)
            if children.awaiting_save:
                server.save_job(is_complete=not children.has_command_children)
                children.release_awaiting()
            elif children.has_command_children:
                server.serve()  # for its snapshots
            time.sleep(NAP_S)
        children.accept()
        if children.next_recordings:
            if before:
                children.job.add_before_exec(before)
            return
        children.job.is_command = not server.has_code
        reply = server.finish_job()
        if children.command_stderr is not None and children.command_stderr != NO_STDERR:
            with contextlib.suppress(OSError):
                with open(children.command_stderr, "wb", closefd=False) as stderr:
                    stderr.write(reply.stderr.encode(errors="replace"))
