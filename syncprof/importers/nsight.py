"""Reads the SQLite export of Nsight Systems. Any table may be missing."""

from __future__ import annotations

import contextlib
import re
import sqlite3
import tempfile
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from syncprof.analysis.waits.activity_names import call_kind, work_kind
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.errors import SyncprofError
from syncprof.importers.input_file import InputFile
from syncprof.importers.raw import RawTrace
from syncprof.model.timeline import NONE, Calls, Ints, Operators, Ranges, Work

_KIND = "CUPTI_ACTIVITY_KIND_"
_PUSH_POP = 59
_START_END = 60
_PAGEABLE = 0
_COPIES = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}
_LONGEST_NS = 3 * 10**15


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
        flat = array(
            "q",
            chain.from_iterable(
                self._rows(table, "start", "end", *columns, numbers=True)
            ),
        )
        rows = np.frombuffer(flat, np.int64).reshape(-1, len(columns) + 2)
        return rows[
            (rows[:, 1] >= rows[:, 0]) & (np.abs(rows[:, :2]) < _LONGEST_NS).all(axis=1)
        ].T

    def _process(self, global_ids: Ints) -> Ints:
        """Correlation and stream ids start again in each process."""
        distinct, inverse = np.unique(global_ids >> 24, return_inverse=True)
        known = self._processes
        numbers = [
            known.setdefault(value, len(known)) if value >= 0 else 0
            for value in distinct.tolist()
        ]
        return np.array(numbers, np.int64)[inverse]

    def _names(self, ids: Ints, describe: object = None) -> Ints:
        distinct, inverse = np.unique(ids, return_inverse=True)
        texts = (
            describe(n) if callable(describe) else str(self._strings.get(n, "unnamed"))
            for n in distinct.tolist()
        )
        return np.array([self._trace.names.add(text) for text in texts], np.int64)[
            inverse
        ]

    def read_calls(self) -> None:
        start, end, thread, correlation, name = self._numbers(
            f"{_KIND}RUNTIME", "globalTid", "correlationId", "nameId"
        )
        name = self._names(
            name, lambda n: re.sub(r"_v\d+$", "", str(self._strings.get(n, "unnamed")))
        )
        calls = Calls.of(start=start, end=end, thread=thread, name=name)
        self._trace.calls = calls
        self._trace.processes = {
            ident: str(ident >> 24 & 0xFFFFFF) for ident in np.unique(thread).tolist()
        }
        calls.correlation = self._process(thread) << 32 | correlation
        calls.kind = np.array(
            [call_kind(text) for text in self._trace.names.texts], np.int64
        )[name]
        *_, device, stream, correlation, process = self._numbers(
            f"{_KIND}SYNCHRONIZATION",
            "deviceId",
            "streamId",
            "correlationId",
            "globalPid",
        )
        process = self._process(process)
        rows = rows_by_correlation(calls, process << 32 | correlation)
        stream = np.where(
            np.isin(stream, (NONE, 0xFFFFFFFF)), NONE, process << 20 | stream & 0xFFFFF
        )
        calls.device[rows[rows != NONE]] = device[rows != NONE]
        calls.stream[rows[rows != NONE]] = stream[rows != NONE]

    def read_work(self) -> None:
        def copy_name(key: int) -> str:
            memory = (
                "Pageable" if key & 1 else "Pinned" if key >> 1 in (1, 2) else "Device"
            )
            return f"Memcpy {_COPIES.get(key >> 1, 'other')} ({memory})"

        parts = []
        for table, extras in (
            ("KERNEL", ["demangledName"]),
            ("MEMCPY", ["copyKind", "srcKind", "dstKind"]),
            ("MEMSET", []),
            ("GRAPH_TRACE", []),
        ):
            start, end, device, stream, correlation, process, *rest = self._numbers(
                _KIND + table,
                "deviceId",
                "streamId",
                "correlationId",
                "globalPid",
                *extras,
            )
            if table == "MEMCPY":
                name = self._names(
                    (rest[0] & 0xFF) << 1
                    | (rest[1] == _PAGEABLE)
                    | (rest[2] == _PAGEABLE),
                    copy_name,
                )
            else:
                name = (
                    self._names(rest[0])
                    if rest
                    else np.full(
                        len(start),
                        self._trace.names.add(
                            "Memset" if table == "MEMSET" else "CUDA graph"
                        ),
                    )
                )
            process = self._process(process)
            work = Work.of(
                start=start,
                end=end,
                device=device & 0xFFFF,
                stream=process << 20 | stream & 0xFFFFF,
                name=name,
            )
            work.correlation = process << 32 | correlation
            parts.append(work)
        work = Work.concatenate(parts)
        self._trace.work = work
        work.kind = np.array(
            [work_kind(text) for text in self._trace.names.texts], np.int64
        )[work.name]

    def read_ranges(self) -> None:
        ranges = array("q")
        operators = array("q")
        names = self._trace.names
        for start, end, kind, text, text_id, thread in self._rows(
            "NVTX_EVENTS", "start", "end", "eventType", "text", "textId", "globalTid"
        ):
            if kind not in (_PUSH_POP, _START_END) or not all(
                type(value) is int for value in (start, end, thread)
            ):
                continue
            if not -_LONGEST_NS < start <= end < _LONGEST_NS:
                continue
            # emit_nvtx() writes "aten::mm, seq = 3, op_id = 5".
            whole = str(text or self._strings.get(text_id, ""))
            label, *rest = re.split(r", (?:seq|op_id|sizes) = ", whole)
            if rest and not label.startswith(
                ("Optimizer.", "enumerate(", "ProfilerStep")
            ):
                sequence = re.search(r", seq = (\d{1,15})", whole)
                is_backward = (
                    label.startswith("autograd::engine") or "Backward" in label
                )
                operators.extend(
                    (
                        start,
                        end,
                        thread,
                        names.add(label),
                        int(sequence[1]) if sequence else NONE,
                        is_backward,
                        NONE,
                    )
                )
            else:
                ranges.extend((start, end, thread, names.add(label)))
        self._trace.processes |= {
            ident: str(ident >> 24 & 0xFFFFFF)
            for ident in {*ranges[2::4], *operators[2::7]}
        }
        self._trace.annotations = Ranges.from_rows(ranges)
        self._trace.operators = Operators.from_rows(operators)
        for name, *_ in self._rows("TARGET_INFO_GPU", "name"):
            self._trace.environment.setdefault("gpu", str(name))


def _read_file(path: str, trace: RawTrace) -> None:
    try:
        with contextlib.closing(
            sqlite3.connect(
                f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1", uri=True
            )
        ) as connection:
            export = _Export(connection, trace)
            export.read_calls()
            export.read_work()
            export.read_ranges()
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
