"""Collects a Chrome trace's events as rows of numbers, which take little memory."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple

import numpy as np

from syncprof.importers.json_events import Arguments, Event
from syncprof.model.timeline import NONE, Ints, Names

# Categories.
CALL = 0
KERNEL = 1
COPY = 2
MEMSET = 3
SYNC = 4
OPERATOR = 5
ANNOTATION = 6
FRAME = 7
PHASE = 8
OVERHEAD = 9
CALLBACK = 10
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
MAX_DISTANCE_US = 3e12  # a month; a stamp further off is a broken record
MAX_COMPARED_THREADS = 2000
STREAM_BITS = 24  # of `awaited`, below the correlation id of the event's record


class Rows(NamedTuple):
    """Events of some categories."""

    start: Ints
    end: Ints
    category: Ints
    thread: Ints
    name: Ints
    link: Ints  # the correlation id; for frames and operators, the text of the call's origin
    device_or_sequence: Ints
    stream_or_shapes: Ints
    awaited: Ints

    @property
    def ranges(self) -> dict[str, Ints]:
        return {
            "start": self.start,
            "end": self.end,
            "thread": self.thread,
            "name": self.name,
        }


_WIDTH = len(Rows._fields) - 2  # the times are kept apart, as floats


def _number(value: Any) -> int:
    """Parse an id.

    Old traces say "stream 7", and ROCm gives a stream as a hexadecimal address.
    """
    if type(value) is int:
        return value
    text = str(value).removeprefix("stream ").removeprefix("GPU ")
    return int(text, 16) if text.startswith("0x") else int(float(text))


def _mend_numbers(event: Event | None) -> bool:
    """Turn an event's ids into integers, and return whether that worked.

    A tool that rewrote the file may have turned ids into 7.0 or "7".
    """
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


def _device_fields(event: Event, args: Arguments, category: int) -> tuple[int, ...]:
    device = _number(event.pid if args.device is None else args.device)
    stream = _number(event.tid if args.stream is None else args.stream)
    if category == SYNC and stream in (NONE, 0xFFFFFFFF):
        stream = NONE
    else:
        stream &= 0x7FFFFFFF
    awaited = NONE
    if args.awaited > 0:
        awaited = args.awaited << STREAM_BITS | args.wait_on_stream % (1 << STREAM_BITS)
    return args.correlation, device & 0xFFFF, stream, awaited


class EventRows:
    def __init__(self, names: Names) -> None:
        self.skipped = 0
        self.threads: dict[tuple[Any, Any], int] = {}  # by process and track
        self.shapes: dict[bytes, int] = {}  # by their JSON text
        self._add_name = names.add
        self._times = array("d")  # start and length, in microseconds
        self._numbers = array("q")
        self._origin: Any = None
        self._opened: dict[tuple[Any, Any], list[Event]] = {}

    def _pair(self, event: Event) -> Event | None:
        """Return the complete event once its end has come.

        Other exporters write a begin and an end in place of one complete event.
        """
        if event.ph not in ("B", "E"):
            return None
        opened = self._opened.setdefault((event.pid, event.tid), [])
        if event.ph == "B":
            opened.append(event)
        elif opened:
            opened[-1].dur = float(event.ts) - float(opened[-1].ts)
            return opened.pop()
        return None

    def _new_thread(self, process: Any, track: Any) -> int:
        """Number a thread. A file may give the same id as 7 and as "7"."""
        number = len(self.threads)
        if number < MAX_COMPARED_THREADS:
            for (other_process, other_track), other in self.threads.items():
                if str(other_process) == str(process) and str(other_track) == str(
                    track
                ):
                    number = other
                    break
        self.threads[process, track] = number
        return number

    def _add_complete(self, event: Event, category: int) -> None:
        add_name = self._add_name
        args = event.args if type(event.args) is Arguments else _NO_ARGUMENTS
        track = event.tid
        fields: tuple[int, ...]
        if category == FRAME:
            origin = add_name(args.call_from) if args.call_from else NONE
            fields = origin, NONE, NONE, NONE
        elif category == OPERATOR or category == ANNOTATION:
            origin = add_name(args.call_stack) if args.call_stack else NONE
            shapes = NONE
            if args.dims:
                shapes = self.shapes.setdefault(bytes(args.dims), len(self.shapes))
            fields = origin, args.sequence, shapes, NONE
            # Our own export puts these on tracks beside their threads.
            track = args.ranges_of or args.phases_of or track
            if args.phases_of:
                category = PHASE
        elif category in (CALL, OVERHEAD, CALLBACK):
            fields = args.correlation, NONE, NONE, NONE
        else:
            fields = _device_fields(event, args, category)

        thread = self.threads.get((event.pid, track))
        if thread is None:
            thread = self._new_thread(event.pid, track)
        length = float(event.dur)
        start = float(event.ts) if type(event.ts) is str else event.ts
        if self._origin is None and abs(float(start)) < 1e17:
            self._origin = int(float(start))
        times = [float(start - self._origin), length]
        # fromlist() adds nothing if it fails, so a bad event leaves no half of a row.
        self._numbers.fromlist([category, thread, add_name(event.name), *fields])
        self._times.fromlist(times)

    def add(self, events: list[Event | None], is_retry: bool = False) -> None:
        for event in events:
            try:
                if event is not None and event.ph != "X":
                    event = self._pair(event)
                if event is not None and event.cat in _CATEGORIES:
                    self._add_complete(event, _CATEGORIES[event.cat])
            except (TypeError, ValueError, OverflowError):
                if not is_retry and _mend_numbers(event):
                    self.add([event], is_retry=True)
                else:
                    self.skipped += 1

    def finish(self) -> None:
        """Leave out the events with impossible times.

        CUPTI stamps a record that it could not finish with zero.
        """
        start, length = np.frombuffer(self._times).reshape(-1, 2).T
        self._middle = np.nanmedian(start) if np.isfinite(start).any() else 0
        self._is_valid = np.abs(start - self._middle) < MAX_DISTANCE_US
        self._is_valid &= (length >= 0) & (length < MAX_DISTANCE_US)
        self.skipped += int((~self._is_valid).sum())

    def of(self, *categories: int) -> Rows:
        """Return the rows of these categories, with times in nanoseconds."""
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, _WIDTH)
        rows = np.flatnonzero(self._is_valid & np.isin(numbers[:, 0], categories))
        start_us, length_us = np.frombuffer(self._times).reshape(-1, 2)[rows].T
        start = np.rint((start_us - np.floor(self._middle)) * 1000).astype(np.int64)
        end = start + np.rint(length_us * 1000).astype(np.int64)
        return Rows(start, end, *numbers[rows].T.copy())
