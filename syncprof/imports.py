"""Runs a function once the program has imported a module, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[], AbstractContextManager[Any]]  # entered for as long as the import runs


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], None], around: Around) -> None:
        self._name, self._callback, self._around = name, callback, around
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module") or isinstance(loader, type):
            return spec
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            del loader.exec_module
            with self._around():
                execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        loader.exec_module = execute_then_call
        return spec


def after_import(name: str, callback: Callable[[], None], around: Around = nullcontext) -> None:
    if sys.modules.get(name) is not None:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback, around))
