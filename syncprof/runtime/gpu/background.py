"""A helper thread for torch's profiler, which belongs to the thread that starts it.

The program's threads may end.
"""

from __future__ import annotations

import sys
from _queue import SimpleQueue
from collections.abc import Callable
from typing import Any

from syncprof.unpatched import start_new_thread


class Background:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None] = (
            SimpleQueue()
        )
        self._is_running = False

    def _serve(self) -> None:
        sys.settrace(None)
        while order := self._jobs.get():
            try:
                order[1].put((order[0](), None))
            except BaseException as error:
                order[1].put((None, error))

    def run(self, job: Callable[[], Any]) -> Any:
        if not self._is_running:
            try:
                # Not a threading.Thread, which the program could see.
                start_new_thread(self._serve, ())
            except RuntimeError:  # the interpreter is shutting down
                return job()
            self._is_running = True
        outcome: SimpleQueue[Any] = SimpleQueue()
        self._jobs.put((job, outcome))
        result, error = outcome.get()
        if error:
            raise error
        return result

    def end(self) -> None:
        if self._is_running:
            self._jobs.put(None)
        self._is_running = False
