"""A queue of bytes in shared memory, with one writer and one reader, and messages on top of it."""

from __future__ import annotations

import marshal
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable
from typing import Any

CONTROL_BYTES = 65536  # the largest page size, so that the data can be given back page by page
HEAD, DROPPED, TAIL = 0, 1, 16
PIECE_BYTES = 1 << 16

Message = tuple[Any, ...]  # its name, then its fields


class Ring:
    def __init__(self, view: memoryview, release: Callable[[int, int], None] | None = None) -> None:
        """`release` gives a stretch of `view` back to the system, so that only the backlog takes memory."""
        self.view, self._release = view, release
        self._control, self._data = view[:CONTROL_BYTES].cast("q"), view[CONTROL_BYTES:]
        self._read_until = 0

    @property
    def dropped(self) -> int:
        return self._control[DROPPED]

    @property
    def backlog(self) -> int:
        return self._control[HEAD] - self._control[TAIL]

    def _copy_in(self, record: bytes) -> int | None:
        """Returns the new head, which is still to be published."""
        head, size = self._control[HEAD], len(self._data)
        if self.backlog + len(record) > size:
            return None
        at = head % size
        first, rest = record[: size - at], record[size - at :]
        self._data[at : at + len(first)], self._data[: len(rest)] = first, rest
        return head + len(record)

    def put(self, record: bytes) -> bool:
        """All of it or nothing. What does not fit is counted and dropped."""
        head = self._copy_in(record)
        if head is None:
            self._control[DROPPED] += 1
        else:
            self._control[HEAD] = head
        return head is not None

    def put_first(self, queue: deque[bytes]) -> bool:
        head = self._copy_in(queue[0])
        if head is None:
            return False
        # No call stands between these two, so no signal handler can.
        self._control[HEAD] = head
        del queue[0]
        return True

    def take(self) -> bytes:
        head, tail, size = self._control[HEAD], self._read_until, len(self._data)
        at = tail % size
        taken = bytes(self._data[at : at + head - tail])
        if len(taken) < head - tail:
            taken += bytes(self._data[: head - tail - len(taken)])
        # The tail moves by whole pages, so that the writer is never on one that is being given back.
        tail, self._read_until = self._control[TAIL], head
        if self._release:
            head -= head % CONTROL_BYTES
            for page in range(tail, head, CONTROL_BYTES):
                self._release(CONTROL_BYTES + page % size, CONTROL_BYTES)
        self._control[TAIL] = head
        return taken


class Outbox:
    """Messages are never dropped: those that do not fit wait here. Any thread may send, also from a signal handler."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._lock = ring, allocate_lock()
        self._pieces: deque[bytes] = deque()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._pieces)

    def send(self, *message: Any) -> None:
        content = marshal.dumps(message)
        content = len(content).to_bytes(8, "little") + content
        self._pieces.extend([content[at : at + PIECE_BYTES] for at in range(0, len(content), PIECE_BYTES)])
        self.flush()

    def flush(self) -> None:
        has_room = True
        while has_room and self._pieces and not self._lock.locked():
            with self._lock:
                while has_room and self._pieces:
                    has_room = self._ring.put_first(self._pieces)


class Inbox:
    def __init__(self, ring: Ring) -> None:
        self._ring, self._unread = ring, bytearray()

    def receive(self) -> list[Message]:
        unread, messages, at = self._unread, [], 0
        unread += self._ring.take()
        while at + 8 <= len(unread) >= (end := at + 8 + int.from_bytes(unread[at : at + 8], "little")):
            messages.append(marshal.loads(unread[at + 8 : end]))
            at = end
        del unread[:at]
        return messages
