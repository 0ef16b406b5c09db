"""Line spans, runtime calls and device work on one clock, as NumPy columns of
nanoseconds.

Live runs and imported traces meet here, so there is one attribution algorithm.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
T = TypeVar("T", bound="Table")
NONE = -1
PATH = 0  # in place of a thread: whichever is on the critical path
# In place of a mode: CUDA had not started; or it had, and nothing recorded it.
UNUSED = "unused"
UNRECORDED = "unrecorded"

# Kinds of runtime call.
OTHER = 0
LAUNCH = 1
COPY = 2
STREAM_SYNC = 3
DEVICE_SYNC = 4
EVENT_SYNC = 5
FREE = 6
EVENT_RECORD = 7
STREAM_WAIT = 8

SYNC_CALLS = STREAM_SYNC, DEVICE_SYNC, EVENT_SYNC
# Kinds of work. UNSEEN is work that was pending when recording began, or that is
# another block's.
KERNEL = 0
COLLECTIVE = 1
UPLOAD = 2
DOWNLOAD = 3
DEVICE_COPY = 4
MEMSET = 5
UNSEEN = 6

# Kinds of wait, as far as the records tell. analysis/waits/sync_kinds.py names them for
# people.
ON_STREAM = 0
ON_DEVICE = 1
ON_EVENT = 2
ON_DOWNLOAD = 3
ON_UPLOAD = 4
ON_PAGEABLE = 5
ON_FREE = 6
ON_QUEUE = 7
ON_PROFILER = 8
ON_POLL = 9  # only on the critical path: it is no sync


@dataclass
class Table:
    """Columns of equal length."""

    start: Ints
    end: Ints

    def __len__(self) -> int:
        return len(self.start)

    @property
    def length(self) -> Ints:
        return self.end - self.start

    def take(self: T, rows: Ints | Mask) -> T:
        return type(self)(
            *(getattr(self, column.name)[rows] for column in fields(self))
        )

    @classmethod
    def of(cls: type[T], **columns: Any) -> T:
        """Make a table from columns.

        Columns that are not given are filled with NONE.
        """
        count = len(columns.get("start", ()))
        values = (columns.get(column.name, NONE) for column in fields(cls))
        return cls(
            *(
                np.array(np.broadcast_to(value, count), dtype=np.int64)
                for value in values
            )
        )

    @classmethod
    def from_rows(cls: type[T], rows: Sequence[Any]) -> T:
        """Make a table from tuples, or from one flat sequence, in the order of the
        fields.
        """
        return cls(
            *np.array(rows, dtype=np.int64).reshape(-1, len(fields(cls))).T.copy()
        )

    @classmethod
    def concatenate(cls: type[T], tables: Sequence[T]) -> T:
        parts = [cls.of(), *tables]
        return cls(
            *(
                np.concatenate([getattr(part, column.name) for part in parts])
                for column in fields(cls)
            )
        )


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
    """Kernels, copies and memsets.

    In a Timeline they are sorted by stream, then by start.
    """

    device: Ints
    stream: Ints
    kind: Ints
    name: Ints
    correlation: Ints
    launched: Ints
    thread: Ints  # for autograd's work, the thread that called backward()
    stack: Ints
    after: Ints  # the row whose end let this one start
    node: Ints  # in a CUDA graph
    awaits: Ints  # a row on another stream that it was told to wait for, even if that had ended

    @property
    def stream_keys(self) -> Ints:
        """One number for each pair of a device and a stream."""
        return self.device << 32 | self.stream & 0xFFFFFFFF


@dataclass
class Waits(Table):
    """Every call that can block, from `called` to `returned`.

    It was blocked from `start` to `end`.
    """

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
class Phases(Ranges):
    """They do not overlap within a thread, so a call that another phase interrupts is
    several rows.
    """

    goes_on: Ints  # 1 in all but a call's last row


@dataclass
class Pauses(Table):
    owner: Ints  # the block that the profiler worked for, or 0
    others_go_on: Ints  # 1 if other threads or tasks were in blocks meanwhile


@dataclass
class ThreadWaits(Table):
    """Waits on a join, a queue or a future that another thread is known to have ended."""

    thread: Ints
    releaser: Ints
    released_at: Ints


@dataclass
class Passes(Table):
    """Outermost calls of nn.Modules."""

    thread: Ints
    module: Ints  # tells one module from another
    lacks_gradients: Ints
    is_in_eval_mode: Ints
    # The input's. These are 0 where it is unknown.
    batch: Ints
    sequence: Ints
    is_of_tokens: Ints

    @property
    def items(self) -> Ints:
        return np.where(self.is_of_tokens == 1, self.batch * self.sequence, self.batch)


@dataclass
class Steps(Table):
    count: Ints  # very short steps come several to a row


@dataclass
class Operators(Ranges):
    sequence: Ints  # pairs a backward node with its forward operator
    is_backward: Ints
    shapes: Ints  # of its inputs: a position in the timeline's list


class Spans(NamedTuple):
    """A value that holds from each time until the next, and is 0 before the first."""

    times: Ints
    values: Ints

    def at(self, times: Ints) -> Ints:
        values = np.concatenate([[0], self.values])
        return values[np.searchsorted(self.times, times, side="right")]

    def between(self, start: int, end: int) -> Spans:
        """Return those that hold at some time from `start` to `end`.

        The first may begin earlier.
        """
        first = max(int(np.searchsorted(self.times, start, side="right")) - 1, 0)
        last = np.searchsorted(self.times, end)
        return Spans(self.times[first:last], self.values[first:last])


class Site(NamedTuple):
    """Where a sync really happened, and what tells its kind."""

    file: str
    line: int
    expression: str = ""
    instruction: str = ""  # of the bytecode
    functions: tuple[str, ...] = ()  # torch's, around it
    operator: str = ""  # in a trace
    follows_count: bool = False  # a kernel counted a mask's elements just before
    callers: tuple[tuple[str, str], ...] = ()  # files and functions, innermost first
    is_allowed: bool = False  # by a comment


class Names:
    """Interns text, so that columns can hold it."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self.texts: list[str] = []

    def add(self, text: str) -> int:
        number = self.ids.get(text)
        if number is None:
            number = len(self.texts)
            self.ids[text] = number
            self.texts.append(text)
        return number

    def matching(self, pattern: str) -> Mask:
        """Return whether each name matches, to be indexed by a column of names.

        NONE does not.
        """
        search = re.compile(pattern).search
        return np.array([*(bool(search(text)) for text in self.texts), False])

    def __getitem__(self, number: int) -> str:
        return self.texts[number] if number != NONE else ""


