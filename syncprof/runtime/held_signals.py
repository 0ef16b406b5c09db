"""Keeps the program's signal handlers out of our short critical sections."""

from __future__ import annotations

import _signal
import contextlib
from collections.abc import Iterator

_NAMES = "HUP INT QUIT USR1 USR2 ALRM TERM CHLD URG VTALRM PROF WINCH".split()
_HELD = [getattr(_signal, f"SIG{name}", 0) for name in _NAMES]
_set_mask = getattr(_signal, "pthread_sigmask", None)


@contextlib.contextmanager
def held_signals() -> Iterator[None]:
    """Deliver this thread's signals afterwards.

    A signal that the system gives to another thread still has its handler run here, so
    the sections must bear that too.
    """
    if not _set_mask:
        yield
        return
    before = _set_mask(_signal.SIG_BLOCK, ())
    try:
        _set_mask(_signal.SIG_BLOCK, _HELD)  # which can raise, from an earlier signal
        yield
    finally:
        _set_mask(_signal.SIG_SETMASK, before)
