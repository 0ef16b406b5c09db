"""Where in the Python source a sync really happened, read from the stack as it begins."""

from __future__ import annotations

import dis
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


class Sites:
    def __init__(self) -> None:
        self.found: list[Site] = []
        self._index: dict[tuple[object, ...], int] = {}
        self._is_wrapper: dict[str, bool] = {}

    def _skips(self, file: str) -> bool:
        if file not in self._is_wrapper:
            self._is_wrapper[file] = file.startswith(PACKAGE) or bool(WRAPPERS.search(file))
        return self._is_wrapper[file]

    def here(self) -> int:
        """NONE in a thread with no Python code, such as autograd's."""
        frame: FrameType | None = sys._getframe(1)
        innermost = None
        while frame and self._skips(frame.f_code.co_filename):
            innermost, frame = frame.f_code, frame.f_back
        if frame is None:
            return NONE
        caller = frame.f_back
        key = id(frame.f_code), frame.f_lasti, id(innermost), id(caller and caller.f_code), frame.f_code.co_name
        if key not in self._index:
            self._index[key] = len(self.found)
            self.found.append(self._describe(frame, innermost))
        return self._index[key]

    def _describe(self, frame: FrameType, wrapper: CodeType | None) -> Site:
        code, line = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
        steps = [step for step in dis.get_instructions(code) if step.offset <= frame.f_lasti]
        hints = [step.opname for step in steps[-1:]]
        if "torch" in re.split(r"[/\\]", code.co_filename):  # a user's name for a function tells nothing
            hints.append(code.co_name)
        if wrapper and "torch" in wrapper.co_filename and not wrapper.co_filename.startswith(PACKAGE):
            hints.append(wrapper.co_name)
        caller = frame.f_back
        for _ in range(3):
            if caller and "distributed" in code.co_filename and _TELLING_CALLERS.search(caller.f_code.co_name):
                hints.append(caller.f_code.co_name)
            caller = caller and caller.f_back
        if ALLOW.search(linecache.getline(code.co_filename, line)):
            hints.append("allowed")
        expression = _expression(code, steps[-1].offset if steps else 0, line)
        return Site(absolute(code.co_filename), line, expression, ";".join(hints))
