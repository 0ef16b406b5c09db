"""Quotes the expression that synced, from its place in the bytecode and the text of its
file.
"""

from __future__ import annotations

import ast
import functools
import re
from typing import NamedTuple

from syncprof.ipc.messages import SyncSite
from syncprof.model.source import allows_sync, statement_at
from syncprof.model.timeline import Site

MAX_EXPRESSION_LENGTH = 200
MAX_EXPRESSION_LINES = 8
_TELLING_CALLERS = re.compile(r"barrier$|_object(_list)?$")
_TESTS_TRUTH = re.compile(r"JUMP|TO_BOOL|UNARY_NOT")
_COMMENT = re.compile(r"\s#[^'\"]*$")


class _Condition(NamedTuple):
    """An expression whose truth is tested, and the lines on which that may be said to
    happen.
    """

    first_line: int
    last_line: int
    test: ast.expr

    @classmethod
    def of(cls, node: ast.stmt | ast.expr, test: ast.expr) -> _Condition:
        return cls(min(node.lineno, test.lineno), test.end_lineno or test.lineno, test)


@functools.lru_cache(8)
def _conditions(text: str) -> list[_Condition]:
    """List a file's conditions: those of branches, then filters, then `and` and `or`."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []
    branches = []
    filters = []
    operators = []
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.While | ast.Assert | ast.IfExp):
            branches.append(_Condition.of(node, node.test))
        elif isinstance(node, ast.comprehension):
            filters += [_Condition.of(test, test) for test in node.ifs]
        elif isinstance(node, ast.BoolOp):
            operators.append(_Condition.of(node, node))
    return branches + filters + operators


def _quote(
    lines: list[str], first: int, last: int, column: int, end_column: int
) -> str:
    """Return the text between two positions, on one line. Columns count bytes."""
    texts = [text.encode() for text in lines[first - 1 : last]] or [b""]
    texts[-1] = texts[-1][:end_column]
    texts[0] = texts[0][column:]
    decoded = (text.decode(errors="replace") for text in texts)
    return " ".join(_COMMENT.sub("", text).strip() for text in decoded)


def _expression(site: SyncSite, lines: list[str]) -> str:
    # A branch's position differs between versions of Python, and can be another
    # operand's.
    if _TESTS_TRUTH.search(site.instruction):
        for first, last, test in _conditions("".join(lines)):
            if first <= site.line <= last:
                return _quote(
                    lines, test.lineno, last, test.col_offset, test.end_col_offset or 0
                )
    else:
        match site.position:
            case (int(first), int(last), int(column), int(end_column)):
                if last - first < MAX_EXPRESSION_LINES:
                    return _quote(lines, first, last, column, end_column)
    return "".join(lines[site.line - 1 : site.line]).strip()


def describe_site(site: SyncSite, file: str, lines: list[str]) -> Site:
    """Describe the code at a sync.

    `file` is the name of the version that ran, and `lines` its text.
    """
    functions = []
    if "torch" in re.split(r"[/\\]", file):
        # A user's name for a function tells nothing.
        innermost, *outer = (name for _, name in site.callers[:4])
        functions = [innermost, *filter(_TELLING_CALLERS.search, outer)]
    if site.wrapper:
        functions.append(site.wrapper)
    return Site(
        file=file,
        line=site.line,
        expression=_expression(site, lines)[:MAX_EXPRESSION_LENGTH],
        instruction=site.instruction,
        functions=tuple(functions),
        callers=tuple((path.replace("\\", "/"), name) for path, name in site.callers),
        is_allowed=allows_sync(statement_at(lines, site.line)),
    )
