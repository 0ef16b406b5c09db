"""Decides which code is recorded, and names it."""

from __future__ import annotations

import dis
import inspect
import linecache
import os
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType

from syncprof.device import torch_private
from syncprof.lines.kinds import BODY, FUNCTION, IGNORED, INLINE, REGION, CodeClass
from syncprof.lines.targets import PACKAGE, is_users_file, nested_code
from syncprof.stacks import Location, Scope

_ANONYMOUS = {"<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_UNRECORDED: CodeClass = (IGNORED, 0, 0)


@dataclass
class Recorded:
    """A code object under the id that the recorder knows it by."""

    code: CodeType
    scope: Scope
    is_inline: bool
    scope_lines: frozenset[int]
    outermost: CodeType  # itself, unless it is inline

    def location(self, line: int) -> Location:
        if self.scope.kind == "compiled":
            return Location(self.scope, self.scope.first_line)
        if self.is_inline and line not in self.scope_lines:
            line = max((n for n in self.scope_lines if n <= line), default=self.scope.first_line)
        return Location(self.scope, line)


def absolute(file: str) -> str:
    return file if file.startswith("<") else os.path.abspath(file)


def _first_offset(code: CodeType) -> int:
    """Before Python 3.12, only the offset tells a generator's start from its resumption."""
    if not code.co_flags & _RESUMABLE:
        return 2**31 - 1
    return next((step.offset for step in dis.get_instructions(code) if step.opname == "RESUME"), -1)


class Selection:
    def __init__(self) -> None:
        self.recorded: list[Recorded] = []
        self.sources: dict[str, list[str]] = {}
        self.everything = False  # all of the user's own code, until something is chosen
        self.matched: set[str] = set()
        self._patterns: dict[str, str] = {}
        self._chosen: dict[int, CodeType] = {}
        self._blocks: list[CodeType] = []
        self._names: dict[int, str] = {}
        self._owners: dict[int, tuple[CodeType, Recorded]] = {}
        self._ids: dict[int, int] = {}
        self._wanted_anyway: set[Scope] = set()  # chosen, or a block at some time
        self._chosen_scopes: set[Scope] = set()
        self.left_out: set[int] = set()  # ids of running code that is only the way to what is profiled

    def choose(self, code: CodeType, name: str) -> None:
        self.everything = False
        self._chosen[id(code)] = code
        self._names[id(code)] = getattr(code, "co_qualname", name)

    def choose_patterns(self, patterns: Iterable[str]) -> None:
        """Files, folders, and dotted names of packages, modules, classes and functions."""
        for pattern in patterns:
            self.everything = False
            self._patterns[os.path.realpath(pattern) if os.path.exists(pattern) else pattern] = pattern

    @property
    def has_patterns(self) -> bool:
        return bool(self._patterns)

    def open_block(self, code: CodeType) -> None:
        self._blocks.append(code)

    def close_block(self, code: CodeType) -> None:
        if code in self._blocks:
            self._blocks.remove(code)

    def hidden_scopes(self) -> set[Scope]:
        """What was recorded only because nothing had been chosen yet."""
        return set() if self.everything else {entry.scope for entry in self.recorded} - self._wanted_anyway

    def _matches(self, code: CodeType, frame: FrameType) -> bool:
        if not self._patterns or code.co_filename.startswith(PACKAGE):
            return False
        spec = frame.f_globals.get("__spec__")
        module = getattr(spec, "name", None) or frame.f_globals.get("__name__")
        if not isinstance(module, str) or (code.co_filename.startswith("<") and not is_users_file(code.co_filename)):
            return False
        path, name = os.path.realpath(code.co_filename), self._name(code)
        stem = os.path.splitext(os.path.basename(path))[0]
        names = [f"{module}.{name}.", f"{module}.__init__."] if stem == "__init__" else [f"{module}.{name}."]
        if module == "__main__":
            names += [f"{stem}.{name}.", f"{name}."]
        for pattern, given in self._patterns.items():
            if (path + os.sep).startswith(pattern + os.sep) or any(n.startswith(pattern + ".") for n in names):
                self.matched.add(given)
                return True
        return False

    def _name(self, code: CodeType) -> str:
        return self._names.get(id(code)) or getattr(code, "co_qualname", code.co_name)

    def _name_children(self, code: CodeType) -> None:
        """Python 3.10 has no co_qualname, but a parent always runs before its children."""
        if hasattr(code, "co_qualname"):
            return
        inside = ".<locals>." if code.co_flags & inspect.CO_OPTIMIZED else "."
        prefix = "" if code.co_name == "<module>" else self._name(code) + inside
        for child in nested_code(code):
            self._names[id(child)] = prefix + child.co_name
            self._chosen.setdefault(-id(child), child)  # keeps its id from being reused

    def classify(self, code: CodeType, frame: FrameType) -> CodeClass:
        # A resume function is the rest of a compiled region, and is called by it.
        if code.co_name.startswith("torch_dynamo_resume_in") or id(code) in self.left_out:
            return _UNRECORDED
        original = torch_private.code_before_compiling(code)
        source = original or code
        self._name_children(source)
        is_block = any(source is block for block in self._blocks)
        is_chosen = id(source) in self._chosen or self._matches(source, frame)
        is_function = bool(source.co_flags & inspect.CO_OPTIMIZED)
        if id(code) in self._owners and id(code) not in self._chosen and not is_block:
            owner = self._owners[id(code)][1]
            is_in_block = any(block is owner.outermost for block in self._blocks)
            if self.everything or is_in_block or owner.scope in self._chosen_scopes:
                return INLINE, self._register(code, owner.scope, owner), _first_offset(code)
        if not (is_chosen or is_block or (self.everything and is_users_file(source.co_filename))):
            return _UNRECORDED
        if not is_function and not is_block and source.co_name != "<module>" and id(source) not in self._chosen:
            return _UNRECORDED  # a class body: its time is on the `class` line
        scope = Scope(
            absolute(source.co_filename), self._name(source), source.co_firstlineno, "compiled" if original else "lines"
        )
        if is_chosen or is_block:
            self._wanted_anyway.add(scope)
        if is_chosen:
            self._chosen_scopes.add(scope)
        kind = REGION if original else FUNCTION if is_function and not is_block else BODY
        return kind, self._register(code, scope, None), _first_offset(code)

    def _register(self, code: CodeType, scope: Scope, owner: Recorded | None) -> int:
        if id(code) not in self._ids:
            lines = owner.scope_lines if owner else frozenset(n for *_, n in code.co_lines() if n)
            entry = Recorded(code, scope, owner is not None, lines, owner.outermost if owner else code)
            self._ids[id(code)] = len(self.recorded)
            self.recorded.append(entry)
            for child in nested_code(code):
                if child.co_name in _ANONYMOUS:
                    self._owners[id(child)] = child, entry
            # Read now: the file may be edited while a long job runs.
            if scope.file not in self.sources:
                self.sources[scope.file] = linecache.getlines(code.co_filename)
        return self._ids[id(code)]
