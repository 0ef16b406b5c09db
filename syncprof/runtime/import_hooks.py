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

# Entered for as long as the import runs.
Context = Callable[[], AbstractContextManager[Any]]
_Hooks = tuple[Callable[[], None] | None, Context | None]


def _can_patch(loader: object) -> bool:
    """Tell whether it is an instance, and its exec_module is still that of its class."""
    if isinstance(loader, type) or not hasattr(loader, "exec_module"):
        return False
    return hasattr(loader, "__dict__") and "exec_module" not in vars(loader)


class _Watcher:
    """There is one, and it is on sys.meta_path only while something is awaited."""

    def __init__(self) -> None:
        self.requests: dict[str, list[_Hooks]] = {}
        self._searching: set[str] = set()

    def update(self) -> None:
        self.requests = {
            name: requests for name, requests in list(self.requests.items()) if requests
        }
        others = [finder for finder in sys.meta_path if finder is not self]
        if (self in sys.meta_path) != bool(self.requests):
            # A new list, since an import in another thread may be going through the old
            # one.
            sys.meta_path = [self, *others] if self.requests else others

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self.requests or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        loader: Any = spec and spec.loader
        if not _can_patch(loader):
            return spec
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            if module.__name__ != name:  # one loader may serve a whole archive
                return execute(module)
            vars(loader).pop("exec_module", None)
            with ExitStack() as stack:
                for _, context in self.requests.get(name, ()):
                    if context:
                        stack.enter_context(context())
                execute(module)
            for callback, _ in self.requests.pop(name, ()):
                if callback:
                    callback()
            self.update()

        loader.exec_module = execute_then_call
        return spec


_watcher = _Watcher()


def after_import(
    name: str, callback: Callable[[], None] | None, context: Context | None = None
) -> Callable[[], None]:
    """Call back once a module is imported. Return what cancels that."""
    request = callback, context
    if sys.modules.get(name) is None:
        _watcher.requests.setdefault(name, []).append(request)
        _watcher.update()
    elif callback:
        callback()

    def cancel() -> None:
        requests = _watcher.requests.get(name, [])
        with contextlib.suppress(ValueError):
            requests.remove(request)
        if not requests:
            _watcher.update()

    return cancel
