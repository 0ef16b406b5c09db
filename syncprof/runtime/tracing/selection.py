"""Decides which code is recorded, and tells the collector what it is."""

from __future__ import annotations

import functools
import itertools
import os
from opcode import opmap
from types import CodeType, FrameType
from typing import NamedTuple

from syncprof.ipc.messages import (
    CodeSeen,
    CodeSelected,
    GeneratedCode,
    InlineCode,
    PatternMatched,
    Send,
)
from syncprof.model.ownership import COMMAND_FILE, PACKAGE, is_generated
from syncprof.model.stacks import Scope
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.kinds import (
    BODY,
    FUNCTION,
    IGNORED,
    INLINE,
    NOT_RESUMABLE,
    REGION,
)
from syncprof.runtime.tracing.sources import Sources
from syncprof.runtime.tracing.targets import absolute, is_users_file, nested_code
from syncprof.runtime.tracing.weak import ByIdentity

ANONYMOUS = {"<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"}
IS_FUNCTION, _RESUMABLE = 0x1, 0x20 | 0x80 | 0x200  # flags of a code object
MAX_TEXTLESS = 2000  # functions without a file; a program may make them without end


class Enclosing(NamedTuple):
    """The function around a lambda or a comprehension."""

    code_id: int
    lines: frozenset[int]
    address: int


class Wanted(NamedTuple):
    """What a session wants recorded, beside the decorated functions."""

    everything: bool = False  # all of the user's own code
    libraries: bool = False  # the library code that its work leads to
    patterns: tuple[str, ...] = ()  # resolved paths, and dotted names
    functions: tuple[tuple[CodeType, str], ...] = ()
    blocks: tuple[CodeType, ...] = ()  # code in which a block is open
    gates: tuple[CodeType, ...] = ()  # the same, shown only where it would be anyway

    @classmethod
    def for_run(cls, patterns: tuple[str, ...]) -> Wanted:
        """What the patterns name, or without any, everything."""
        return cls(everything=not patterns, libraries=not patterns, patterns=patterns)

    def identity(self) -> object:
        """What to compare, since code objects that are equal are still different code."""
        functions = [code for code, _ in self.functions]
        codes = [set(map(id, group)) for group in (functions, self.blocks, self.gates)]
        return self.everything, self.libraries, self.patterns, codes


def first_offset(code: CodeType) -> int:
    """Before Python 3.12, only the offset tells a generator's start from its resumption."""
    if not code.co_flags & _RESUMABLE:
        return NOT_RESUMABLE
    return (
        max(2 * code.co_code[::2].find(opmap["RESUME"]), -1)
        if "RESUME" in opmap
        else -1
    )


_real_path = functools.lru_cache(4096)(os.path.realpath)


def resolved(pattern: str) -> str:
    """It must mean the same after a change of folder, and in a child."""
    return os.path.realpath(pattern) if os.path.exists(pattern) else pattern


def _lines_of(code: CodeType) -> frozenset[int]:
    return frozenset(line for *_, line in code.co_lines() if line)