@dataclass
class Timeline:
    """Besides what lies between its start and its end, it may hold earlier work that is
    still pending.
    """

    start: int
    end: int
    names: Names = field(default_factory=Names)
    lines: dict[int, Spans] = field(default_factory=dict)  # thread: its stack over time
    mode: str = UNUSED  # what recorded the GPU
    # The lines again, as the recorder's nodes, which know their owners.
    nodes: dict[int, Spans] = field(default_factory=dict)
    ranges: Ranges = field(default_factory=Ranges.of)  # record_function and NVTX
    phases: Phases = field(default_factory=Phases.of)
    # gc, import, checkpoint, compile, loading, capture, peer wait.
    overheads: Ranges = field(default_factory=Ranges.of)
    # The profiler's, which are no part of the span.
    pauses: Pauses = field(default_factory=Pauses.of)
    # The profiler's, which are no line's time.
    callbacks: Ranges = field(default_factory=Ranges.of)
    operators: Operators = field(default_factory=Operators.of)
    sampled: Ranges = field(default_factory=Ranges.of)  # when operators were logged
    # In a sample, a stack, and its hits.
    sampled_hits: list[tuple[int, int, int]] = field(default_factory=list)
    shapes: list[Any] = field(default_factory=list)
    calls: Calls = field(default_factory=Calls.of)
    stalls: Calls | None = None  # on a full queue, where the source itself reports them
    lost: Calls = field(default_factory=Calls.of)  # launches that have no work
    work: Work = field(default_factory=Work.of)
    waits: Waits = field(default_factory=Waits.of)
    sites: list[Site] = field(default_factory=list)
    # From events. The name of each row is a stack.
    # Host time that may have been GPU time.
    bounds: Ranges = field(default_factory=Ranges.of)
    # Waits in our own calls, which are the line's time after all.
    held_up: Ranges = field(default_factory=Ranges.of)
    step_edges: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    first_step: int = 0  # the number of the step between the first two edges
    main_thread: int = NONE
    thread_waits: ThreadWaits = field(default_factory=ThreadWaits.of)
    # These keep their whole length, though they may reach past the timeline.
    passes: Passes = field(default_factory=Passes.of)
    tasks: Ranges = field(default_factory=Ranges.of)  # the user's coroutines
    # For work to arrive: on the "network", or on a "queue".
    waits_for_work: Ranges = field(default_factory=Ranges.of)
    has_gil: bool = False  # and lines are recorded closely enough to show who holds it
    # By thread, what tracing is estimated to have cost from each time until the next.
    tracing: dict[int, Spans] = field(default_factory=dict)

    def named(self, table: T, name: str) -> T:
        return table.take(table.name == self.names.ids.get(name, NONE - 1))  # type: ignore[attr-defined]

    def clipped_times(self, table: Table) -> tuple[Ints, Ints]:
        """Return its starts and ends, kept within the timeline."""
        return np.clip(table.start, self.start, self.end), np.clip(
            table.end, self.start, self.end
        )

    @property
    def launched_here(self) -> Mask:
        return (
            (self.work.launched >= self.start)
            & (self.work.launched < self.end)
            & (self.work.kind != UNSEEN)
        )

    def _work_and_waits_between(self, start: int, end: int) -> tuple[Work, Waits]:
        """Return them with the rows that they name renumbered."""
        waits = self.waits.take(
            (self.waits.called >= start) & (self.waits.called < end)
        )
        is_pending = (self.work.launched >= start) | (self.work.end > start)
        is_kept = is_pending & (self.work.launched < end)
        is_kept[waits.target[waits.target != NONE]] = True
        work = self.work.take(is_kept)
        new_rows = np.where(is_kept, np.cumsum(is_kept) - 1, NONE)
        work.after = pick(new_rows, work.after)
        work.awaits = pick(new_rows, work.awaits)
        waits.target = pick(new_rows, waits.target)
        return work, waits

    def between(self, start: int, end: int) -> Timeline:
        def begun(table: T) -> T:
            return table.take((table.start >= start) & (table.start < end))

        def overlapping(table: T) -> T:
            return table.take((table.end > start) & (table.start < end))

        def clipped(table: T) -> T:
            table = overlapping(table)
            if isinstance(table, Phases):
                table.goes_on[table.end > end] = 1
            table.start = np.maximum(table.start, start)
            table.end = np.minimum(table.end, end)
            return table

        lines = {}
        for thread, spans in self.lines.items():
            times, values = spans.between(start, end)
            if values.any():
                lines[thread] = Spans(np.maximum(times, start), values.copy())
        work, waits = self._work_and_waits_between(start, end)
        return replace(
            self,
            start=start,
            end=end,
            lines=lines,
            tracing={
                thread: costs
                for thread, costs in self.tracing.items()
                if thread in lines
            },
            work=work,
            waits=waits,
            stalls=None,
            ranges=overlapping(self.ranges),
            thread_waits=clipped(self.thread_waits),
            passes=overlapping(self.passes),
            tasks=overlapping(self.tasks),
            waits_for_work=clipped(self.waits_for_work),
            phases=clipped(self.phases),
            overheads=clipped(self.overheads),
            pauses=clipped(self.pauses),
            callbacks=clipped(self.callbacks),
            sampled=clipped(self.sampled),
            operators=begun(self.operators),
            calls=begun(self.calls),
            lost=begun(self.lost),
            bounds=begun(self.bounds),
            held_up=begun(self.held_up),
        )


