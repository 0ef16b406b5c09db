"""Quotes the expression that synced, from its place in the bytecode and the text of its file."""

from __future__ import annotations

import ast
import functools
import re

from syncprof.model.source import allows_sync, statement_at
from syncprof.model.timeline import Site

LONGEST = 200
_TELLING_CALLERS = re.compile(r"barrier$|_object(_list)?$")
_TESTS_TRUTH = re.compile(r"JUMP|TO_BOOL|UNARY_NOT")


@functools.lru_cache(8)
def _conditions(text: str) -> list[tuple[int, int, ast.expr]]:
    """Each condition, with the lines on which its branch may be said to be."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return []
    tests: list[tuple[ast.stmt | ast.expr, ast.expr]]
    tests = [
        (node, node.test)
        for node in nodes
        if isinstance(node, ast.If | ast.While | ast.Assert | ast.IfExp)
    ]
    tests += [
        (test, test)
        for node in nodes
        if isinstance(node, ast.comprehension)
        for test in node.ifs
    ]
    tests += [(node, node) for node in nodes if isinstance(node, ast.BoolOp)]
    return [
        (min(node.lineno, test.lineno), test.end_lineno or test.lineno, test)
        for node, test in tests
    ]


def _quote(lines: list[str], first: int, last: int, column: int, end: int) -> str:
    texts = [text.encode() for text in lines[first - 1 : last]] or [b""]
    texts[-1] = texts[-1][:end]
    texts[0] = texts[0][column:]
    return " ".join(
        re.sub(r"\s#[^'\"]*$", "", text.decode(errors="replace")).strip()
        for text in texts
    )


def _expression(
    lines: list[str], line: int, position: tuple | None, instruction: str
) -> str:
    # Where a branch is said to be differs between versions of Python, and can be another operand's place.
    if _TESTS_TRUTH.search(instruction):
        for first, last, test in _conditions("".join(lines)):
            if first <= line <= last:
                return _quote(
                    lines, test.lineno, last, test.col_offset, test.end_col_offset or 0
                )
    elif position and None not in position and position[1] - position[0] < 8:
        return _quote(lines, *position)
    return "".join(lines[line - 1 : line]).strip()


def describe_site(
    file: str,
    lines: list[str],
    line: int,
    position: tuple | None,
    instruction: str,
    through: str,
    callers: list[tuple[str, str]],
) -> Site:
    hints = [instruction]
    if "torch" in re.split(
        r"[/\\]", file
    ):  # a user's name for a function tells nothing
        hints += [
            callers[0][1],
            *(name for _, name in callers[1:4] if _TELLING_CALLERS.search(name)),
        ]
    if through:
        hints.append(through)
    chain = "\n".join(f"{path}:{name}" for path, name in callers).replace("\\", "/")
    expression = _expression(lines, line, position, instruction)[:LONGEST]
    return Site(
        file,
        line,
        expression,
        ";".join(hints),
        chain,
        allows_sync(statement_at(lines, line)),
    )
