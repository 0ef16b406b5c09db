"""The collector's input."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from syncprof.ipc import layout
from syncprof.ipc.messages import Message
from syncprof.model.timeline import Ints

RINGS = ("lines", "marks", "steps", "device", "names")


def as_table(content: bytes | memoryview, width: int) -> Ints:
    return np.frombuffer(content, np.int64).reshape(-1, width)


@dataclass
class Chunk:
    """All that has been written since the last one. ipc/layout.py explains the rows."""

    now: int
    messages: list[Message] = field(default_factory=list)
    # The recorder's whole tables, as they stand.
    nodes: Ints = field(default_factory=lambda: as_table(b"", layout.NODE_WORDS))
    positions: Ints = field(default_factory=lambda: as_table(b"", layout.THREAD_WORDS))
    lines: bytes = b""
    marks: bytes = b""
    steps: bytes = b""
    device: bytes = b""
    names: bytes = b""
    overflowed: frozenset[str] = frozenset()  # rings that were full at some time since
