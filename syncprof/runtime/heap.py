"""Finds objects that the program has not shown to us. It is slow, so ask rarely."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from syncprof.model.ownership import USER, owner_of

FROZEN_BY_PYTHON = 1000  # 3.12 starts with a few hundred
MAX_VISITED = 100_000
MAX_MEMBERS = 2000


def _held_by_the_stack() -> Iterator[Any]:
    """Yield the objects that this thread's frames hold, the nearest first."""
    found: list[Any] = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        # Before 3.13, reading a function's locals keeps them alive, and the user's may
        # be large tensors.
        is_kept = (
            sys.version_info < (3, 13) and owner_of(frame.f_code.co_filename) == USER
        )
        found += list((frame.f_globals if is_kept else frame.f_locals).values())
        frame = frame.f_back
    seen = set(map(id, found))
    for holder in found:
        yield holder
        if len(found) < MAX_VISITED and not issubclass(
            type(holder), ModuleType | type | FunctionType | CodeType
        ):
            members = {
                id(member): member
                for member in filter(
                    gc.is_tracked, gc.get_referents(holder)[:MAX_MEMBERS]
                )
            }
            found += [
                member for address, member in members.items() if address not in seen
            ]
            seen.update(members)


def instances_of(kind: object) -> Iterator[Any]:
    yield from (found for found in gc.get_referrers(kind) if type(found) is kind)
    if gc.get_freeze_count() > FROZEN_BY_PYTHON:
        # gc.freeze() hides objects from that search.
        yield from (found for found in _held_by_the_stack() if type(found) is kind)
