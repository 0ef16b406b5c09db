"""A mapping that keeps no key alive.

Equal code objects and modules are still different keys.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[0] if entry else None

    def set(self, key: object, value: T) -> None:
        # The callback is in C, where no signal handler can run and lose its exception.
        self._entries[id(key)] = (
            value,
            weakref.ref(key, partial(self._entries.pop, id(key))),
        )

    def objects(self) -> list[Any]:
        keys = [reference() for _, reference in list(self._entries.values())]
        return [key for key in keys if key is not None]
