"""What a change would save, by replaying the recorded dependencies with it.

Host work between calls keeps its length; only waits stretch or shrink. Every scenario
is one element of a vector, so one pass replays them all. Scenario 0 changes nothing,
and savings are measured against it, so that the model's own error cancels.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syncprof.analysis.constants import GAP_NS, QUEUE_DEPTH, START_NS, WAKE_NS
from syncprof.analysis.path.overhead import Curve
from syncprof.analysis.path.walk import is_for_all_streams
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Ints, Timeline, Waits, Work

BLOCK = 32  # launches replayed as one
MAX_EVENTS = 30_000  # of a longer timeline only a stretch is replayed, and the rest is taken to be like it
Floats = NDArray[np.float64]


@dataclass
class Outcome:
    saved: Floats  # up to each mark, by scenario
    waited: dict[int, Floats]  # sync group, or NONE for the queue: its wait by scenario


class Speedup(NamedTuple):
    """A scenario in which work gets shorter."""

    factors: Floats  # for the length of each piece of GPU work
    cpu_saved: Curve | None = None  # up to each moment


class _Wait(NamedTuple):
    target: int  # a block
    group: int
    is_for_device: bool
    wake: int  # from its target's end to its own
    blocked: int
    call_length: int


def _first_rows(work: Work, waits: Waits, marks: list[int]) -> Ints:
    """Return the first row of each run of launches that nothing else looks into or
    interrupts.
    """
    rows = np.arange(len(work))
    era = np.searchsorted(
        np.sort(np.append(waits.returned, marks)), work.launched, side="right"
    )
    begins = (work.after != rows - 1) | (rows % BLOCK == 0)
    for column in (work.stream, work.device, work.thread, era):
        begins[1:] |= column[1:] != column[:-1]
    begins |= work.awaits != NONE
    needed = np.concatenate(
        [waits.target, work.awaits, work.after[work.after != rows - 1]]
    )
    begins[needed[(needed != NONE) & (needed + 1 < len(work))] + 1] = True
    return np.flatnonzero(begins)


def _queue_depth(work: Work, stall_count: int) -> int:
    """Return how many launches can be pending.

    A queue that was full has shown its depth.
    """
    depth = 1 if stall_count > 2 else QUEUE_DEPTH
    for rows in tl.groups(work.stream_keys).values():
        done = np.searchsorted(
            np.maximum.accumulate(work.end[rows]), work.launched[rows]
        )
        depth = max(depth, int((np.arange(len(rows)) - done).max()))
    return depth


class _Blocks:
    """Runs of launches that are replayed as one.

    Times count from the timeline's start.
    """

    def __init__(
        self, work: Work, waits: Waits, stalls: Waits, origin: int, marks: list[int]
    ) -> None:
        firsts = _first_rows(work, waits, marks)
        lasts = np.append(firsts[1:], len(work)) - 1
        self.firsts = firsts
        self._lasts = lasts
        self._of_rows = np.repeat(np.arange(len(firsts)), lasts - firsts + 1)
        self._launched = _without_stalls(work.launched, work.thread, stalls) - origin

        previous_end = tl.pick(work.end, work.after, default=0)
        was_queued = work.launched < previous_end
        self._gap = np.where(
            was_queued, np.clip(work.start - previous_end, 0, GAP_NS), 0
        )
        # Work that was under way when the timeline began counts from there.
        self._length = np.maximum(work.end - np.maximum(work.start, origin), 0).astype(
            float
        )

        stream_start = np.zeros(len(work), np.int64)
        for rows in tl.groups(work.stream_keys).values():
            stream_start[rows] = rows[0]
        # For each block: the one before it on its stream, the one on another stream
        # that it awaits, and the one whose end makes room in the queue for its last
        # launch.
        self.previous = self.of_rows(
            np.where(firsts > stream_start[firsts], firsts - 1, NONE)
        )
        after = work.after[firsts]
        self.awaited = self.of_rows(
            np.where(after != firsts - 1, after, work.awaits[firsts])
        )
        oldest = lasts - _queue_depth(work, len(stalls))
        self.freeing = self.of_rows(
            np.where(oldest >= stream_start[lasts], oldest, NONE)
        )

    def __len__(self) -> int:
        return len(self.firsts)

    def of_rows(self, rows: Ints) -> list[int]:
        return tl.pick(self._of_rows, rows).tolist()

    def costs(
        self, factor: Floats | float, cpu_saved: Floats | float
    ) -> tuple[Floats, Floats, Floats]:
        """Return each block's length, its earliest end and its last launch.

        The work's lengths are multiplied by `factor`, and it is launched `cpu_saved`
        earlier.
        """
        launched = self._launched - cpu_saved
        durations = self._length * factor + self._gap
        total = np.cumsum(durations)
        remaining = total[self._lasts][self._of_rows] - total + durations
        earliest_ends = np.maximum.reduceat(
            launched + START_NS + remaining, self.firsts
        )
        return (
            np.add.reduceat(durations, self.firsts),
            earliest_ends,
            launched[self._lasts],
        )


def _without_stalls(times: Ints, threads: Ints, stalls: Waits) -> Ints:
    """Return host times as if no launch had stalled.

    The replay stalls them again where it must.
    """
    times = times.copy()
    for thread, rows in tl.groups(stalls.thread).items():
        own = threads == thread
        times[own] -= tl.Coverage(stalls.start[rows], stalls.end[rows]).until(
            times[own]
        )
    return times


class _Replay:
    """Its events are the blocks, followed by the waits.

    Each state is a vector, by scenario.
    """

    def __init__(
        self,
        timeline: Timeline,
        group: Ints,
        removed: list[set[int]],
        speedups: list[Speedup],
        marks: list[int],
    ) -> None:
        work = timeline.work
        self._origin = timeline.start
        self._count = 1 + len(removed) + len(speedups)
        # Event brackets hold an unknown number of commands, so their stalls replay as
        # plain waits.
        has_kernels = bool((work.correlation != NONE).any())
        is_stall = (timeline.waits.kind == tl.ON_QUEUE) & has_kernels
        self._stalls = timeline.waits.take(is_stall)
        waits = timeline.waits.take(~is_stall)

        self._blocks = _Blocks(work, waits, self._stalls, self._origin, marks)
        self._cpu_saved: list[Curve | None] = [None] * (1 + len(removed))
        self._cpu_saved += [speedup.cpu_saved for speedup in speedups]
        costs = [self._blocks.costs(1, 0.0)] * (1 + len(removed))
        for factors, cpu_saved in speedups:
            earlier = cpu_saved.at(work.launched) if cpu_saved else 0.0
            costs.append(self._blocks.costs(factors, earlier))
        self._lengths, self._earliest_ends, self._last_launches = (
            np.stack(column, axis=1) for column in zip(*costs)
        )
        self._waits = self._describe_waits(work, waits, group[~is_stall])
        self._wait_starts = self._starts_of(waits)
        self._is_kept = {
            each: np.array(
                [True] + [each not in gone for gone in removed] + [True] * len(speedups)
            )
            for each in {wait.group for wait in self._waits}
        }

        # A blocking copy launches its own target, so a wait is replayed once its call
        # has returned.
        firsts = self._blocks.firsts
        self.times = np.concatenate([work.launched[firsts], waits.returned - 1])
        # The nodes of a graph are launched at once, and must be played as they ran.
        self.order = np.lexsort(
            (np.concatenate([work.start[firsts], waits.returned]), self.times)
        )
        self._threads = np.concatenate([work.thread[firsts], waits.thread]).tolist()
        self._call_threads = np.concatenate([work.thread, waits.thread])
        self._call_times = np.concatenate([work.launched, waits.returned])

        # The last row answers for NONE.
        self._ends = np.full((len(self._blocks) + 1, self._count), -np.inf)
        self._latest_end = self._ends[NONE].copy()
        # How much later each thread is than recorded.
        self._shifts: dict[int, Floats] = {}
        self._latest_shift = np.zeros(self._count)
        self.waited: dict[int, Floats] = defaultdict(lambda: np.zeros(self._count))

    def _cpu_saved_at(self, times: Ints) -> Floats:
        """Return a row for each time, with a column for each scenario."""
        saved = np.zeros((len(times), self._count))
        for scenario, curve in enumerate(self._cpu_saved):
            if curve:
                saved[:, scenario] = curve.at(times)
        return saved

    def _starts_of(self, waits: Waits) -> Floats:
        """Return when each wait would begin to block, by scenario."""
        called = (
            _without_stalls(waits.called, waits.thread, self._stalls) - self._origin
        )
        blocks_at = np.where(waits.length > 0, waits.start, waits.returned)
        starts = called + blocks_at - waits.called
        return starts[:, None] - self._cpu_saved_at(blocks_at)

    def _describe_waits(self, work: Work, waits: Waits, group: Ints) -> list[_Wait]:
        called = _without_stalls(waits.called, waits.thread, self._stalls)
        returned = _without_stalls(waits.returned, waits.thread, self._stalls)
        target_end = tl.pick(work.end, waits.target, default=0)
        wake = np.where(
            waits.length > 0, np.maximum(waits.end - target_end, 0), WAKE_NS
        )
        is_for_device = is_for_all_streams(work, waits)
        columns = group, is_for_device, wake, waits.length, returned - called
        targets = self._blocks.of_rows(waits.target)
        return list(map(_Wait, targets, *(column.tolist() for column in columns)))

    def _play_block(self, block: int, shift: Floats) -> Floats:
        blocks = self._blocks
        ends = self._ends
        ready = ends[blocks.previous[block]]
        if blocks.awaited[block] != NONE:
            ready = np.maximum(ready, ends[blocks.awaited[block]])
        ends[block] = np.maximum(
            ready + self._lengths[block], shift + self._earliest_ends[block]
        )
        np.maximum(self._latest_end, ends[block], out=self._latest_end)
        if blocks.freeing[block] == NONE:
            return shift
        stall = np.maximum(
            ends[blocks.freeing[block]] - shift - self._last_launches[block], 0
        )
        self.waited[NONE] += stall
        return shift + stall

    def _play_wait(self, row: int, shift: Floats) -> Floats:
        wait = self._waits[row]
        is_kept = self._is_kept[wait.group]
        done = self._latest_end if wait.is_for_device else self._ends[wait.target]
        length = np.maximum(done + wait.wake - self._wait_starts[row] - shift, 0)
        length = np.where(is_kept, length, 0)
        self.waited[wait.group] += length
        return shift + length - np.where(is_kept, wait.blocked, wait.call_length)

    def play(self, event: int) -> None:
        thread = self._threads[event]
        shift = self._shifts.get(thread, self._latest_shift)
        if event < len(self._blocks):
            shift = self._play_block(event, shift)
        else:
            shift = self._play_wait(event - len(self._blocks), shift)
        self._shifts[thread] = shift
        self._latest_shift = shift

    def saved_by(self, time: int) -> Floats:
        """Return how much earlier each scenario has done all that was played, than the
        first.
        """
        if not self._shifts:
            return np.zeros(self._count)
        last_calls = {}
        for thread, rows in tl.groups(self._call_threads).items():
            times = self._call_times[rows]
            last_calls[thread] = int(times[times <= time].max(initial=self._origin))
        rest = time - max(last_calls.values())
        finish = self._latest_end
        for thread, shift in self._shifts.items():
            until = np.array([last_calls[thread] + rest])
            (unstalled,) = _without_stalls(until, np.array([thread]), self._stalls)
            (saved,) = self._cpu_saved_at(until)
            finish = np.maximum(finish, shift + (unstalled - self._origin) - saved)
        return np.maximum(finish[0] - finish, 0)


def replay(
    timeline: Timeline,
    group: Ints,
    removed: list[set[int]],
    speedups: list[Speedup],
    marks: list[int],
) -> Outcome:
    """Replay the scenarios: as recorded; without each set of groups of waits; with each
    of `speedups`.
    """
    state = _Replay(timeline, group, removed, speedups, marks)
    order = state.order
    counts_at_marks = np.searchsorted(state.times[order], marks).tolist()
    counts_at_marks[-1] = len(order)
    saved = []
    played = 0
    for mark, count in zip(marks, counts_at_marks):
        until = min(count, MAX_EVENTS)
        for event in order[played:until].tolist():
            state.play(event)
        played = until
        if played == count:
            saved.append(state.saved_by(mark))
        else:
            last_time = int(state.times[order[played - 1]])
            saved.append(state.saved_by(last_time) * count / played)
    waited = {key: time * len(order) / played for key, time in state.waited.items()}
    return Outcome(np.array(saved), waited)
