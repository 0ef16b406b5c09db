"""Imports our modules without meeting the program's: its folder may hold a signal.py or a statistics.py."""

from __future__ import annotations

import os
import sys
from types import ModuleType

_DEPENDENCIES = {"numpy", "msgspec", "rich", "jinja2", "markupsafe", "pygments", "line_profiler"}
_ALWAYS_LOADED = set("os abc codecs encodings io site stat posixpath genericpath zipimport importlib runpy".split())


def shadowed_by(folder: str) -> set[str]:
    """The modules that we may import, and of which the folder has its own."""
    if os.path.basename(folder) in ("site-packages", "dist-packages") or folder == os.path.dirname(os.__file__):
        return set()
    try:
        names = {name.removesuffix(".py"): name for name in os.listdir(folder or ".")}
    except OSError:
        return set()
    met = names.keys() & (sys.stdlib_module_names | _DEPENDENCIES) - set(sys.builtin_module_names)
    return {name for name in met if names[name] != name or os.path.exists(os.path.join(folder, name, "__init__.py"))}


def forget(names: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def make_way_for(folder: str) -> None:
    """Before a program starts: its own module must win over one of the same name that only we had imported."""
    forget(shadowed_by(folder) - _ALWAYS_LOADED)


def import_ours(name: str) -> ModuleType:
    if module := sys.modules.get(name):
        if not getattr(module.__spec__, "_initializing", False):
            return module
    folder = sys.path[0] if sys.path and isinstance(sys.path[0], str) else None
    shadowed = set() if folder is None else shadowed_by(folder)
    if not shadowed:
        __import__(name)
        return sys.modules[name]
    programs, path = forget(shadowed), sys.path
    sys.path = [entry for entry in path if entry != folder]
    try:
        __import__(name)
        return sys.modules[name]
    finally:
        sys.path = path
        forget(shadowed)
        sys.modules.update(programs)
