"""Reads torch.profiler's Chrome traces, from 2021 to today."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from syncprof.analysis.hardware import Device
from syncprof.analysis.waits.activity_names import call_kind, work_kind
from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.errors import SyncprofError
from syncprof.importers import chrome_rows as events
from syncprof.importers.chrome_rows import STREAM_BITS, EventRows, Rows
from syncprof.importers.input_file import InputFile
from syncprof.importers.json_events import EventReader
from syncprof.importers.raw import Frames, RawTrace
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Names, Operators, Ranges, Work

_BACKWARD = re.compile(
    r"autograd::engine::evaluate_function|\w+Backward\d*$|torch::autograd::"
)
_KNOWN_RANGE = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(")
MIN_PLAIN_RANGE_NS = 100_000


def _by_text(function: Callable[[str], int], names: Names, numbers: Ints) -> Ints:
    return tl.map_distinct(lambda number: function(names[number]), numbers)


def _calls(rows: Rows, syncs: Rows, names: Names) -> Calls:
    """Make the table of calls.

    Sync records add the device, the stream and the awaited event to their calls.
    """
    kind = _by_text(call_kind, names, rows.name)
    calls = Calls.of(**rows.ranges, kind=kind, correlation=rows.link)
    at = rows_by_correlation(calls, syncs.link)
    has_call = at != NONE
    calls.device[at[has_call]] = syncs.device_or_sequence[has_call]
    calls.stream[at[has_call]] = syncs.stream_or_shapes[has_call]

    has_event = has_call & (syncs.awaited > 0)
    correlation, stream = np.divmod(syncs.awaited[has_event], 1 << STREAM_BITS)
    calls.awaited[at[has_event]] = correlation
    record = rows_by_correlation(calls, correlation)
    calls.stream[record[record != NONE]] = stream[record != NONE]
    return calls


def _work(rows: Rows, names: Names) -> Work:
    kind = _by_text(work_kind, names, rows.name)
    kind[(rows.category == events.COPY) & (kind == tl.KERNEL)] = tl.DEVICE_COPY
    kind[rows.category == events.MEMSET] = tl.MEMSET
    return Work.of(
        **rows.ranges,
        kind=kind,
        correlation=rows.link,
        device=rows.device_or_sequence,
        stream=rows.stream_or_shapes,
    )


def _is_annotation(rows: Rows, names: Names, is_backward: Ints) -> tl.Mask:
    """Tell annotations from operators.

    Until 2022, record_function ranges were filed as operators.
    """
    is_filed = rows.category == events.ANNOTATION
    is_known = (
        _by_text(lambda text: bool(_KNOWN_RANGE.match(text)), names, rows.name) > 0
    )
    if is_filed.any():
        return is_filed | is_known
    is_plain = ~names.matching("::")[rows.name] & (is_backward == 0)
    is_plain &= rows.device_or_sequence < 0
    return is_known | (is_plain & (rows.end - rows.start > MIN_PLAIN_RANGE_NS))


def _add_operators(trace: RawTrace, rows: Rows) -> None:
    is_backward = _by_text(
        lambda text: bool(_BACKWARD.match(text)), trace.names, rows.name
    )
    is_annotation = _is_annotation(rows, trace.names, is_backward)
    sequence = np.maximum(rows.device_or_sequence, NONE)
    operators = Operators.of(
        **rows.ranges,
        sequence=sequence,
        is_backward=is_backward,
        shapes=rows.stream_or_shapes,
    )
    trace.operators = operators.take(~is_annotation)
    trace.annotations = Ranges.of(**rows.ranges).take(is_annotation)
    trace.stacked = Frames.of(**rows.ranges, origin=rows.link).take(rows.link != NONE)


def _shapes(text: bytes) -> list[Any]:
    shapes = json.loads(text)
    return shapes if isinstance(shapes, list) else []


def _add_events(trace: RawTrace, rows: EventRows) -> None:
    names = trace.names
    names.texts[:] = map(str, names.texts)
    trace.shapes = [_shapes(text) for text in rows.shapes]
    trace.processes = {
        thread: str(process) for (process, _), thread in rows.threads.items()
    }
    trace.calls = _calls(rows.of(events.CALL), rows.of(events.SYNC), names)
    trace.work = _work(rows.of(events.KERNEL, events.COPY, events.MEMSET), names)
    frames = rows.of(events.FRAME)
    trace.frames = Frames.of(**frames.ranges, origin=frames.link)
    trace.phases = Ranges.of(**rows.of(events.PHASE).ranges)
    trace.callbacks = Ranges.of(**rows.of(events.CALLBACK).ranges)
    overhead = Ranges.of(**rows.of(events.OVERHEAD).ranges)
    trace.loading = overhead.take(names.matching("Loading|Compil")[overhead.name])
    _add_operators(trace, rows.of(events.OPERATOR, events.ANNOTATION))


def _small_numbers(text: str) -> dict[str, int]:
    fields = re.findall(r'"(\w+)"\s*:\s*(\d{1,6})\b', text)
    return {name: int(value) for name, value in fields}


def _read_header(trace: RawTrace, text: str) -> None:
    """Read the text around the events, which may be cut off or not be valid JSON."""
    distributed = re.search(r'"distributedInfo"\s*:\s*\{([^\[\]{}]*)', text)
    if distributed:
        fields = _small_numbers(distributed[1])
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
        numbers = _small_numbers(first)
        capability = numbers.get("computeMajor", 0), numbers.get("computeMinor", 0)
        trace.device = Device(device[1], capability, numbers.get("numSms", 0))
    trace.is_ours = bool(re.search(r'"syncprof"\s*:', text))


def read(stream: InputFile) -> RawTrace:
    trace = RawTrace(stream.path)
    reader = EventReader(stream)
    rows = EventRows(trace.names)
    for batch in reader.batches():
        rows.add(batch)
    rows.finish()
    _add_events(trace, rows)
    _read_header(trace, reader.outside.decode(errors="replace"))
    tables = trace.calls, trace.work, trace.operators, trace.annotations, trace.frames
    if not any(map(len, tables)):
        cause = "holds no torch.profiler events"
        if reader.is_truncated:
            cause = "is truncated before its first event"
        raise SyncprofError(
            f"{stream.path} {cause}; record it again, and check that the schedule reaches an active step"
        )
    if reader.is_truncated or stream.is_cut_short:
        trace.warnings["trace-truncated"] = (
            f"{stream.path} is truncated; these figures cover what it holds"
        )
    if rows.skipped:
        trace.warnings["events-skipped"] = (
            f"{rows.skipped:,} events in {stream.path} have unusable fields and are left out"
        )
    return trace
