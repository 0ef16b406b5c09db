"""Matches code against the patterns of --only: paths, and dotted names."""

from __future__ import annotations

import functools
import os
from types import CodeType, FrameType
from typing import NamedTuple

from syncprof.model.ownership import PACKAGE
from syncprof.runtime.tracing.targets import absolute, is_users_file

_real_path = functools.lru_cache(4096)(os.path.realpath)


class PatternMatch(NamedTuple):
    pattern: str
    is_exact: bool  # it names this function, and not what holds it


def resolved(pattern: str) -> str:
    """Make a pattern mean the same after a change of folder, and in a child."""
    return os.path.realpath(pattern) if os.path.exists(pattern) else pattern


def _dotted_names(module: str, path: str, name: str) -> list[str]:
    names = [f"{module}.{name}"]
    stem, _ = os.path.splitext(os.path.basename(path))
    if stem == "__init__":
        names.append(f"{module}.__init__")
    if module == "__main__":
        names += [f"{stem}.{name}", name]
    return names


def _is_within(name: str, pattern: str, separator: str) -> bool:
    return name == pattern or name.startswith(pattern + separator)


def first_match(
    patterns: tuple[str, ...], code: CodeType, name: str, frame: FrameType
) -> PatternMatch | None:
    file = code.co_filename
    if file.startswith(PACKAGE) or (file.startswith("<") and not is_users_file(file)):
        return None
    spec = frame.f_globals.get("__spec__")
    module = getattr(spec, "name", None) or frame.f_globals.get("__name__")
    if not isinstance(module, str):
        return None
    path = _real_path(absolute(file))
    names = _dotted_names(module, path, name)
    for pattern in patterns:
        covers_name = any(_is_within(dotted, pattern, ".") for dotted in names)
        if covers_name or _is_within(path, pattern, os.sep):
            return PatternMatch(pattern, is_exact=pattern in names)
    return None
