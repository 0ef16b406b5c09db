"""Reads the SQLite export of Nsight Systems. Any table may be missing."""

from __future__ import annotations

import contextlib
import re
import sqlite3
import tempfile
from array import array
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.waits.activity_names import call_kind, work_kind
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.errors import SyncprofError
from syncprof.importers.input_file import InputFile
from syncprof.importers.raw import RawTrace
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Operators, Ranges, Work

_KIND = "CUPTI_ACTIVITY_KIND_"
_PUSH_POP = 59
_START_END = 60
_PAGEABLE = 0
_COPIES = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}
_DEVICE_COLUMNS = "deviceId", "streamId", "correlationId", "globalPid"
_RANGES_OF_TORCH = "Optimizer.", "enumerate(", "ProfilerStep"
_LONGEST_NS = 3 * 10**15


def _process_id(global_id: int) -> str:
    return str(global_id >> 24 & 0xFFFFFF)


def _stream_key(process: Ints, stream: Ints) -> Ints:
    return process << 20 | stream & 0xFFFFF


def _copy_name(key: int) -> str:
    """Name a copy.

    `key` is twice the kind of copy, and one more if either side is pageable.
    """
    kind, is_pageable = divmod(key, 2)
    direction = _COPIES.get(kind, "other")
    if is_pageable:
        return f"Memcpy {direction} (Pageable)"
    if direction in ("HtoD", "DtoH"):
        return f"Memcpy {direction} (Pinned)"
    return f"Memcpy {direction} (Device)"


def _is_usable_range(kind: object, start: Any, end: Any, thread: object) -> bool:
    if kind not in (_PUSH_POP, _START_END):
        return False
    if any(type(value) is not int for value in (start, end, thread)):
        return False
    return -_LONGEST_NS < start <= end < _LONGEST_NS


