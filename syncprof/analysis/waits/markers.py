"""What `events` mode knows: markers, the brackets of work between them, and the streams
that hold both.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from syncprof.analysis.constants import QUEUE_DEPTH

FEW_COMMANDS = 6  # a bracket with no more than this is taken for one launch


class Bracket(Struct, eq=False, gc=False):
    """There are many of these, and the garbage collector's passes over them would land
    on the program's lines.
    """

    start: int
    end: int
    lane: Lane
    launched: int
    thread: int
    stack: int
    after: Bracket | None
    commands: float = 1


class Queued(NamedTuple):
    start: int
    end: int
    commands: float


@dataclass(slots=True, eq=False)
class Lane:
    """A stream."""

    device: int
    number: int
    last: Marker | None = None
    brackets: list[Bracket] = field(default_factory=list)
    queue: deque[Queued] = field(default_factory=deque)
    queued_commands: float = 0
    full_at: float = QUEUE_DEPTH

    def enqueue(self, item: Queued) -> None:
        self.queue.append(item)
        self.queued_commands += item.commands

    def depth_at(self, time: int) -> float:
        """Estimate the commands in the queue. Times must not go back."""
        while self.queue and self.queue[0].end <= time:
            self.queued_commands -= self.queue.popleft().commands
        if not self.queue or self.queue[0].commands <= FEW_COMMANDS:
            return self.queued_commands
        start, end, commands = self.queue[0]
        done = commands * max(time - start, 0) / max(end - start, 1)
        return self.queued_commands - done

    def bracket_at(self, time: int) -> int:
        """Return the position of the first bracket that has not ended before then."""
        return bisect_left(self.brackets, time, key=lambda bracket: bracket.end)


class MarkedSync(NamedTuple):
    kind: int
    site: int
    awaited: list[Marker]


class Marker(Struct, eq=False, gc=False):
    lane: Lane
    since: int  # when the host began what this closes
    before: int  # the host clock around the call that recorded it
    after: int
    thread: int
    stack: int
    blamed: int  # the stack that is held up if recording it stalls
    tag: str = ""
    awaits: list[Marker] | None = None
    # With several devices, only one marker speaks for the host's time.
    is_main: bool = True
    sync: MarkedSync | None = None
    allocations: int = 0  # counted for long lines only
    reached: int = 0
    work: Bracket | None = None  # the last work in front of it
