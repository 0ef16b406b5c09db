"""Learns which of the libraries' functions are worth recording: those on the way to the
work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from syncprof.model.ownership import LIBRARY, USER
from syncprof.runtime.tracing.code_ids import ANONYMOUS
from syncprof.runtime.tracing.selection import Selection
from syncprof.runtime.tracing.targets import (
    CO_OPTIMIZED,
    CO_VARIADIC,
    absolute,
    functions_of,
    hidden_by,
    owner_of_file,
)

EAGER_LOOKS = 200  # after the last find
LATER_ONE_IN = 37  # a prime, so that no step's rhythm hides a caller
MAX_FOLLOWED = 500
MAX_DATASETS = 32
_PLUMBING = {"__call__", "__getattr__", "__getattribute__", "__enter__", "__exit__"}


def _only_passes_on(code: CodeType) -> bool:
    takes_anything = code.co_flags & CO_VARIADIC == CO_VARIADIC
    if takes_anything and (code.co_freevars or code.co_argcount <= 2):
        return True  # a decorator
    body = {line for *_, line in code.co_lines() if line and line > code.co_firstlineno}
    return len(body) <= 1 or code.co_name in _PLUMBING


def _is_named_function(code: CodeType) -> bool:
    return bool(code.co_flags & CO_OPTIMIZED) and code.co_name not in ANONYMOUS


def _code_behind(method: object) -> Iterator[CodeType]:
    if callable(method):
        for function in functions_of(method):
            for inner in hidden_by(function) or [function]:
                yield inner.__code__


def _with_wrapped(dataset: Any) -> list[Any]:
    """List a dataset and those that it wraps, as Subset and ConcatDataset do."""
    datasets = [dataset]
    for outer in datasets:
        if len(datasets) >= MAX_DATASETS:
            break
        attributes = getattr(outer, "__dict__", {})
        if type(attributes.get("datasets")) is list:
            datasets += attributes["datasets"][:MAX_DATASETS]
        elif "dataset" in attributes:
            datasets.append(attributes["dataset"])
    return datasets


def users_line(frame: FrameType | None) -> tuple[str, int]:
    while frame and owner_of_file(frame.f_code.co_filename) != USER:
        frame = frame.f_back
    return (
        (absolute(frame.f_code.co_filename), frame.f_lineno or 0) if frame else ("", 0)
    )


class Libraries:
    """Each method returns the code that it newly follows."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._looks = 0
        self._count = 0

    def _follow(self, code: CodeType, frame: FrameType | None) -> bool:
        is_new = not self._selection.followed.get(code) and self._count < MAX_FOLLOWED
        if is_new:
            self._selection.followed.set(code, users_line(frame))
            self._looks = 0
            self._count += 1
        return is_new

    def is_time_to_look(self) -> bool:
        self._looks += 1
        return self._looks < EAGER_LOOKS or self._looks % LATER_ONE_IN == 0

    def _library_frames(self, frame: FrameType | None) -> list[FrameType]:
        """Return the library's functions that lie between this frame and the user's
        code.
        """
        found: list[FrameType] = []
        between: list[FrameType] = []
        while frame and not self._selection.left_out.get(frame.f_code):
            owner = owner_of_file(frame.f_code.co_filename)
            if owner == LIBRARY and _is_named_function(frame.f_code):
                between.append(frame)
            elif owner == USER:
                found += between
                between = []
            frame = frame.f_back
        # What calls the user's outermost code, such as pytest, is not the user's work.
        # A library that is run is.
        if frame or self._selection.runs_library:
            found += between
        return found

    def on_the_way_to(self, frame: FrameType | None) -> list[CodeType]:
        """Follow the callers of a module, a backward pass, an optimizer's step, a
        loader or a sync.
        """
        new = []
        for caller in self._library_frames(frame):
            code = caller.f_code
            if self._selection.followed.get(code) or _only_passes_on(code):
                continue
            if self._follow(code, caller):
                new.append(code)
        return new

    def _methods_of(
        self, instances: Iterable[Any], names: list[str], frame: FrameType
    ) -> list[CodeType]:
        new = []
        for owner in dict.fromkeys(map(type, instances)):
            for name in names:
                for code in _code_behind(getattr(owner, name, None)):
                    is_library = owner_of_file(code.co_filename) == LIBRARY
                    if is_library and self._follow(code, frame):
                        new.append(code)
        return new

    def forwards_of(self, modules: Iterable[Any], frame: FrameType) -> list[CodeType]:
        """Follow each `forward`, and the method that does its work if it only calls
        one.
        """
        modules = list(modules)
        new = self._methods_of(modules, ["forward"], frame)
        for module in {type(module): module for module in modules}.values():
            for code in _code_behind(getattr(type(module), "forward", None)):
                if _only_passes_on(code):
                    new += self._methods_of([module], list(code.co_names), frame)
        return new

    def readers_of(self, dataset: Any, frame: FrameType) -> list[CodeType]:
        names = ["__getitem__", "__getitems__", "__iter__"]
        return self._methods_of(_with_wrapped(dataset), names, frame)
