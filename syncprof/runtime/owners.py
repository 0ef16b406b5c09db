"""Tells which `with` block the running code belongs to.

A block belongs to the thread, task or greenlet that entered it, so it is kept in a
context variable. Tasks that start inside a block inherit it by themselves. Threads and
a thread pool's jobs get it from the probes.

The recorder counts each line apart for each owner's number. A number always stands for
the same place among nested blocks, so that it can be used again.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection
from contextvars import ContextVar

from syncprof.ipc.messages import BlockOwner, Send
from syncprof.runtime.tracing.weak import ByIdentity


class Owner:
    def __init__(self, number: int, outer: Owner | None, *, is_gate: bool) -> None:
        self.number = number
        self.outer = outer
        self.is_gate = is_gate
        self.is_open = True

    def with_outer_ones(self) -> list[Owner]:
        return [self, *self.outer.with_outer_ones()] if self.outer else [self]


_NOBODY = Owner(0, None, is_gate=True)
_CALLER_OF_BACKWARD = Owner(0, None, is_gate=True)  # in autograd's threads
VARIABLE: ContextVar[Owner] = ContextVar("syncprof.owner")


class Owners:
    """Only the controller opens and closes them, under its lock."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._open: list[Owner] = []
        self._numbers: dict[tuple[int, int, bool], int] = {}  # by place
        self._handed_over: ByIdentity[Owner] = ByIdentity()  # to threads and pool jobs
        self._in_backward = _NOBODY

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def _of_new_thread(self) -> Owner:
        # current_thread() would register a thread that Python did not start.
        thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
        if thread is None or "Dummy" in type(thread).__name__:
            return _CALLER_OF_BACKWARD
        return self._handed_over.get(thread) or _NOBODY

    def current(self) -> Owner:
        """Return the innermost open block that the running code is in."""
        owner = VARIABLE.get(None)
        if owner is None:
            owner = self._of_new_thread()
            VARIABLE.set(owner)
        if owner is _CALLER_OF_BACKWARD:
            owner = self._in_backward
        while not owner.is_open:
            owner = owner.outer or _NOBODY
        return owner

    def current_number(self) -> int:
        return self.current().number if self._open else 0

    def are_others_open(self) -> bool:
        """Tell whether there is a block that the running code is not in."""
        own = self.current().with_outer_ones() if self._open else []
        return any(owner not in own for owner in self._open)

    def _number_for(self, outer: Owner, is_gate: bool, taken: set[int]) -> int:
        for slot in itertools.count():
            place = outer.number, slot, is_gate
            if place not in self._numbers:
                number = len(self._numbers) + 1
                self._send(BlockOwner(number, outer.number, is_gate))
                self._numbers[place] = number
            if self._numbers[place] not in taken:
                break
        return self._numbers[place]

    def open(self, still_running: Collection[int], *, is_gate: bool) -> Owner:
        """Begin a block here. Threads are still on lines of `still_running` numbers."""
        outer = self.current()
        taken = set(still_running)
        for owner in self._open:
            taken.update(each.number for each in owner.with_outer_ones())
        owner = Owner(self._number_for(outer, is_gate, taken), outer, is_gate=is_gate)
        self._open.append(owner)
        VARIABLE.set(owner)
        return owner

    def close(self, owner: Owner) -> None:
        """End a block.

        The variable stays, since a block may end in another context than it began.
        """
        if owner.is_open:
            owner.is_open = False
            self._open.remove(owner)

    def hand_over(self, receiver: object) -> None:
        """Pass the current owner to a thread that is being started, or to a job that is
        given to a pool.
        """
        if self._open:
            self._handed_over.set(receiver, self.current())

    def begin_job(self, job: object) -> None:
        VARIABLE.set(self._handed_over.get(job) or _NOBODY)

    def set_in_backward(self, is_entering: bool) -> bool:
        """Make autograd's threads work for whoever calls backward().

        Return whether that changed anything.
        """
        before = self._in_backward
        if is_entering and self._open:
            self._in_backward = self.current()
        elif self._open and before is self.current():
            self._in_backward = _NOBODY
        return self._in_backward is not before
