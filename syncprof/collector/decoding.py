"""Turns the packets that a program has sent into messages."""

from __future__ import annotations

import ast
import functools
import marshal
from collections import defaultdict
from types import CodeType
from typing import get_args

import msgspec

from syncprof.collector.ingest.source_texts import text_of
from syncprof.ipc import messages
from syncprof.ipc.ring import DAMAGED, Packet
from syncprof.model.source import definitions_in

_TYPES = {cls.__name__: cls for cls in get_args(messages.Message)}
# These hold other named tuples, which arrive as plain ones.
_NESTED = (
    messages.SessionOpened,
    messages.SettingsChanged,
    messages.CodeSeen,
    messages.SyncSite,
    messages.EventMarkers,
    messages.MemoryUse,
)


def decode(packet: Packet) -> messages.Message:
    if packet == DAMAGED:
        raise ValueError("a message from the program could not be read")
    cls = _TYPES[packet[0]]
    if cls in _NESTED:
        return msgspec.convert(packet[1:], cls, builtin_types=[bytes])
    return cls(*packet[1:])


def _fingerprint(code: CodeType) -> object:
    """Sum up what a function does and on which lines, without the functions inside it."""
    constants = tuple(
        repr(value) for value in code.co_consts if isinstance(value, int | float | str)
    )
    lines = frozenset(line for *_, line in code.co_lines() if line)
    return (
        code.co_name,
        code.co_firstlineno,
        lines,
        code.co_code,
        code.co_names,
        constants,
    )


@functools.lru_cache(16)
def _fingerprints(text: str) -> frozenset[object]:
    fingerprints = set()
    for optimize in (0, 1):  # with and without assertions
        try:
            module = compile(
                text,
                "<text>",
                "exec",
                ast.PyCF_ALLOW_TOP_LEVEL_AWAIT,
                dont_inherit=True,
                optimize=optimize,
            )
        except (SyntaxError, ValueError, RecursionError):
            break
        pending = [module]
        while pending:
            code = pending.pop()
            pending += [
                value for value in code.co_consts if isinstance(value, CodeType)
            ]
            fingerprints.add(_fingerprint(code))
    return frozenset(fingerprints)


def _is_compiled_from(code: CodeType, text: str) -> bool:
    if _fingerprint(code) in _fingerprints(text):
        return True
    # pytest rewrites assertions, and keeps their lines.
    if not any(name.startswith("@py") for name in (*code.co_names, *code.co_varnames)):
        return False
    functions = {(each.own_name, each.first_line) for each in definitions_in(text)}
    return (
        code.co_name == "<module>" or (code.co_name, code.co_firstlineno) in functions
    )


class CodeMatcher:
    """Replaces the code in messages with the versions of its file that it fits.

    After that, a recording does not depend on the Python that made it.
    """

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = defaultdict(list)

    def _match(self, file: str, marshalled: bytes) -> messages.CodeMatch:
        code = marshal.loads(marshalled)
        texts = enumerate(self._texts[file])
        versions = tuple(
            number for number, text in texts if _is_compiled_from(code, text)
        )
        return messages.CodeMatch(code.co_name, code.co_firstlineno, versions)

    def resolve(self, message: messages.Message) -> messages.Message:
        match message:
            case messages.SourceText(file=file):
                text = text_of(message)
                if text not in self._texts[file]:
                    self._texts[file].append(text)
            case messages.CodeSeen(check=bytes(code)):
                return message._replace(check=self._match(message.scope.file, code))
            case messages.SyncSite(check=bytes(code)):
                file, _ = message.callers[0]
                return message._replace(check=self._match(file, code))
        return message
