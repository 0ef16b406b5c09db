"""Where in the Python source a sync really happened, read from the stack as it begins."""

from __future__ import annotations

import dis
import functools
import itertools
import linecache
import re
import sys
from types import CodeType, FrameType

from syncprof.analysis.build import ALLOW
from syncprof.lines.selection import absolute
from syncprof.lines.targets import PACKAGE
from syncprof.timeline import NONE, Site

# These only pass a call on, so the site is their caller.
WRAPPERS = re.compile(
    r"[/\\]torch[/\\](_tensor|_tensor_str|_utils|_ops|_jit_internal|functional|overrides|utils[/\\]_device"
    r"|nn[/\\]functional|(cuda|accelerator)[/\\](__init__|streams|memory))\.py$"
)
_TELLING_CALLERS = re.compile(r"barrier$|_object(_list)?$")


def _expression(code: CodeType, offset: int, line: int) -> str:
    if hasattr(code, "co_positions"):
        first, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        if first and last and column is not None and end is not None and last - first < 8:
            texts = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
            texts[-1] = texts[-1][:end]
            text = " ".join(b" ".join(texts)[column:].decode(errors="replace").split())
            # On Python 3.11 a branch's position is its whole statement, body and all.
            if not re.match(r"(if|elif|while)\b", text):
                return text[:200]
    return linecache.getline(code.co_filename, line).strip()[:200]


def _describe(code: CodeType, offset: int, line: int, wrapper: CodeType | None, callers: list[str]) -> Site:
    bytecode = code.co_code
    while offset > 0 and dis.opname[bytecode[offset]] == "CACHE":
        offset -= 2
    hints = [dis.opname[bytecode[offset]]]
    if "torch" in re.split(r"[/\\]", code.co_filename):  # a user's name for a function tells nothing
        hints += [code.co_name, *filter(_TELLING_CALLERS.search, callers)]
    if wrapper and not wrapper.co_filename.startswith(PACKAGE):
        hints.append(wrapper.co_name)
    if ALLOW.search(linecache.getline(code.co_filename, line)):
        hints.append("allowed")
    return Site(absolute(code.co_filename), line, _expression(code, offset, line), ";".join(hints))


class Sites:
    """`here` runs on the program's time, just before a wait that it would shorten. The source is read later."""

    def __init__(self) -> None:
        self._seen: list[tuple[CodeType, int, int, CodeType | None, list[str]]] = []
        self._described: list[Site] = []
        self._index: dict[tuple[int, ...], int] = {}
        self._skips = functools.cache(lambda file: file.startswith(PACKAGE) or bool(WRAPPERS.search(file)))

    def here(self) -> int:
        """NONE in a thread with no Python code, such as autograd's."""
        frame: FrameType | None = sys._getframe(1)
        wrapper = None
        while frame and self._skips(frame.f_code.co_filename):
            wrapper, frame = frame.f_code, frame.f_back
        if frame is None:
            return NONE
        caller = frame.f_back
        key = id(frame.f_code), frame.f_lasti, id(wrapper), id(caller and caller.f_code)
        if key not in self._index:
            callers: list[str] = []
            while caller and len(callers) < 3:
                callers.append(caller.f_code.co_name)
                caller = caller.f_back
            self._index[key] = len(self._seen)
            self._seen.append((frame.f_code, max(frame.f_lasti, 0), frame.f_lineno or 0, wrapper, callers))
        return self._index[key]

    def described(self) -> list[Site]:
        self._described += [_describe(*seen) for seen in self._seen[len(self._described) :]]
        return list(self._described)
