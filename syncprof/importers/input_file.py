"""A trace file's bytes, through gzip if need be, within the stated limits."""

from __future__ import annotations

import gzip
import os
import zlib
from typing import Any

from syncprof.errors import SyncprofError

MAX_BYTES = 64 << 30
MAX_EXPANSION = 250  # real traces shrink 10 to 60 times
EXPANSION_FROM = 32 << 20
BLOCK = 1 << 20


class InputFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.is_cut_short = False
        self.position = 0
        try:
            self._file = open(path, "rb")
            self.is_gzip = self._file.peek(2)[:2] == b"\x1f\x8b"
        except OSError as error:
            raise SyncprofError(f"cannot read {path}: {error.strerror}") from None
        self._source: Any = (
            gzip.GzipFile(fileobj=self._file) if self.is_gzip else self._file
        )
        try:
            self._check_size(os.fstat(self._file.fileno()).st_size)
            self.head = self._read_block()
            self._unread = self.head
            if not self.head:
                raise SyncprofError(
                    f"{path} is empty; the job may have ended before the trace was written"
                )
        except SyncprofError:
            self._file.close()
            raise

    def __enter__(self) -> InputFile:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise SyncprofError(
                f"{self.path} is larger than the {MAX_BYTES >> 30} GiB limit; record fewer steps"
            )

    def _read_block(self) -> bytes:
        parts = []
        size = 0
        try:
            # In small reads, so that a cut-off gzip stream still gives all that it
            # holds.
            while (
                size < BLOCK
                and not self.is_cut_short
                and (part := self._source.read1(BLOCK // 4))
            ):
                parts.append(part)
                size += len(part)
        except EOFError:
            self.is_cut_short = True
        except (OSError, zlib.error) as error:
            cause = "its gzip data is damaged" if self.is_gzip else "it cannot be read"
            raise SyncprofError(
                f"{self.path}: {cause} ({error}); copy it again"
            ) from None
        self.position += size
        self._check_size(self.position)
        if self.is_gzip and self.position > EXPANSION_FROM and self._file.seekable():
            if self.position > MAX_EXPANSION * self._file.tell():
                raise SyncprofError(
                    f"{self.path} expands more than {MAX_EXPANSION} times; unzip it first if it really is a trace"
                )
        return b"".join(parts)

    def read(self) -> bytes:
        """Return the next block, or nothing at the end."""
        block = self._unread or self._read_block()
        self._unread = b""
        return block