class Selection:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.sources = Sources(send)
        self.scopes = {
            0: Scope("", "", 0)
        }  # by code id; the first stands for nn.Modules
        self._counter = itertools.count(1)
        self.picked: set[int] = set()  # ids of functions that the user named
        self.wanted = Wanted()
        self._has_decorated = False
        self._matched: set[str] = set()
        self.runs_library = (
            False  # the process may run a library alone, as a serving engine does
        )
        self.command = ""  # what a child was given with -c
        self.left_out: ByIdentity[bool] = (
            ByIdentity()
        )  # running code that is only the way to what is profiled
        self.followed: ByIdentity[tuple[str, int]] = (
            ByIdentity()
        )  # with the user's line that leads there
        self._decorated: ByIdentity[bool] = ByIdentity()
        self._function_ids: set[int] = set()  # of the code of the wanted functions
        self._in_command: ByIdentity[bool] = ByIdentity()
        self._names: ByIdentity[str] = ByIdentity()
        self._owners: ByIdentity[Enclosing] = ByIdentity()
        self._registered: ByIdentity[int] = ByIdentity()
        self._ids: dict[object, int] = {}
        self._wanted: dict[
            int, bool
        ] = {}  # code id: whether for good, and not just as a block
        self._textless = 0

    @property
    def everything(self) -> bool:
        return self.wanted.everything

    @property
    def follows_libraries(self) -> bool:
        return self.wanted.libraries

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.wanted.patterns

    @property
    def has_picked(self) -> bool:
        """Whether the user has named any function."""
        return self._has_decorated or bool(self.wanted.functions)

    def apply(self, wanted: Wanted) -> bool:
        """Returns whether anything has changed."""
        if wanted.identity() == self.wanted.identity():
            return False
        for code, name in wanted.functions:
            if id(code) not in self._function_ids:
                self._learn(code, name)
        self._function_ids = {id(code) for code, _ in wanted.functions}
        self.wanted = wanted
        return True

    def choose(self, code: CodeType, name: str) -> None:
        """Record a decorated function from now on."""
        self._learn(code, name)
        self._has_decorated = True
        self._decorated.set(code, True)

    def _learn(self, code: CodeType, name: str) -> None:
        self._names.set(code, getattr(code, "co_qualname", name))
        self.sources.read(code)

    def inherit(self, parents: Selection) -> None:
        """In a forked child."""
        self._names = parents._names
        self.left_out, self._in_command, self.command = (
            parents.left_out,
            parents._in_command,
            parents.command,
        )
        if self.command:
            self.sources.give(COMMAND_FILE, self.command)

    def _take_as_command(self, code: CodeType) -> None:
        """Python calls the code of -c "<string>", as it does any generated code."""
        self.sources.give(COMMAND_FILE, self.command)
        for inner in (codes := [code]):
            self._in_command.set(inner, True)
            codes += nested_code(inner)

    def _match(self, code: CodeType, frame: FrameType) -> tuple[bool, bool]:
        """Whether a pattern covers it, and whether one names just it."""
        if not self.patterns or code.co_filename.startswith(PACKAGE):
            return False, False
        spec = frame.f_globals.get("__spec__")
        module = getattr(spec, "name", None) or frame.f_globals.get("__name__")
        if not isinstance(module, str) or (
            code.co_filename.startswith("<") and not is_users_file(code.co_filename)
        ):
            return False, False
        path, name = _real_path(absolute(code.co_filename)), self._name(code)
        stem = os.path.splitext(os.path.basename(path))[0]
        names = (
            [f"{module}.{name}.", f"{module}.__init__."]
            if stem == "__init__"
            else [f"{module}.{name}."]
        )
        if module == "__main__":
            names += [f"{stem}.{name}.", f"{name}."]
        for pattern in self.patterns:
            if (path + os.sep).startswith(pattern + os.sep) or any(
                n.startswith(pattern + ".") for n in names
            ):
                if pattern not in self._matched:
                    self._matched.add(pattern)
                    self._send(PatternMatched(pattern))
                return True, pattern + "." in names
        return False, False

    def _name(self, code: CodeType) -> str:
        return self._names.get(code) or getattr(code, "co_qualname", code.co_name)

    def _name_children(self, code: CodeType) -> None:
        """Python 3.10 has no co_qualname, but a parent always runs before its children."""
        inside = ".<locals>." if code.co_flags & IS_FUNCTION else "."
        prefix = "" if code.co_name == "<module>" else self._name(code) + inside
        for child in nested_code(code):
            self._names.set(child, prefix + child.co_name)

    def classify(self, code: CodeType, frame: FrameType) -> tuple[int, int]:
        """Its kind and its id."""
        # A resume function is the rest of a compiled region, and is called by it.
        if code.co_name.startswith("torch_dynamo_resume_in") or self.left_out.get(code):
            return IGNORED, 0
        if code.co_name.startswith(("call", "partition_")) and is_generated(
            code.co_filename
        ):
            return BODY, self._register_generated(code)
        if (
            self.command
            and code.co_filename == "<string>"
            and code.co_name == "<module>"
            and not frame.f_back
        ):
            self._take_as_command(code)
        original = torch_internals.code_before_compiling(code)
        source = original or code
        if not hasattr(source, "co_qualname"):
            self._name_children(source)
        open_code = (*self.wanted.blocks, *self.wanted.gates)
        is_open = any(other is source for other in open_code)
        is_block = any(other is source for other in self.wanted.blocks)
        is_decorated = (
            bool(self._decorated.get(source)) or id(source) in self._function_ids
        )
        is_matched, is_named = self._match(source, frame)
        is_function = bool(source.co_flags & IS_FUNCTION)
        if (owner := self._owners.get(code)) and not is_decorated and not is_open:
            is_in_block = any(id(other) == owner.address for other in open_code)
            if self.everything or is_in_block or self._wanted.get(owner.code_id):
                return INLINE, self._register(
                    code, source, frame, self.scopes[owner.code_id], owner
                )
        name = COMMAND_FILE if self._in_command.get(source) else source.co_filename
        is_chosen = (
            is_decorated or is_matched or (self.everything and is_users_file(name))
        )
        is_followed = (
            not is_chosen
            and not is_open
            and self.follows_libraries
            and bool(self.followed.get(source))
        )
        if not (is_chosen or is_open or is_followed):
            return IGNORED, 0
        if (
            not is_function
            and not is_open
            and source.co_name != "<module>"
            and not is_decorated
        ):
            return IGNORED, 0  # a class body: its time is on the `class` line
        file, kind = absolute(name), "compiled" if original else "lines"
        scope = Scope(
            file, self._name(source), source.co_firstlineno, kind, is_followed
        )
        if not (code_id := self._register(code, source, frame, scope, None)):
            return IGNORED, 0
        if is_decorated or is_named:
            self.picked.add(code_id)
        is_for_good = (
            is_decorated or is_matched or (is_followed and not self.everything)
        )
        if (is_for_good or is_block) and self._wanted.get(code_id) not in (
            True,
            is_for_good,
        ):
            self._send(
                CodeSelected(
                    code_id, code_id in self.picked, is_decorated or is_matched
                )
            )
            self._wanted[code_id] = is_for_good
        return (
            REGION
            if original
            else FUNCTION
            if is_function and not is_open and not is_followed
            else BODY,
            code_id,
        )

    def _new_id(self, scope: Scope) -> int:
        code_id = next(self._counter)  # which two threads cannot both get
        self.scopes[code_id] = scope
        return code_id

    def _register_generated(self, code: CodeType) -> int:
        """One of Inductor's wrappers, which has a launch on each line. The collector knows their source lines."""
        scope = Scope(code.co_filename, code.co_name, code.co_firstlineno, "generated")
        if scope not in self._ids:
            code_id = self._new_id(scope)
            self._send(GeneratedCode(code_id, scope.file))
            self._ids[scope] = code_id
        return self._ids[scope]

    def _register(
        self,
        code: CodeType,
        source: CodeType,
        frame: FrameType,
        scope: Scope,
        owner: Enclosing | None,
    ) -> int:
        if (code_id := self._registered.get(code)) and self.scopes[code_id] == scope:
            return code_id
        version, to_check = (
            (None, None) if owner else self.sources.read(source, frame.f_globals)
        )
        key = (
            scope,
            version,
            owner and (owner.code_id, code.co_firstlineno, code.co_name),
        )
        if not (code_id := self._ids.get(key, 0)):
            self._textless += version is None and not owner
            if version is None and not owner and self._textless > MAX_TEXTLESS:
                return 0
            code_id = self._new_id(scope)
            if (
                owner
            ):  # its lines count as the last of its owner's that is not below them
                moved = {
                    n: max((m for m in owner.lines if m <= n), default=scope.first_line)
                    for n in _lines_of(code) - owner.lines
                }
                self._send(InlineCode(code_id, owner.code_id, moved))
            else:
                self._send(
                    CodeSeen(code_id, scope, to_check, self.followed.get(source))
                )
            # Only once the collector knows of it: the program's exception may land here.
            self._ids[key] = code_id
        self._registered.set(code, code_id)
        if anonymous := [
            child for child in nested_code(code) if child.co_name in ANONYMOUS
        ]:
            owner = owner or Enclosing(code_id, _lines_of(code), id(code))
            for child in anonymous:
                self._owners.set(child, owner)
        return code_id
