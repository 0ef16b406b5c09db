"""The text of the files that ran. A line is never shown beside other text than it was compiled from."""

from __future__ import annotations

import ast
import functools
import io
import marshal
import re
from collections import defaultdict
from types import CodeType

from syncprof.model.source import decode_source, definitions_in


def _fingerprint(code: CodeType) -> object:
    """What a function does and on which lines, without the functions inside it."""
    plain = tuple(
        repr(value) for value in code.co_consts if isinstance(value, int | float | str)
    )
    return (
        code.co_name,
        code.co_firstlineno,
        frozenset(line for *_, line in code.co_lines() if line),
        code.co_code,
        code.co_names,
        plain,
    )


@functools.lru_cache(16)
def _fingerprints(text: str) -> frozenset[object]:
    found = set()
    for optimize in range(2):
        try:
            pending = [
                compile(
                    text,
                    "<text>",
                    "exec",
                    ast.PyCF_ALLOW_TOP_LEVEL_AWAIT,
                    True,
                    optimize,
                )
            ]
        except (SyntaxError, ValueError, RecursionError):
            break
        for code in pending:
            pending += [
                value for value in code.co_consts if isinstance(value, CodeType)
            ]
            found.add(_fingerprint(code))
    return frozenset(found)


@functools.lru_cache(16)
def _definitions(text: str) -> dict[tuple[str, int], tuple[int, str]]:
    """Each function's last line and text, by its name and first line."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    lines, found = text.split("\n"), {("<module>", 1): (text.count("\n") + 1, text)}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first, last = (
                min(part.lineno for part in (node, *node.decorator_list)),
                node.end_lineno or node.lineno,
            )
            found[node.name, first] = last, "\n".join(lines[first - 1 : last])
    return found


def _fits(code: CodeType, text: str) -> bool:
    if _fingerprint(code) in _fingerprints(text):
        return True
    # pytest rewrites assertions, and keeps their lines.
    is_rewritten = any(
        name.startswith("@py") for name in (*code.co_names, *code.co_varnames)
    )
    return is_rewritten and (code.co_name, code.co_firstlineno) in _definitions(text)


class Texts:
    def __init__(self) -> None:
        self.lines: dict[str, list[str]] = {}  # by the name that a version goes by
        self.changed: set[str] = set()
        self._versions: dict[str, list[str]] = defaultdict(list)
        self._names: dict[tuple[str, str | None], str] = {}

    def add(self, file: str, content: bytes | str) -> None:
        text = content if isinstance(content, str) else decode_source(content)
        versions = self._versions[file]
        versions[:] = [*(other for other in versions if other != text), text]

    def function_at(self, file: str, line: int, name: str) -> tuple[str, int] | None:
        """The qualified name and first line of the function of that name around a line."""
        name = re.sub(r"^(torch_dynamo_resume_in_)+(.+?)(_at_\d+)+$", r"\2", name)
        for definition in reversed(definitions_in("".join(self.lines.get(file, ())))):
            is_around = (
                definition.first_line <= line <= definition.last_line
                and not definition.is_class
            )
            if is_around and definition.name.rpartition(".")[2] == name:
                return definition.name, definition.first_line
        return None

    def name_for(self, file: str, to_check: bytes | None) -> str:
        """What to call the file of some code. The first text used keeps the name; later ones are numbered."""
        versions = self._versions.get(file)
        if not versions:
            return file
        text: str | None = versions[-1]
        if to_check:
            code = marshal.loads(to_check)
            # Code that an edit left alone stays with the text that is in use, if its own lines read the same.
            key, latest = (
                (code.co_name, code.co_firstlineno),
                next((v for v in reversed(versions) if _fits(code, v)), None),
            )
            same = (
                v
                for v in versions
                if latest
                and (file, v) in self._names
                and _fits(code, v)
                and _definitions(v).get(key) == _definitions(latest).get(key)
            )
            text = next(same, latest) if len(versions) > 1 else latest
        if (file, text) not in self._names:
            count = (
                sum(name == file for name, _ in self._names)
                if file in self.lines
                else 0
            )
            name = self._names[file, text] = (
                f"{file} (version {count + 1})" if count else file
            )
            self.lines[name] = io.StringIO(text or "").readlines()
            if text is None or count:
                self.changed.add(file)
        return self._names[file, text]