def pick(column: Ints, rows: Ints, default: int = NONE) -> Ints:
    """Return `column[rows]`, with `default` where a row is NONE."""
    return np.append(column, default)[rows]


def groups(keys: Ints) -> dict[int, Ints]:
    """Return the rows that hold each value, in their order."""
    if len(keys) and keys.min() == keys.max():
        return {int(keys[0]): np.arange(len(keys))}
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:])))


def pair_groups(first: Ints, second: Ints) -> Iterator[tuple[tuple[int, int], Ints]]:
    """Yield each pair of values and the rows that hold it.

    The values must fit in 32 bits.
    """
    for packed, rows in groups(first << 32 | second).items():
        yield (packed >> 32, packed & 0xFFFFFFFF), rows


def look_up(spans: dict[int, Spans], threads: Ints, times: Ints) -> Ints:
    values = np.zeros(len(times), np.int64)
    for thread, rows in groups(threads).items():
        if thread in spans:
            values[rows] = spans[thread].at(times[rows])
    return values


def enclosing(ranges: Ranges, threads: Ints, times: Ints) -> Ints:
    """Return the row of `ranges` around each moment, or NONE. A thread's ranges must
    not overlap.
    """
    found = np.full(len(times), NONE, np.int64)
    own_rows = groups(ranges.thread)
    for thread, rows in groups(threads).items():
        if thread in own_rows:
            own = own_rows[thread][
                np.argsort(ranges.start[own_rows[thread]], kind="stable")
            ]
            latest = np.searchsorted(ranges.start[own], times[rows], side="right") - 1
            inside = (latest >= 0) & (times[rows] <= ranges.end[own[latest]])
            found[rows[inside]] = own[latest[inside]]
    return found


