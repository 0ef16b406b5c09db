"""Line spans, runtime calls and device work on one clock, as NumPy columns of nanoseconds.

Live runs and imported traces meet here, so there is one attribution algorithm.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
T = TypeVar("T", bound="Table")
NONE = -1

# Kinds of runtime call.
OTHER, LAUNCH, COPY, STREAM_SYNC, DEVICE_SYNC, EVENT_SYNC, FREE, EVENT_RECORD, STREAM_WAIT = range(9)
# Kinds of work. UNSEEN stands for work that was pending when recording began.
KERNEL, COLLECTIVE, UPLOAD, DOWNLOAD, DEVICE_COPY, MEMSET, UNSEEN = range(7)
# Kinds of wait, as far as the records tell. analysis/sync_kinds.py names them for people.
ON_STREAM, ON_DEVICE, ON_EVENT, ON_DOWNLOAD, ON_UPLOAD, ON_PAGEABLE, ON_FREE, ON_QUEUE, ON_PROFILER = range(9)


@dataclass
class Table:
    """Columns of equal length."""

    start: Ints
    end: Ints

    def __len__(self) -> int:
        return len(self.start)

    def take(self: T, rows: Ints | Mask) -> T:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def of(cls: type[T], **columns: Any) -> T:
        """Columns that are not given are filled with NONE."""
        count = len(columns.get("start", ()))
        values = (columns.get(column.name, NONE) for column in fields(cls))
        return cls(*(np.array(np.broadcast_to(value, count), dtype=np.int64) for value in values))

    @classmethod
    def from_rows(cls: type[T], rows: Sequence[Any]) -> T:
        """From tuples, or from one flat sequence, in the order of the fields."""
        return cls(*np.array(rows, dtype=np.int64).reshape(-1, len(fields(cls))).T.copy())

    @classmethod
    def concatenate(cls: type[T], tables: Sequence[T]) -> T:
        parts = [cls.of(), *tables]
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))


@dataclass
class Calls(Table):
    """Calls into the CUDA runtime or driver."""

    thread: Ints
    kind: Ints
    name: Ints
    correlation: Ints
    device: Ints  # these three come from sync records, where there are any
    stream: Ints
    awaited: Ints  # the correlation of the call that recorded the awaited event


@dataclass
class Work(Table):
    """Kernels, copies and memsets. In a Timeline they are sorted by stream, then by start."""

    device: Ints
    stream: Ints
    kind: Ints
    name: Ints
    correlation: Ints
    launched: Ints
    thread: Ints  # for autograd's work, the thread that called backward()
    stack: Ints
    after: Ints  # the row whose end let this one start


@dataclass
class Waits(Table):
    """Every call that can block, from `called` to `returned`. It was blocked from `start` to `end`."""

    called: Ints
    returned: Ints
    thread: Ints
    kind: Ints
    target: Ints  # the row of work whose end it needed, even if that had ended already
    stack: Ints
    site: Ints


@dataclass
class Ranges(Table):
    thread: Ints
    name: Ints


@dataclass
class Operators(Ranges):
    sequence: Ints  # pairs a backward node with its forward operator
    is_backward: Ints


class Spans(NamedTuple):
    """A value that holds from each time until the next, and is 0 before the first."""

    times: Ints
    values: Ints

    def at(self, times: Ints) -> Ints:
        return np.concatenate([[0], self.values])[np.searchsorted(self.times, times, side="right")]


class Site(NamedTuple):
    """Where a sync really happened."""

    file: str
    line: int
    expression: str = ""
    hints: str = ""  # the functions or operators around it, which tell its kind


class Names:
    """Interns text, so that columns can hold it."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self.texts: list[str] = []

    def add(self, text: str) -> int:
        number = self.ids.get(text)
        if number is None:
            number = self.ids[text] = len(self.texts)
            self.texts.append(text)
        return number

    def __getitem__(self, number: int) -> str:
        return self.texts[number] if number != NONE else ""


@dataclass
class Timeline:
    start: int
    end: int
    names: Names = field(default_factory=Names)
    lines: dict[int, Spans] = field(default_factory=dict)  # thread: its stack over time
    ranges: Ranges = field(default_factory=Ranges.of)  # record_function and NVTX
    phases: Ranges = field(default_factory=Ranges.of)  # they do not overlap within a thread
    operators: Operators = field(default_factory=Operators.of)
    calls: Calls = field(default_factory=Calls.of)
    work: Work = field(default_factory=Work.of)
    waits: Waits = field(default_factory=Waits.of)
    sites: list[Site] = field(default_factory=list)
    step_edges: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    first_step: int = 0  # the number of the step between the first two edges
    bounds: dict[int, int] = field(default_factory=dict)  # stack: host time that may have been GPU time
    lost_launches: int = 0
    drained_at: int = 0  # when our own closing sync returned, if there was one


def groups(keys: Ints) -> dict[int, Ints]:
    """The rows that hold each value, in their order."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:])))


def look_up(spans: dict[int, Spans], threads: Ints, times: Ints) -> Ints:
    values = np.zeros(len(times), np.int64)
    for thread, rows in groups(threads).items():
        if thread in spans:
            values[rows] = spans[thread].at(times[rows])
    return values


def enclosing(ranges: Ranges, threads: Ints, times: Ints) -> Ints:
    """The row of `ranges` around each moment, or NONE. A thread's ranges must not overlap."""
    found = np.full(len(times), NONE, np.int64)
    own_rows = groups(ranges.thread)
    for thread, rows in groups(threads).items():
        if thread in own_rows:
            own = own_rows[thread][np.argsort(ranges.start[own_rows[thread]], kind="stable")]
            latest = np.searchsorted(ranges.start[own], times[rows], side="right") - 1
            inside = (latest >= 0) & (times[rows] <= ranges.end[own[latest]])
            found[rows[inside]] = own[latest[inside]]
    return found


def outermost(ranges: Ranges) -> Ints:
    """The rows that no other row of their thread encloses."""
    kept = [np.zeros(0, np.int64)]
    for rows in groups(ranges.thread).values():
        rows = rows[np.lexsort((-ranges.end[rows], ranges.start[rows]))]
        reach = np.maximum.accumulate(ranges.end[rows])
        kept.append(rows[np.concatenate([[True], ranges.start[rows][1:] >= reach[:-1]])])
    return np.concatenate(kept)


class Coverage:
    """The union of intervals, and how much of any other interval it covers."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.concatenate([[True], starts[1:] > reach[:-1]])[: len(starts)]
        self.starts, self.ends = starts[opens], reach[np.roll(opens, -1)]
        self._before = np.concatenate([[0], np.cumsum(self.ends - self.starts)])
        self.total = int(self._before[-1])

    def until(self, times: Any) -> Any:
        begun = np.searchsorted(self.starts, times, side="right")
        if not len(self.starts):
            return begun
        return self._before[begun] - np.where(begun > 0, np.maximum(self.ends[begun - 1] - times, 0), 0)

    def within(self, starts: Any, ends: Any) -> Any:
        return self.until(ends) - self.until(starts)