class _Export:
    def __init__(self, connection: sqlite3.Connection, trace: RawTrace) -> None:
        self._connection = connection
        self._trace = trace
        connection.text_factory = lambda text: text.decode(errors="replace")
        # Lets a cut-off file be read as far as it goes.
        connection.execute("PRAGMA writable_schema=ON")
        self._tables = {
            row[0]
            for row in connection.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table'"
            )
        }
        self._strings: dict[int, str] = dict(self._rows("StringIds", "id", "value"))
        self._processes: dict[int, int] = {}

    def _rows(self, table: str, *columns: str, numbers: bool = False) -> Iterator[Any]:
        if table not in self._tables:
            return
        try:
            present = {
                row[1]
                for row in self._connection.execute(f"PRAGMA table_info({table})")
            }
            wanted = [
                f'"{column}"' if column in present else "NULL" for column in columns
            ]
            wanted = [
                f"CAST(IFNULL({column}, -1) AS INTEGER)" if numbers else column
                for column in wanted
            ]
            yield from self._connection.execute(
                f"SELECT {', '.join(wanted)} FROM {table}"
            )
        except sqlite3.DatabaseError:
            path = self._trace.path
            self._trace.warnings["trace-truncated"] = (
                f"{path} is truncated or damaged; these figures cover what it holds"
            )

    def _numbers(self, table: str, *columns: str) -> Ints:
        """Return the start, the end and these columns of the records whose times are
        possible.
        """
        records = self._rows(_KIND + table, "start", "end", *columns, numbers=True)
        flat = array("q", chain.from_iterable(records))
        rows = np.frombuffer(flat, np.int64).reshape(-1, len(columns) + 2)
        is_in_range = (np.abs(rows[:, :2]) < _LONGEST_NS).all(axis=1)
        return rows[is_in_range & (rows[:, 1] >= rows[:, 0])].T

    def _process_number(self, process: int) -> int:
        if process < 0:
            return 0
        return self._processes.setdefault(process, len(self._processes))

    def _process(self, global_ids: Ints) -> Ints:
        """Number the processes, since correlation and stream ids start again in each."""
        return tl.map_distinct(self._process_number, global_ids >> 24)

    def _string(self, string_id: int) -> str:
        return str(self._strings.get(string_id, "unnamed"))

    def _names(self, keys: Ints, text_of: Callable[[int], str]) -> Ints:
        return tl.map_distinct(lambda key: self._trace.names.add(text_of(key)), keys)

    def read_calls(self) -> None:
        trace = self._trace
        start, end, thread, correlation, string = self._numbers(
            "RUNTIME", "globalTid", "correlationId", "nameId"
        )
        name = self._names(string, lambda key: re.sub(r"_v\d+$", "", self._string(key)))
        trace.calls = Calls.of(
            start=start,
            end=end,
            thread=thread,
            name=name,
            kind=tl.map_distinct(lambda number: call_kind(trace.names[number]), name),
            correlation=self._process(thread) << 32 | correlation,
        )
        trace.processes = {
            ident: _process_id(ident) for ident in np.unique(thread).tolist()
        }

    def read_syncs(self) -> None:
        calls = self._trace.calls
        _, _, device, stream, correlation, global_id = self._numbers(
            "SYNCHRONIZATION", *_DEVICE_COLUMNS
        )
        process = self._process(global_id)
        rows = rows_by_correlation(calls, process << 32 | correlation)
        has_no_stream = np.isin(stream, (NONE, 0xFFFFFFFF))
        stream = np.where(has_no_stream, NONE, _stream_key(process, stream))
        has_call = rows != NONE
        calls.device[rows[has_call]] = device[has_call]
        calls.stream[rows[has_call]] = stream[has_call]

    def _work(self, table: str, *name_columns: str) -> tuple[Work, Ints]:
        """Return the work, still without names, and the columns that those are made
        from.
        """
        columns = self._numbers(table, *_DEVICE_COLUMNS, *name_columns)
        start, end, device, stream, correlation, global_id = columns[:6]
        process = self._process(global_id)
        work = Work.of(
            start=start,
            end=end,
            device=device & 0xFFFF,
            stream=_stream_key(process, stream),
            correlation=process << 32 | correlation,
        )
        return work, columns[6:]

    def read_work(self) -> None:
        names = self._trace.names
        kernels, (string,) = self._work("KERNEL", "demangledName")
        kernels.name = self._names(string, self._string)
        copies, (kind, source, target) = self._work(
            "MEMCPY", "copyKind", "srcKind", "dstKind"
        )
        is_pageable = (source == _PAGEABLE) | (target == _PAGEABLE)
        copies.name = self._names(2 * (kind & 0xFF) + is_pageable, _copy_name)
        memsets, _ = self._work("MEMSET")
        memsets.name[:] = names.add("Memset")
        graphs, _ = self._work("GRAPH_TRACE")
        graphs.name[:] = names.add("CUDA graph")

        work = Work.concatenate([kernels, copies, memsets, graphs])
        work.kind = tl.map_distinct(lambda number: work_kind(names[number]), work.name)
        self._trace.work = work

    def read_ranges(self) -> None:
        trace = self._trace
        ranges = array("q")
        operators = array("q")
        columns = "start", "end", "eventType", "text", "textId", "globalTid"
        for start, end, kind, text, text_id, thread in self._rows(
            "NVTX_EVENTS", *columns
        ):
            if not _is_usable_range(kind, start, end, thread):
                continue
            # emit_nvtx() writes "aten::mm, seq = 3, op_id = 5".
            whole = str(text or self._strings.get(text_id, ""))
            label, *details = re.split(r", (?:seq|op_id|sizes) = ", whole)
            row = start, end, thread, trace.names.add(label)
            if not details or label.startswith(_RANGES_OF_TORCH):
                ranges.extend(row)
                continue
            numbered = re.search(r", seq = (\d{1,15})", whole)
            sequence = int(numbered[1]) if numbered else NONE
            is_backward = label.startswith("autograd::engine") or "Backward" in label
            operators.extend((*row, sequence, is_backward, NONE))
        trace.annotations = Ranges.from_rows(ranges)
        trace.operators = Operators.from_rows(operators)
        for ident in np.union1d(
            trace.annotations.thread, trace.operators.thread
        ).tolist():
            trace.processes[ident] = _process_id(ident)

    def read_gpu(self) -> None:
        names = [str(name) for (name,) in self._rows("TARGET_INFO_GPU", "name")]
        columns = (
            "computeMajor",
            "computeMinor",
            "smCount",
            "clockRate",
            "memoryBandwidth",
        )
        figures = list(self._rows("TARGET_INFO_GPU", *columns, numbers=True))
        if names and figures:
            major, minor, *rest = (max(figure, 0) for figure in figures[0])
            self._trace.environment["gpu"] = names[0]
            self._trace.device = Device(names[0], (major, minor), *rest)


def _read_file(path: str, trace: RawTrace) -> None:
    address = f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            export = _Export(connection, trace)
            export.read_calls()
            export.read_syncs()
            export.read_work()
            export.read_ranges()
            export.read_gpu()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise SyncprofError(
            f"{trace.path} is a damaged SQLite file ({error}); export it again"
        ) from None


def read(stream: InputFile) -> RawTrace:
    trace = RawTrace(stream.path, is_torch=False)
    if stream.is_gzip or not Path(stream.path).is_file():
        try:
            with tempfile.NamedTemporaryFile(suffix=".sqlite") as unpacked:
                while block := stream.read():
                    unpacked.write(block)
                unpacked.flush()
                _read_file(unpacked.name, trace)
        except OSError as error:
            raise SyncprofError(
                f"cannot unpack {stream.path}: {error.strerror}; unzip it, or set TMPDIR"
            ) from None
    else:
        _read_file(stream.path, trace)
    if not any(map(len, (trace.calls, trace.work, trace.annotations, trace.operators))):
        cause = (
            "is truncated before its CUDA records"
            if trace.warnings
            else "holds no CUDA or NVTX records"
        )
        raise SyncprofError(
            f"{stream.path} {cause}; record with `nsys profile -t cuda,nvtx` and export it again"
        )
    if stream.is_cut_short:
        trace.warnings.setdefault(
            "trace-truncated",
            f"{stream.path} is truncated; these figures cover what it holds",
        )
    return trace
