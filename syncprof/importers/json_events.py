"""Decodes the event array of a Chrome trace a block at a time, so memory stays small
and a cut-off file is readable.

A block is cut between two events and decoded as an array of its own. A cut that falls
inside an event cannot decode, and an earlier one is tried.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from syncprof.errors import SyncprofError
from syncprof.importers.input_file import InputFile

MAX_EVENT_BYTES = 32 << 20  # also for what stands before the events
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_SEPARATOR = re.compile(
    rb"\}\s*,\s*(?=\{\s*\"(?:ph|name|cat|pid|tid|ts|dur|args|id)\")"
)
# Older releases of torch write a name as it is, quotes and all. It ends where the
# event's next field begins.
_BARE_QUOTES = re.compile(
    rb'("name"\s*:\s*")([^\n]*?)("\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:|\}\s*[,\]}]))'
)
_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_FIELDS = {
    "sequence": "Sequence number",
    "call_stack": "Call stack",
    "call_from": "CallFrom",
    "awaited": "wait_on_cuda_event_record_corr_id",
    "ranges_of": "ranges of",
    "phases_of": "phases of",
    "dims": "Input Dims",
}


class Arguments(msgspec.Struct, gc=False, rename=_FIELDS):
    correlation: Any = -1
    device: Any = None
    stream: Any = None
    sequence: Any = -1
    call_stack: Any = None
    call_from: Any = None
    awaited: Any = -1
    wait_on_stream: Any = -1
    ranges_of: Any = None
    phases_of: Any = None
    dims: msgspec.Raw = msgspec.Raw()


class Event(msgspec.Struct, gc=False):
    ph: Any = ""
    cat: Any = ""
    name: Any = ""
    pid: Any = 0
    tid: Any = 0
    ts: Any = None
    dur: Any = 0
    args: Arguments | list[Any] | str | float | None = None


_decode = msgspec.json.Decoder(list[Event | None]).decode


def _repaired(text: bytes, quotes: bool) -> bytes:
    """Repair what exporters write: backslashes, encodings, bare quotes, control
    characters, NaN, a last comma.
    """
    if re.search(rb'\\[^"\\/bfnrtu]|\\u(?![0-9a-fA-F]{4})', text.replace(b"\\\\", b"")):
        text = re.sub(
            rb'\\\\|\\"(?!\s*[,}])|(\\)',
            lambda match: b"\\\\" if match[1] else match[0],
            text,
        )
    if quotes:
        text = _BARE_QUOTES.sub(
            lambda match: match[1] + re.sub(rb'(?<!\\)"', rb'\\"', match[2]) + match[3],
            text,
        )
    text = re.sub(rb"(:\s*)-?(?:NaN|nan|Infinity|inf)(?=\s*[,}])", rb"\1null", text)
    text = re.sub(rb"\}\s*,\s*\]", b"}]", text)
    return text.translate(_CONTROLS).decode(errors="replace").encode()


class _Decoded(NamedTuple):
    events: list[Event | None]
    after: bytes | None  # what follows the array, if it ends before the text does
    rest: bytes = b""  # events that are not decoded yet


def _decode_array(text: bytes) -> _Decoded:
    try:
        return _Decoded(_decode(text), None)
    except msgspec.DecodeError as error:
        trailing = re.search(r"trailing characters \(byte (\d+)", str(error))
        if not trailing:
            raise
        end = text.rindex(b"]", 0, int(trailing[1]) - 1) + 1
        return _Decoded(_decode(text[:end]), text[end:])


def _attempts(array: bytes) -> Iterator[bytes]:
    yield array
    yield _repaired(array, quotes=False)
    yield _repaired(array, quotes=True)


def _cuts(text: bytes) -> Iterator[re.Match[bytes]]:
    """Yield some of the last separators.

    The whole text is searched only if those near its end will not do.
    """
    near_end = list(_SEPARATOR.finditer(text, max(len(text) - 4096, 0)))
    yield from reversed(near_end[-2:])
    yield from reversed(list(_SEPARATOR.finditer(text))[-3:])


class EventReader:
    def __init__(self, stream: InputFile) -> None:
        self._stream = stream
        self._path = stream.path
        self.outside = b""  # the text before and after the events
        self.is_truncated = False
        self._problem = ""
        # PowerShell redirects as UTF-16, and Windows editors add a byte-order mark.
        encoding = json.detect_encoding(stream.head)
        self._decoder = None
        if encoding != "utf-8":
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")

    def _read(self) -> bytes:
        block = self._stream.read()
        return self._decoder.decode(block).encode() if self._decoder else block

    def _open(self) -> bytes:
        """Read up to the start of the events, and return what has been read beyond it."""
        text = self._read().lstrip()
        if text.startswith(b"["):
            return text[1:]
        searched = 0
        while text.startswith(b"{") and len(text) < MAX_EVENT_BYTES:
            opening = _OPENING.search(text, searched)
            if opening:
                self.outside = text[: opening.start()]
                return text[opening.end() :]
            searched = max(len(text) - 100, 0)
            block = self._read()
            if not block:
                break
            text += block
        if re.search(rb'"format"\s*:\s*"syncprof"', text[:4096]):
            raise SyncprofError(
                f"{self._path} is a syncprof profile, not a trace; use `syncprof report`"
            )
        cause = (
            "it has no traceEvents"
            if text.startswith(b"{")
            else "it is neither JSON nor SQLite"
        )
        raise SyncprofError(
            f"{self._path} is not a trace: {cause}; export one from torch.profiler or with `nsys export`"
        )

    def _attempt(self, array: bytes) -> _Decoded | None:
        for text in _attempts(array):
            try:
                return _decode_array(text)
            except RecursionError:
                raise SyncprofError(
                    f"{self._path} nests deeper than the limit of 500 levels, which no trace does"
                ) from None
            except (msgspec.DecodeError, UnicodeDecodeError, ValueError) as error:
                self._problem = re.sub(r" \(byte \d+\)| - at .*", "", str(error))
        return None

    def _whole_events(self, text: bytes) -> _Decoded | None:
        """Decode up to one of the last separators."""
        for separator in _cuts(text):
            decoded = self._attempt(b"[" + text[: separator.start() + 1] + b"]")
            if decoded:
                return decoded._replace(rest=text[separator.end() :])
        return None

    def _damaged(self) -> SyncprofError:
        return SyncprofError(
            f"{self._path} is damaged before byte {self._stream.position:,} ({self._problem or 'no end to an event'}), "
            f"or an event is over the {MAX_EVENT_BYTES >> 20} MiB limit; export it again"
        )

    def _last_events(self, text: bytes) -> list[Event | None]:
        """Decode the end of the file, which may be cut off."""
        text = text.rstrip(b"\0 \t\r\n")
        decoded = self._attempt(b"[" + text)
        if decoded:
            self.outside += decoded.after or b""
            return decoded.events
        self.is_truncated = True
        closed = b"[" + text.removesuffix(b",") + b"]"
        decoded = self._attempt(closed) or self._whole_events(text)
        if decoded:
            return decoded.events
        may_be_part_of_event = "truncated" in self._problem or text.lstrip().startswith(
            b"{"
        )
        if _SEPARATOR.search(text) or not may_be_part_of_event:
            raise self._damaged()
        return []

    def batches(self) -> Iterator[list[Event | None]]:
        text = self._open()
        retry_at = (
            0  # after a failure the text must double, or trying would be quadratic
        )
        while block := self._read():
            is_due = len(text) >= retry_at
            decoded = self._whole_events(text) if is_due else None
            if decoded:
                yield decoded.events
                text = decoded.rest
                retry_at = 0
                if decoded.after is not None:
                    self.outside += decoded.after + text + block
                    return
            elif len(text) > MAX_EVENT_BYTES:
                raise self._damaged()
            elif is_due:
                retry_at = 2 * len(text)
            text += block
        yield self._last_events(text)
