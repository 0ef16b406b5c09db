"""Finds functions and statements in source text."""

from __future__ import annotations

import functools
import inspect
import io
import re
import tokenize

ALLOW = re.compile(r"#\s*syncprof:\s*allow\b")
_SKIPPED = {tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def function_source(file_lines: list[str], first_line: int, last_recorded: int) -> str:
    if not 0 < first_line <= len(file_lines):
        return ""
    rest, length = file_lines[first_line - 1 :], 0
    if rest[0].lstrip().startswith(("@", "def ", "async ")):
        try:
            length = len(inspect.getblock(rest))
        except (tokenize.TokenError, SyntaxError):  # the file is not the one that ran
            length = 0
    if last_recorded - first_line >= length:
        length = last_recorded - first_line + 1
        length = next((last for first, last in statements("".join(rest)) if first <= length <= last), length)
    return "".join(rest[:length])


@functools.lru_cache(64)
def statements(source: str) -> list[tuple[int, int]]:
    """The first and last line of each statement that spans lines, counted from 1."""
    found, first = [], 0
    # Indentation is dropped, so that any stretch of a file can be read.
    flat = "\n".join(line.lstrip() for line in source.split("\n"))
    try:
        for token in tokenize.generate_tokens(io.StringIO(flat).readline):
            if token.type == tokenize.NEWLINE:
                if 0 < first < token.start[0]:
                    found.append((first, token.start[0]))
                first = 0
            elif token.type not in _SKIPPED:
                first = first or token.start[0]
    except (tokenize.TokenError, SyntaxError, ValueError):
        return found  # the rest is shown line by line
    return found


def statement_at(file_lines: list[str], line: int) -> str:
    spans = statements("".join(file_lines))
    first, last = next(((first, last) for first, last in spans if first <= line <= last), (line, line))
    return "".join(file_lines[max(first - 1, 0) : last])
