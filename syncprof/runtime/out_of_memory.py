"""Finds where the GPU's memory ran out, in the exception that ends a recording.

The allocator's own observer would also report the failures that cuDNN recovers from.
"""

from __future__ import annotations

import re

from syncprof.ipc.messages import RanOutOfMemory
from syncprof.model.ownership import USER
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.targets import absolute, owner_of_file

MAX_CAUSES = 10
_REQUEST = re.compile(r"Tried to allocate (\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def _described(session: int, error: BaseException) -> RanOutOfMemory:
    file = ""
    line = 0
    entry = error.__traceback__
    while entry:
        name = entry.tb_frame.f_code.co_filename
        if owner_of_file(name) == USER:
            file = absolute(name)
            line = entry.tb_lineno or 0
        entry = entry.tb_next
    text = next((each for each in error.args if type(each) is str), "")
    request = _REQUEST.search(text)
    size = round(float(request[1]) * _UNITS[request[2]]) if request else 0
    return RanOutOfMemory(session, file, line, size)


def out_of_memory_in(
    session: int, error: BaseException | None
) -> RanOutOfMemory | None:
    """Look at the error and at those that led to it."""
    kind = torch_internals.find("torch", "cuda", "OutOfMemoryError")
    for _ in range(MAX_CAUSES):
        if error is None or not isinstance(kind, type):
            break
        if isinstance(error, kind):
            return _described(session, error)
        error = error.__cause__ or error.__context__
    return None
