"""Decides which code is recorded."""

from __future__ import annotations

from opcode import opmap
from types import CodeType, FrameType
from typing import NamedTuple

from syncprof.ipc.messages import (
    CodeSelected,
    PatternMatched,
    Send,
)
from syncprof.model.ownership import COMMAND_FILE, is_generated
from syncprof.model.stacks import Scope
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.code_ids import CodeIds, Enclosing
from syncprof.runtime.tracing.kinds import (
    BODY,
    FUNCTION,
    IGNORED,
    INLINE,
    NOT_RESUMABLE,
    REGION,
)
from syncprof.runtime.tracing.patterns import PatternMatch, first_match
from syncprof.runtime.tracing.sources import Sources
from syncprof.runtime.tracing.targets import (
    CO_OPTIMIZED,
    CO_RESUMABLE,
    absolute,
    is_users_file,
    nested_code,
)
from syncprof.runtime.tracing.weak import ByIdentity

NOT_SELECTED = IGNORED, 0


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
        """Return what the patterns name, or without any, everything."""
        return cls(everything=not patterns, libraries=not patterns, patterns=patterns)

    def identity(self) -> object:
        """Return what to compare, since code objects that are equal are still different
        code.
        """
        functions = [code for code, _ in self.functions]
        codes = [set(map(id, group)) for group in (functions, self.blocks, self.gates)]
        return self.everything, self.libraries, self.patterns, codes


def first_offset(code: CodeType) -> int:
    """Return where a generator starts.

    Before Python 3.12, only that tells its start from a resumption.
    """
    if not code.co_flags & CO_RESUMABLE:
        return NOT_RESUMABLE
    if "RESUME" not in opmap:
        return -1
    opcodes = code.co_code[::2]
    return max(2 * opcodes.find(opmap["RESUME"]), -1)


