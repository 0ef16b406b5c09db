"""Numbers the code that is recorded, and tells the collector what each number stands
for.
"""

from __future__ import annotations

import itertools
from types import CodeType, FrameType
from typing import NamedTuple

from syncprof.ipc import layout
from syncprof.ipc.messages import CodeSeen, GeneratedCode, InlineCode, Send
from syncprof.model.stacks import Scope
from syncprof.runtime.tracing.sources import Sources
from syncprof.runtime.tracing.targets import nested_code
from syncprof.runtime.tracing.weak import ByIdentity

ANONYMOUS = {"<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"}
MAX_TEXTLESS = 2000  # functions without a file; a program may make them without end


class Enclosing(NamedTuple):
    """The function around a lambda or a comprehension."""

    code_id: int
    lines: frozenset[int]
    address: int


def _lines_of(code: CodeType) -> frozenset[int]:
    return frozenset(line for *_, line in code.co_lines() if line)


class CodeIds:
    """A message is sent before its id is kept, since the program's exception may land
    between the two.
    """

    def __init__(self, send: Send, sources: Sources) -> None:
        self.scopes = {layout.MODULE_CODE: Scope("", "", 0)}
        self.enclosing: ByIdentity[Enclosing] = ByIdentity()
        self._send = send
        self._sources = sources
        self._counter = itertools.count(1)
        self._by_code: ByIdentity[int] = ByIdentity()
        self._by_key: dict[object, int] = {}
        self._textless = 0

    def _new_id(self, scope: Scope) -> int:
        code_id = next(self._counter)  # which two threads cannot both get
        self.scopes[code_id] = scope
        return code_id

    def _known_id(self, code: CodeType, scope: Scope) -> int | None:
        code_id = self._by_code.get(code)
        return code_id if code_id and self.scopes[code_id] == scope else None

    def _remember(
        self, code: CodeType, code_id: int, enclosing: Enclosing | None
    ) -> None:
        self._by_code.set(code, code_id)
        for child in nested_code(code):
            if child.co_name in ANONYMOUS:
                enclosing = enclosing or Enclosing(code_id, _lines_of(code), id(code))
                self.enclosing.set(child, enclosing)

    def of_generated(self, code: CodeType) -> int:
        """Number one of Inductor's wrappers, which has a launch on each line."""
        scope = Scope(code.co_filename, code.co_name, code.co_firstlineno, "generated")
        if scope not in self._by_key:
            code_id = self._new_id(scope)
            self._send(GeneratedCode(code_id, scope.file))
            self._by_key[scope] = code_id
        return self._by_key[scope]

    def of_inline(self, code: CodeType, enclosing: Enclosing) -> int:
        """Number a lambda or comprehension.

        Each of its lines counts as the nearest of its function's above it.
        """
        scope = self.scopes[enclosing.code_id]
        known = self._known_id(code, scope)
        if known:
            return known
        key = enclosing.code_id, code.co_firstlineno, code.co_name
        if key not in self._by_key:
            code_id = self._new_id(scope)
            moved = {}
            for line in _lines_of(code) - enclosing.lines:
                above = (other for other in enclosing.lines if other <= line)
                moved[line] = max(above, default=scope.first_line)
            self._send(InlineCode(code_id, enclosing.code_id, moved))
            self._by_key[key] = code_id
        self._remember(code, self._by_key[key], enclosing)
        return self._by_key[key]

    def of_function(
        self,
        code: CodeType,
        source: CodeType,
        frame: FrameType,
        scope: Scope,
        reached_from: tuple[str, int] | None,
    ) -> int | None:
        """Number any other code. `source` is what it was before torch.compile."""
        known = self._known_id(code, scope)
        if known:
            return known
        version, to_check = self._sources.read(source, frame.f_globals)
        key = scope, version
        if key not in self._by_key:
            if version is None:
                self._textless += 1
                if self._textless > MAX_TEXTLESS:
                    return None
            code_id = self._new_id(scope)
            self._send(CodeSeen(code_id, scope, to_check, reached_from))
            self._by_key[key] = code_id
        self._remember(code, self._by_key[key], None)
        return self._by_key[key]
