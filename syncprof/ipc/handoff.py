"""How a process hands its shared memory to a collector.

The collector listens on a Unix socket with an abstract address, which is on no network
and leaves no file. Such an address has no permissions, so both ends check the other's
user.
"""

from __future__ import annotations

import _socket
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from syncprof.unpatched import system

EXISTS = sys.platform == "linux"
TIMEOUT_S = 1.0

# Greetings. Scripts that run before syncprof is imported repeat the first three.
HELLO = b"hello"
FOREIGN = b"foreign"  # another build of Python
WHERE = b"where"  # is the package?
BUSY = b"busy"
CHILD = b"child"
CHILD_THAT_MAY_LEAD = b"child that may lead"
PROGRAM = b"program"  # the collector's own process begins another recording
COMMAND = b"command"  # it is about to exec, and this is its stderr

Listener = _socket.socket


class Greeting(NamedTuple):
    pid: int
    words: bytes
    descriptor: int | None


def new_address() -> str:
    return f"syncprof-{system.getpid()}-{system.urandom(8).hex()}"


def address_for_attach(pid: int) -> str:
    """Return where a process that is asked to record finds out how."""
    return f"syncprof-attach-{os.geteuid()}-{pid}"


def listen(address: str) -> Listener:
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        listener.bind(f"\0{address}")
        listener.listen(4096)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener


def _peer_pid(connection: _socket.socket) -> int:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    if user != system.geteuid():
        raise PermissionError("it belongs to another user")
    return pid


def send(
    address: str,
    words: bytes,
    descriptor: int | None = None,
    *,
    awaits_answer: bool = False,
) -> bytes:
    """Greet a listener, which gets it even if this process dies. Raises OSError."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(TIMEOUT_S)
        connection.connect(f"\0{address}")
        _peer_pid(connection)
        rights = []
        if descriptor is not None:
            packed = struct.pack("i", descriptor)
            rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed))
        connection.sendmsg(
            [b"%s@%d" % (words, system.getpid())], rights, _socket.MSG_NOSIGNAL
        )
        return connection.recv(1 << 17) if awaits_answer else b""
    finally:
        connection.close()


def accept_pending(
    listener: Listener, answers: dict[bytes, bytes] | None = None
) -> Iterator[Greeting]:
    while True:
        try:
            connection = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except OSError:
            return
        try:
            pid = _peer_pid(connection)
            connection.settimeout(TIMEOUT_S)
            words, rights, *_ = connection.recvmsg(
                256, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC
            )
            words, _, told_pid = words.partition(b"@")
            # gVisor answers with the asker's own id, or with 0.
            if pid in (0, system.getpid()) and told_pid.isdigit():
                pid = int(told_pid)
            if answers and words in answers:
                connection.send(answers[words], _socket.MSG_NOSIGNAL)
        except OSError:
            continue
        finally:
            connection.close()
        descriptor = struct.unpack("i", rights[0][2])[0] if rights else None
        yield Greeting(pid, words, descriptor)