class Selection:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.sources = Sources(send)
        self._ids = CodeIds(send, self.sources)
        self.scopes = self._ids.scopes
        self.wanted = Wanted()
        self.picked: set[int] = set()  # ids of functions that the user named
        # The process may run a library alone, as a serving engine does.
        self.runs_library = False
        self.command = ""  # what a child was given with -c
        # Running code that is only the way to what is profiled.
        self.left_out: ByIdentity[bool] = ByIdentity()
        # Library code, with the user's line that leads there.
        self.followed: ByIdentity[tuple[str, int]] = ByIdentity()

        self._has_decorated = False
        self._decorated: ByIdentity[bool] = ByIdentity()
        self._function_ids: set[int] = set()  # id() of the code of the wanted functions
        self._matched: set[str] = set()
        self._in_command: ByIdentity[bool] = ByIdentity()
        self._names: ByIdentity[str] = ByIdentity()
        # By code id. Code that is selected only while a block is open has False.
        self._is_permanent: dict[int, bool] = {}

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
        """Record what the open sessions want. Return whether that has changed."""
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
        """Take over what the parent knew, in a forked child."""
        self._names = parents._names
        self.left_out = parents.left_out
        self._in_command = parents._in_command
        self.command = parents.command
        if self.command:
            self.sources.give(COMMAND_FILE, self.command)

    def _take_as_command(self, code: CodeType) -> None:
        """Mark the code of -c, and all that is inside it.

        Python calls the code of -c "<string>", as it does any generated code.
        """
        self.sources.give(COMMAND_FILE, self.command)
        pending = [code]
        while pending:
            inner = pending.pop()
            self._in_command.set(inner, True)
            pending += nested_code(inner)

    def _match(self, code: CodeType, frame: FrameType) -> PatternMatch | None:
        if not self.patterns:
            return None
        match = first_match(self.patterns, code, self._name(code), frame)
        if match and match.pattern not in self._matched:
            self._matched.add(match.pattern)
            self._send(PatternMatched(match.pattern))
        return match

    def _name(self, code: CodeType) -> str:
        return self._names.get(code) or getattr(code, "co_qualname", code.co_name)

    def _name_children(self, code: CodeType) -> None:
        """Work out the qualified names of the code inside.

        Python 3.10 has no co_qualname, but a parent always runs before its children.
        """
        inside = ".<locals>." if code.co_flags & CO_OPTIMIZED else "."
        prefix = "" if code.co_name == "<module>" else self._name(code) + inside
        for child in nested_code(code):
            self._names.set(child, prefix + child.co_name)

    def _is_command(self, code: CodeType, frame: FrameType) -> bool:
        is_string = code.co_filename == "<string>" and code.co_name == "<module>"
        return bool(self.command) and is_string and not frame.f_back

    def _is_open(self, address: int) -> bool:
        """Tell whether a block or a gate is open in the code."""
        return address in map(id, (*self.wanted.blocks, *self.wanted.gates))

    def _is_named(self, code: CodeType) -> bool:
        """Tell whether the user decorated it, or passed it to a block."""
        return bool(self._decorated.get(code)) or id(code) in self._function_ids

    def _records_inside(self, enclosing: Enclosing) -> bool:
        if self.everything or self._is_open(enclosing.address):
            return True
        return self._is_permanent.get(enclosing.code_id, False)

    def classify(self, code: CodeType, frame: FrameType) -> tuple[int, int]:
        """Return its kind and its id."""
        # A resume function is the rest of a compiled region, and is called by it.
        if code.co_name.startswith("torch_dynamo_resume_in") or self.left_out.get(code):
            return NOT_SELECTED
        may_be_wrapper = code.co_name.startswith(("call", "partition_"))
        if may_be_wrapper and is_generated(code.co_filename):
            return BODY, self._ids.of_generated(code)
        if self._is_command(code, frame):
            self._take_as_command(code)

        source = torch_internals.code_before_compiling(code) or code
        if not hasattr(source, "co_qualname"):
            self._name_children(source)
        match = self._match(source, frame)
        enclosing = self._ids.enclosing.get(code)
        if enclosing and self._records_inside(enclosing):
            if not self._is_named(source) and not self._is_open(id(source)):
                return INLINE, self._ids.of_inline(code, enclosing)
        return self._classify_function(code, source, frame, match)

    def _classify_function(
        self,
        code: CodeType,
        source: CodeType,
        frame: FrameType,
        match: PatternMatch | None,
    ) -> tuple[int, int]:
        """Classify code that is not inline.

        `source` is what the code was before torch.compile.
        """
        file = COMMAND_FILE if self._in_command.get(source) else source.co_filename
        is_named = self._is_named(source)
        is_open = self._is_open(id(source))
        is_asked_for = is_named or match is not None
        is_chosen = is_asked_for or is_open or (self.everything and is_users_file(file))
        if not is_chosen and not (self.follows_libraries and self.followed.get(source)):
            return NOT_SELECTED
        is_function = bool(source.co_flags & CO_OPTIMIZED)
        is_class_body = not is_function and source.co_name != "<module>"
        if is_class_body and not is_open and not is_named:
            return NOT_SELECTED  # its time is on the `class` line

        is_library = not is_chosen
        is_compiled = source is not code
        kind = "compiled" if is_compiled else "lines"
        scope = Scope(
            absolute(file), self._name(source), source.co_firstlineno, kind, is_library
        )
        code_id = self._ids.of_function(
            code, source, frame, scope, self.followed.get(source)
        )
        if not code_id:
            return NOT_SELECTED
        if is_named or (match and match.is_exact):
            self.picked.add(code_id)
        is_permanent = is_asked_for or (is_library and not self.everything)
        if is_permanent or id(source) in map(id, self.wanted.blocks):
            self._announce(
                code_id, is_asked_for=is_asked_for, is_permanent=is_permanent
            )

        if is_compiled:
            return REGION, code_id
        if is_function and not is_open and not is_library:
            return FUNCTION, code_id
        return BODY, code_id

    def _announce(
        self, code_id: int, *, is_asked_for: bool, is_permanent: bool
    ) -> None:
        """Tell the collector that code is selected, and again if that becomes
        permanent.
        """
        was_permanent = self._is_permanent.get(code_id)
        if was_permanent is None or (is_permanent and not was_permanent):
            self._send(CodeSelected(code_id, code_id in self.picked, is_asked_for))
            self._is_permanent[code_id] = is_permanent
