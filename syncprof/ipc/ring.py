"""A queue of bytes in shared memory, with one writer and one reader, and messages on
top of it.
"""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Callable
from typing import Any

from syncprof.unpatched import Lock, get_ident

# The largest page size, so that the data can be given back page by page.
CONTROL_BYTES = 65536
HEAD = 0
DROPPED = 1
TAIL = 16
PIECE_BYTES = 1 << 16

Packet = tuple[Any, ...]  # a message or a reply, as plain data
DAMAGED: Packet = ()


def _memory_barrier() -> None:
    """Keep earlier reads and writes before later ones, as Arm does not by itself.

    Python has no fence, but nothing moves across the release of a lock and the acquire
    that follows it.
    """
    lock = Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class Ring:
    def __init__(
        self, view: memoryview, release: Callable[[int, int], None] | None = None
    ) -> None:
        """`release` gives a stretch of `view` back to the system, so that only the
        backlog takes memory.
        """
        self.view = view
        self._release = release
        self._control = view[:CONTROL_BYTES].cast("q")
        self._data = view[CONTROL_BYTES:]
        self._read_until = 0

    @property
    def dropped(self) -> int:
        return self._control[DROPPED]

    @property
    def backlog(self) -> int:
        return self._control[HEAD] - self._control[TAIL]

    def _copy_in(self, record: bytes) -> int | None:
        """Return the new head, which is still to be published."""
        head = self._control[HEAD]
        size = len(self._data)
        if self.backlog + len(record) > size:
            return None
        at = head % size
        first = record[: size - at]
        rest = record[size - at :]
        self._data[at : at + len(first)] = first
        self._data[: len(rest)] = rest
        _memory_barrier()
        return head + len(record)

    def put(self, record: bytes) -> bool:
        """Write all of a record or nothing.

        What does not fit is counted and dropped.
        """
        head = self._copy_in(record)
        if head is None:
            self._control[DROPPED] += 1
        else:
            self._control[HEAD] = head
        return head is not None

    def put_first(self, queue: deque[bytes]) -> bool:
        """Move the first record of a queue, if it fits.

        A signal handler may do so too.
        """
        record = queue[0] if queue else b""
        head = self._copy_in(record)
        if head is None:
            return False
        # No call stands among these, so no signal handler can.
        if queue and queue[0] is record:
            self._control[HEAD] = head
            del queue[0]
        return True

    def take(self) -> bytes:
        head = self._control[HEAD]
        tail = self._read_until
        size = len(self._data)
        _memory_barrier()
        at = tail % size
        taken = bytes(self._data[at : at + head - tail])
        if len(taken) < head - tail:
            taken += bytes(self._data[: head - tail - len(taken)])
        _memory_barrier()
        # The tail moves by whole pages, so that the writer is never on one that is
        # being given back.
        tail = self._control[TAIL]
        self._read_until = head
        if self._release:
            head -= head % CONTROL_BYTES
            for page in range(tail, head, CONTROL_BYTES):
                self._release(CONTROL_BYTES + page % size, CONTROL_BYTES)
        self._control[TAIL] = head
        return taken


class Outbox:
    """Messages are never dropped: those that do not fit wait here.

    Any thread may send, also from a signal handler.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._lock = Lock()
        self._writer = 0  # the thread that took the lock last
        self._pieces: deque[bytes] = deque()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._pieces)

    def send(self, packet: Packet) -> None:
        content = marshal.dumps(packet)
        content = len(content).to_bytes(8, "little") + content
        self._pieces.extend(
            [
                content[at : at + PIECE_BYTES]
                for at in range(0, len(content), PIECE_BYTES)
            ]
        )
        self.flush()

    def _write_pieces(self) -> bool:
        """Return whether they all fitted."""
        while self._pieces:
            if not self._ring.put_first(self._pieces):
                return False
        return True

    def flush(self) -> None:
        """Write the pieces that fit.

        It never waits: a thread that is writing already will take these pieces too.
        """
        thread = get_ident()
        if self._lock.locked() and self._writer == thread:
            # This is a signal handler, which may go on to wait for a reply.
            self._write_pieces()
            return
        has_room = True
        while has_room and self._pieces and not self._lock.locked():
            with self._lock:
                self._writer = thread
                has_room = self._write_pieces()


class Inbox:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._unread = bytearray()

    def receive(self) -> list[Packet]:
        """Return the packets that have arrived whole.

        One that cannot be read is DAMAGED.
        """
        unread = self._unread
        unread += self._ring.take()
        packets = []
        start = 0
        while start + 8 <= len(unread):
            end = start + 8 + int.from_bytes(unread[start : start + 8], "little")
            if end > len(unread):
                break
            try:
                packets.append(marshal.loads(unread[start + 8 : end]))
            except (EOFError, ValueError, TypeError):
                packets.append(DAMAGED)
            start = end
        del unread[:start]
        return packets
