"""Learns which of the libraries' functions are worth recording: those on the way to the work."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from syncprof.model.ownership import LIBRARY, USER
from syncprof.runtime.tracing.code_ids import ANONYMOUS
from syncprof.runtime.tracing.selection import CO_OPTIMIZED, Selection
from syncprof.runtime.tracing.targets import (
    absolute,
    functions_of,
    hidden_by,
    owner_of_file,
)

# After the last find; a prime, so that no step's rhythm hides a caller.
EAGER_LOOKS = 200
LATER_ONE_IN = 37
MAX_FOLLOWED = 500
MAX_DATASETS = 32
_TAKES_ANYTHING = 0x4 | 0x8  # *args, **kwargs
_PLUMBING = {"__call__", "__getattr__", "__getattribute__", "__enter__", "__exit__"}


def _only_passes_on(code: CodeType) -> bool:
    is_decorator = code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING and (
        code.co_freevars or code.co_argcount <= 2
    )
    is_short = (
        len(
            {
                line
                for *_, line in code.co_lines()
                if line and line > code.co_firstlineno
            }
        )
        <= 1
    )
    return bool(is_decorator) or is_short or code.co_name in _PLUMBING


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
            self._count = self._count + 1
        return is_new

    def is_time_to_look(self) -> bool:
        self._looks += 1
        return self._looks < EAGER_LOOKS or self._looks % LATER_ONE_IN == 0

    def on_the_way_to(self, frame: FrameType | None) -> list[CodeType]:
        """`frame` is a module's call, a backward pass, an optimizer's step, a loader or a sync."""
        found = list[FrameType]()
        between = list[FrameType]()
        while frame and not self._selection.left_out.get(frame.f_code):
            code = frame.f_code
            owner = owner_of_file(frame.f_code.co_filename)
            if (
                owner == LIBRARY
                and code.co_flags & CO_OPTIMIZED
                and code.co_name not in ANONYMOUS
            ):
                between.append(frame)
            elif owner == USER:
                found = found + between
                between = []
            frame = frame.f_back
        # What calls the user's outermost code, such as pytest, is not the user's work. A library that is run is.
        found += between if frame or self._selection.runs_library else []
        new = (
            at
            for at in found
            if not self._selection.followed.get(at.f_code)
            and not _only_passes_on(at.f_code)
        )
        return [at.f_code for at in new if self._follow(at.f_code, at)]

    def _methods_of(
        self, instances: Iterable[Any], names: Iterable[str], frame: FrameType
    ) -> list[CodeType]:
        methods = (
            getattr(owner, name, None)
            for owner in dict.fromkeys(map(type, instances))
            for name in names
        )
        functions = (
            function
            for method in methods
            if callable(method)
            for function in functions_of(method)
        )
        codes = [
            inner.__code__
            for function in functions
            for inner in hidden_by(function) or [function]
        ]
        return [
            code
            for code in codes
            if owner_of_file(code.co_filename) == LIBRARY and self._follow(code, frame)
        ]

    def forwards_of(self, modules: Iterable[Any], frame: FrameType) -> list[CodeType]:
        return self._methods_of(modules, ["forward"], frame)

    def readers_of(self, dataset: Any, frame: FrameType) -> list[CodeType]:
        """Of a dataset, and of those that it wraps, as Subset and ConcatDataset do."""
        datasets = [dataset]
        for attributes in (
            getattr(outer, "__dict__", {})
            for outer in datasets
            if len(datasets) < MAX_DATASETS
        ):
            inner = attributes.get("datasets")
            datasets += (
                inner[:MAX_DATASETS]
                if type(inner) is list
                else [attributes.get("dataset")] * bool(attributes)
            )
        return self._methods_of(
            datasets, ["__getitem__", "__getitems__", "__iter__"], frame
        )