def outermost(ranges: Ranges) -> Ints:
    """Return the rows that no other row of their thread encloses."""
    kept = [np.zeros(0, np.int64)]
    for rows in groups(ranges.thread).values():
        rows = rows[np.lexsort((-ranges.end[rows], ranges.start[rows]))]
        reach = np.maximum.accumulate(ranges.end[rows])
        kept.append(
            rows[np.concatenate([[True], ranges.start[rows][1:] >= reach[:-1]])]
        )
    return np.concatenate(kept)


class Coverage:
    """The union of intervals, and how much of any other interval it covers."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        order = np.argsort(starts, kind="stable")
        starts = starts[order]
        reach = np.maximum.accumulate(ends[order])
        opens = np.concatenate([[True], starts[1:] > reach[:-1]])[: len(starts)]
        self.starts = starts[opens]
        self.ends = reach[np.roll(opens, -1)]
        self._before = np.concatenate([[0], np.cumsum(self.ends - self.starts)])
        self.total = int(self._before[-1])

    @classmethod
    def of(cls, *tables: Table | Coverage) -> Coverage:
        pairs = [
            (t.starts, t.ends) if isinstance(t, Coverage) else (t.start, t.end)
            for t in tables
        ]
        return cls(*map(np.concatenate, zip(*pairs)))

    def until(self, times: Any) -> Any:
        begun = np.searchsorted(self.starts, times, side="right")
        if not len(self.starts):
            return begun
        return self._before[begun] - np.where(
            begun > 0, np.maximum(self.ends[begun - 1] - times, 0), 0
        )

    def within(self, starts: Any, ends: Any) -> Any:
        return self.until(ends) - self.until(starts)

    def gaps(self, start: int, end: int) -> Coverage:
        """Return what it leaves uncovered from `start` to `end`."""
        starts = np.maximum(np.append(start, self.ends), start)
        ends = np.minimum(np.append(self.starts, end), end)
        return Coverage(starts[starts < ends], ends[starts < ends])

    def holds(self, times: Ints) -> Mask:
        return self.within(times, times + 1) > 0


def distinct_times(times: Ints) -> Ints:
    """Sort times and drop repeats.

    On sorted runs, this is far quicker than np.unique.
    """
    ordered = np.sort(times, kind="stable")
    return ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0]


def sums(values: Any, *keys: Ints) -> Iterator[tuple[Any, ...]]:
    """Yield (key, ..., sum, count) for each distinct combination of keys."""
    if not len(keys[0]):
        return iter(())
    order = np.lexsort(keys)
    columns = np.stack(keys)[:, order]
    firsts = np.flatnonzero(
        np.concatenate([[True], (columns[:, 1:] != columns[:, :-1]).any(axis=0)])
    )
    totals = np.add.reduceat(np.broadcast_to(values, len(order))[order], firsts)
    return zip(
        *columns[:, firsts].tolist(),
        totals.tolist(),
        np.diff(firsts, append=len(order)).tolist(),
    )


def map_distinct(function: Callable[[int], int], values: Ints) -> Ints:
    """Apply a function to each value, calling it once for each distinct one."""
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([function(value) for value in distinct.tolist()], np.int64)[inverse]


def expand(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """List the members of inclusive ranges, each with the range that it is in."""
    sizes = np.maximum(last - first + 1, 0)
    owner = np.repeat(np.arange(len(first)), sizes)
    offset = np.arange(len(owner)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return owner, first[owner] + offset
