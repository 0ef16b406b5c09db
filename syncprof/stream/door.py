"""A door is where the processes of a job hand their shared memory to whoever collects it.

It is a Unix socket with an abstract name, so it is on no network and leaves no file. Such a name has no
permissions, so both ends check the other's user.
"""

from __future__ import annotations

import _socket
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

EXISTS = sys.platform == "linux"
PATIENCE_S = 1.0
# What a visitor says. The scripts in joining/ that run before syncprof is imported say the first three themselves.
HELLO, FOREIGN, WHERE = b"hello", b"foreign", b"where"
GUEST, GUEST_THAT_MAY_LEAD, BUSY = b"guest", b"guest that may lead", b"busy"


Door = _socket.socket


class Visit(NamedTuple):
    pid: int
    words: bytes
    descriptor: int | None


def new_name() -> str:
    return f"syncprof-{os.getpid()}-{os.urandom(8).hex()}"


def name_for_attach(pid: int) -> str:
    """Where a process that is asked to record finds out how."""
    return f"syncprof-attach-{os.geteuid()}-{pid}"


def open_door(name: str) -> Door:
    door = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        door.bind(f"\0{name}")
        door.listen(4096)
        door.setblocking(False)
    except OSError:
        door.close()
        raise
    return door


def _peer(connection: _socket.socket) -> int:
    """Its process id."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError("it belongs to another user")
    return pid


def knock(name: str, words: bytes, descriptor: int | None = None, awaits_answer: bool = False) -> bytes:
    """What was handed over waits at the door, even if this process dies first. Raises OSError."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(PATIENCE_S)
        connection.connect(f"\0{name}")
        _peer(connection)
        rights = [] if descriptor is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        connection.sendmsg([words], rights, _socket.MSG_NOSIGNAL)
        return connection.recv(1 << 17) if awaits_answer else b""
    finally:
        connection.close()


def visits(door: Door, answers: dict[bytes, bytes] | None = None) -> Iterator[Visit]:
    """Those that are waiting."""
    while True:
        try:
            connection = _socket.socket(fileno=door._accept()[0])  # type: ignore[attr-defined]
        except OSError:
            return
        try:
            pid = _peer(connection)
            connection.settimeout(PATIENCE_S)
            words, rights, *_ = connection.recvmsg(256, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
            if answers and words in answers:
                connection.send(answers[words], _socket.MSG_NOSIGNAL)
        except OSError:
            continue
        finally:
            connection.close()
        yield Visit(pid, words, struct.unpack("i", rights[0][2])[0] if rights else None)
