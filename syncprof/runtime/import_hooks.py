"""Runs a function once the program has imported a module, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[
    [], AbstractContextManager[Any]
]  # entered for as long as the import runs
Wish = tuple[Callable[[], None] | None, Around | None]


class _Watcher:
    """There is one, and it is on sys.meta_path only while something is awaited."""

    def __init__(self) -> None:
        self.wishes: dict[str, list[Wish]] = {}
        self._searching: set[str] = set()

    def update(self) -> None:
        self.wishes = {
            name: wishes for name, wishes in list(self.wishes.items()) if wishes
        }
        others = [finder for finder in sys.meta_path if finder is not self]
        if (self in sys.meta_path) != bool(self.wishes):
            # A new list, since an import in another thread may be going through the old one.
            sys.meta_path = [self, *others] if self.wishes else others

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self.wishes or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        loader: Any = spec and spec.loader
        if (
            not hasattr(loader, "exec_module")
            or isinstance(loader, type)
            or "exec_module" in getattr(loader, "__dict__", ["exec_module"])
        ):
            return spec
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            if module.__name__ != name:  # one loader may serve a whole archive
                return execute(module)
            vars(loader).pop("exec_module", None)
            with ExitStack() as stack:
                for _, around in self.wishes.get(name, ()):
                    if around:
                        stack.enter_context(around())
                execute(module)
            for callback, _ in self.wishes.pop(name, ()):
                if callback:
                    callback()
            self.update()

        loader.exec_module = execute_then_call
        return spec


_watcher = _Watcher()


def after_import(
    name: str, callback: Callable[[], None] | None, around: Around | None = None
) -> Callable[[], None]:
    """Returns what cancels it."""
    wish = callback, around
    if sys.modules.get(name) is None:
        _watcher.wishes.setdefault(name, []).append(wish)
        _watcher.update()
    elif callback:
        callback()

    def cancel() -> None:
        wishes = _watcher.wishes.get(name, [])
        with contextlib.suppress(ValueError):
            wishes.remove(wish)
        if not wishes:
            _watcher.update()

    return cancel
