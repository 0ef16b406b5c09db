"""One helper thread, on which torch's profiler runs and its records are read.

The profiler belongs to the thread that starts it, and the program's threads may end. Signals are
handled on the main thread, so a Ctrl-C cannot land in the middle of a job here and lose it.
"""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


class Background:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._ident: int | None = None
        self.interruption: BaseException | None = None  # for the caller to raise once it is safe

    def _serve(self) -> None:
        while True:
            self._jobs.get()()

    def run(self, job: Callable[[], Any], waits: bool = True) -> Any:
        """Jobs run in order. One that is not waited for must keep its own result and errors."""
        if self._ident is None:
            try:
                # Not a threading.Thread, which the program could see and try to join.
                self._ident = _thread.start_new_thread(self._serve, ())
            except RuntimeError:  # the interpreter is shutting down
                return job()
        if _thread.get_ident() == self._ident:
            return job()
        outcome: list[tuple[Any, BaseException | None]] = []
        done = _thread.allocate_lock()
        done.acquire()

        def serve() -> None:
            sys.settrace(None)
            try:
                outcome.append((job(), None))
            except BaseException as error:
                outcome.append((None, error))
            done.release()

        self._jobs.put(serve)
        while waits and not outcome:
            try:
                done.acquire()
            except BaseException as interruption:  # from a signal handler
                self.interruption = interruption
        result, error = outcome.pop() if waits else (None, None)
        if error:
            raise error
        return result
