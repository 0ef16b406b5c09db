"""Reads torch.profiler's Chrome traces, from 2021 to today."""

from __future__ import annotations

import json
import math
import re
from array import array
from typing import Any

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.waits.activity_names import call_kind, work_kind
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.errors import SyncprofError
from syncprof.importers.input_file import InputFile
from syncprof.importers.json_events import Arguments, Event, EventReader
from syncprof.importers.raw import Frames, RawTrace
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Operators, Ranges, Work

(
    CALL,
    KERNEL,
    COPY,
    MEMSET,
    SYNC,
    OPERATOR,
    ANNOTATION,
    FRAME,
    PHASE,
    OVERHEAD,
    CALLBACK,
) = range(11)
_CATEGORIES = {
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime", "runtime"), CALL),
    **dict.fromkeys(("kernel", "Kernel"), KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy", "memcpy"), COPY),
    **dict.fromkeys(("gpu_memset", "Memset", "memset"), MEMSET),
    **dict.fromkeys(("cpu_op", "Operator", "operator"), OPERATOR),
    "cuda_sync": SYNC,
    "overhead": OVERHEAD,
    "syncprof": CALLBACK,
    "user_annotation": ANNOTATION,
    "python_function": FRAME,
}
_NO_ARGUMENTS = Arguments()
_LONGEST_US = 3e12  # a month; a stamp further off is a broken record
_BACKWARD = re.compile(
    r"autograd::engine::evaluate_function|\w+Backward\d*$|torch::autograd::"
)
_WIDTH = 7  # sort, thread, name, and four numbers whose meaning goes by the sort


def _number(value: Any) -> int:
    """Old traces say "stream 7", and ROCm gives a stream as a hexadecimal address."""
    if type(value) is int:
        return value
    text = str(value).removeprefix("stream ").removeprefix("GPU ")
    return int(text, 16) if text.startswith("0x") else int(float(text))


def _mend_numbers(event: Event | None) -> bool:
    """A tool that rewrote the file may have turned ids into 7.0 or "7"."""
    if event is None or event.ph == "E" or not isinstance(event.args, Arguments):
        return False
    try:
        for name in ("correlation", "sequence", "awaited", "wait_on_stream"):
            value = getattr(event.args, name)
            setattr(event.args, name, NONE if value is None else _number(value))
    except (ValueError, OverflowError):
        return False
    event.ph = "X"  # it has been paired already, if it needed that
    return True


class _Columns:
    def __init__(self, trace: RawTrace) -> None:
        self.trace = trace
        self.times = array("d")
        self.numbers = array("q")
        self.skipped = 0
        self.threads: dict[tuple[Any, Any], int] = {}
        self._origin: Any = None
        self._shapes: dict[bytes, int] = {}
        self._opened: dict[tuple[Any, Any], list[Event]] = {}

    def _pair(self, event: Event) -> Event | None:
        """Other exporters write a begin and an end in place of one complete event."""
        opened = self._opened.setdefault((event.pid, event.tid), [])
        if event.ph == "B":
            opened.append(event)
        elif opened:
            opened[-1].dur = float(event.ts) - float(opened[-1].ts)
            return opened.pop()
        return None

    def add(self, events: list[Event | None], is_retry: bool = False) -> None:
        add_name = self.trace.names.add
        threads = self.threads
        categories = _CATEGORIES
        for event in events:
            try:
                if event is not None and event.ph != "X":
                    event = self._pair(event) if event.ph in ("B", "E") else None
                if event is None or (sort := categories.get(event.cat)) is None:
                    continue
                args = event.args if type(event.args) is Arguments else _NO_ARGUMENTS
                track = event.tid
                extra = (NONE, NONE, NONE, NONE)
                if sort == FRAME:
                    extra = (
                        add_name(args.call_from) if args.call_from else NONE,
                        NONE,
                        NONE,
                        NONE,
                    )
                elif sort == OPERATOR or sort == ANNOTATION:
                    extra = (
                        add_name(args.call_stack) if args.call_stack else NONE,
                        args.sequence,
                        NONE,
                        NONE,
                    )
                    if args.dims:
                        extra = (
                            *extra[:2],
                            self._shapes.setdefault(
                                bytes(args.dims), len(self._shapes)
                            ),
                            NONE,
                        )
                    if args.ranges_of or args.phases_of:
                        track = args.ranges_of or args.phases_of
                        sort = PHASE if args.phases_of else sort
                elif sort in (CALL, OVERHEAD, CALLBACK):
                    extra = args.correlation, NONE, NONE, NONE
                else:
                    device = _number(event.pid if args.device is None else args.device)
                    stream = _number(event.tid if args.stream is None else args.stream)
                    awaited = (
                        args.awaited << 24 | args.wait_on_stream & 0xFFFFFF
                        if args.awaited > 0
                        else NONE
                    )
                    stream = (
                        NONE
                        if stream in (NONE, 0xFFFFFFFF) and sort == SYNC
                        else stream & 0x7FFFFFFF
                    )
                    extra = args.correlation, device & 0xFFFF, stream, awaited
                thread = threads.get((event.pid, track))
                if thread is None:
                    thread = self._new_thread(event.pid, track)
                    threads[event.pid, track] = thread
                row = array("q", (sort, thread, add_name(event.name), *extra))
                start = event.ts
                length = float(event.dur)
                if (
                    self._origin is None
                    and math.isfinite(float(start))
                    and abs(float(start)) < 1e17
                ):
                    self._origin = int(float(start))
                self.times.extend(
                    (
                        float(
                            (float(start) if type(start) is str else start)
                            - self._origin
                        ),
                        length,
                    )
                )
                self.numbers.extend(row)
            except (TypeError, ValueError, OverflowError):
                if is_retry or not _mend_numbers(event):
                    self.skipped += 1
                else:
                    self.add([event], is_retry=True)

    def _new_thread(self, process: Any, track: Any) -> int:
        same = (
            n
            for (p, t), n in self.threads.items()
            if (str(p), str(t)) == (str(process), str(track))
        )
        return (
            next(same, len(self.threads))
            if len(self.threads) < 2000
            else len(self.threads)
        )

    def finish(self) -> None:
        trace = self.trace
        texts = self.trace.names.texts
        texts[:] = map(str, texts)
        trace.shapes = [
            shapes if isinstance(shapes := json.loads(text), list) else []
            for text in self._shapes
        ]
        trace.processes = {
            thread: str(process) for (process, _), thread in self.threads.items()
        }
        start, length = np.frombuffer(self.times).reshape(-1, 2).T
        numbers = np.frombuffer(self.numbers, np.int64).reshape(-1, _WIDTH)
        # CUPTI stamps a record that it could not finish with time zero.
        middle = np.nanmedian(start) if np.isfinite(start).any() else 0
        is_valid = (
            (np.abs(start - middle) < _LONGEST_US)
            & (length >= 0)
            & (length < _LONGEST_US)
        )
        self.skipped += int((~is_valid).sum())

        def rows(*sorts: int) -> tuple[dict[str, Ints], Ints]:
            chosen = np.flatnonzero(is_valid & np.isin(numbers[:, 0], sorts))
            begins = np.rint((start[chosen] - np.floor(middle)) * 1000).astype(np.int64)
            ends = begins + np.rint(length[chosen] * 1000).astype(np.int64)
            return {
                "start": begins,
                "end": ends,
                "thread": numbers[chosen, 1],
                "name": numbers[chosen, 2],
            }, numbers[chosen].T

        def by_name(function: Any, names: Ints) -> Ints:
            distinct, inverse = np.unique(names, return_inverse=True)
            return np.array(
                [function(texts[name]) for name in distinct.tolist()], np.int64
            )[inverse]

        columns, extra = rows(CALL)
        trace.calls = Calls.of(
            **columns, kind=by_name(call_kind, columns["name"]), correlation=extra[3]
        )
        self._add_sync_records(rows(SYNC)[1])
        columns, extra = rows(KERNEL, COPY, MEMSET)
        kind = by_name(work_kind, columns["name"])
        kind = np.select(
            [extra[0] == MEMSET, (extra[0] == COPY) & (kind == tl.KERNEL)],
            [tl.MEMSET, tl.DEVICE_COPY],
            kind,
        )
        trace.work = Work.of(
            **columns, kind=kind, correlation=extra[3], device=extra[4], stream=extra[5]
        )
        columns, extra = rows(FRAME)
        trace.frames = Frames.of(**columns, origin=extra[3])
        trace.phases = Ranges.of(**rows(PHASE)[0])
        trace.callbacks = Ranges.of(**rows(CALLBACK)[0])
        overhead = Ranges.of(**rows(OVERHEAD)[0])
        trace.loading = overhead.take(
            by_name(lambda text: "Loading" in text or "Compil" in text, overhead.name)
            > 0
        )
        columns, extra = rows(OPERATOR, ANNOTATION)
        trace.stacked = Frames.of(**columns, origin=extra[3]).take(extra[3] != NONE)
        is_backward = by_name(lambda text: bool(_BACKWARD.match(text)), columns["name"])
        # Until 2022, record_function ranges were filed as operators.
        is_range = (
            by_name(
                lambda text: bool(
                    re.match(r"ProfilerStep#|Optimizer\.|enumerate\(", text)
                ),
                columns["name"],
            )
            > 0
        )
        if not (extra[0] == ANNOTATION).any():
            is_plain = (
                (by_name(lambda text: "::" not in text, columns["name"]) > 0)
                & (extra[4] < 0)
                & (is_backward == 0)
            )
            is_range |= is_plain & (columns["end"] - columns["start"] > 100_000)
        is_range |= extra[0] == ANNOTATION
        trace.annotations = Ranges.of(**columns).take(is_range)
        trace.operators = Operators.of(
            **columns,
            sequence=np.maximum(extra[4], NONE),
            is_backward=is_backward,
            shapes=extra[5],
        ).take(~is_range)

    def _add_sync_records(self, records: Ints) -> None:
        calls = self.trace.calls
        rows = rows_by_correlation(calls, records[3])
        _, _, _, _, device, stream, awaited = records[:, rows != NONE]
        rows = rows[rows != NONE]
        calls.device[rows] = device
        calls.stream[rows] = stream
        rows = rows[awaited > 0]
        awaited = awaited[awaited > 0]
        calls.awaited[rows] = awaited >> 24
        recorders = rows_by_correlation(calls, awaited >> 24)
        calls.stream[recorders[recorders != NONE]] = (
            awaited[recorders != NONE] & 0xFFFFFF
        )


def _read_header(trace: RawTrace, text: str) -> None:
    distributed = re.search(r'"distributedInfo"\s*:\s*\{([^\[\]{}]*)', text)
    if distributed:
        fields = {
            name: int(value)
            for name, value in re.findall(r'"(\w+)"\s*:\s*(\d{1,6})\b', distributed[1])
        }
        if fields.get("world_size", 2) > 1:
            trace.rank = fields.get("rank")
            trace.world_size = fields.get("world_size")
    sizes = re.findall(r'"pg_size"\s*:\s*(\d{1,6})', text)
    trace.has_subgroups |= len(set(sizes)) > 1
    device = re.search(
        r'"deviceProperties"\s*:\s*\[\s*\{[^{}]*?"name"\s*:\s*"([^"\\]{1,80})"', text
    )
    if device:
        trace.environment["gpu"] = device[1]
        first = text[device.start() :].partition("}")[0]
        numbers = {
            name: int(value)
            for name, value in re.findall(r'"(\w+)"\s*:\s*(\d{1,6})\b', first)
        }
        capability = numbers.get("computeMajor", 0), numbers.get("computeMinor", 0)
        trace.device = Device(device[1], capability, numbers.get("numSms", 0))
    trace.is_ours = bool(re.search(r'"syncprof"\s*:', text))


def read(stream: InputFile) -> RawTrace:
    trace = RawTrace(stream.path)
    reader = EventReader(stream)
    columns = _Columns(trace)
    for events in reader.batches():
        columns.add(events)
    columns.finish()
    _read_header(trace, reader.outside.decode(errors="replace"))
    if not any(
        map(
            len,
            (trace.calls, trace.work, trace.operators, trace.annotations, trace.frames),
        )
    ):
        cause = (
            "is truncated before its first event"
            if reader.is_truncated
            else "holds no torch.profiler events"
        )
        raise SyncprofError(
            f"{stream.path} {cause}; record it again, and check that the schedule reaches an active step"
        )
    if reader.is_truncated or stream.is_cut_short:
        trace.warnings["trace-truncated"] = (
            f"{stream.path} is truncated; these figures cover what it holds"
        )
    if columns.skipped:
        trace.warnings["events-skipped"] = (
            f"{columns.skipped:,} events in {stream.path} have unusable fields and are left out"
        )
    return trace
