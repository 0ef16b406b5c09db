"""What a change would save, by replaying the recorded dependencies with it.

Host work between calls keeps its length; only waits stretch or shrink. Every scenario is one
element of a vector, so one pass replays them all. Scenario 0 changes nothing, and savings are
measured against it, so that the model's own error cancels.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syncprof.analysis.constants import GAP_NS, QUEUE_DEPTH, START_NS, WAKE_NS
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Ints, Waits, Work

BLOCK = 32  # launches replayed as one
MAX_EVENTS = 30_000  # of a longer timeline only a stretch is replayed, and the rest is taken to be like it
Floats = NDArray[np.float64]


@dataclass
class Outcome:
    saved: Floats  # up to each mark, by scenario
    waited: dict[int, Floats]  # sync group, or NONE for the queue: its wait by scenario


def _blocks(work: Work, waits: Waits, marks: list[int]) -> Ints:
    """The first row of each run of launches that nothing else looks into or interrupts."""
    rows = np.arange(len(work))
    era = np.searchsorted(
        np.sort(np.append(waits.returned, marks)), work.launched, side="right"
    )
    begins = (work.after != rows - 1) | (rows % BLOCK == 0)
    for column in (work.stream, work.device, work.thread, era):
        begins[1:] |= column[1:] != column[:-1]
    needed = np.concatenate([waits.target, work.after[work.after != rows - 1]])
    begins[needed[(needed != NONE) & (needed + 1 < len(work))] + 1] = True
    return np.flatnonzero(begins)


def _block_costs(
    work: Work, durations: Any, launched: Ints, firsts: Ints
) -> tuple[Any, Any]:
    """A block ends at max(previous end + length, host shift + earliest end)."""
    total = np.cumsum(durations)
    lasts = np.append(firsts[1:], len(work)) - 1
    remaining = np.repeat(total[lasts], lasts - firsts + 1) - total + durations
    return np.add.reduceat(durations, firsts), np.maximum.reduceat(
        launched + START_NS + remaining, firsts
    )


def _without_stalls(times: Ints, threads: Ints, stalls: Waits) -> Ints:
    """Host times as if no launch had stalled. The replay stalls them again where it must."""
    times = times.copy()
    for thread, rows in tl.groups(stalls.thread).items():
        own = threads == thread
        times[own] -= tl.Coverage(stalls.start[rows], stalls.end[rows]).until(
            times[own]
        )
    return times


def replay(
    work: Work,
    waits: Waits,
    group: Ints,
    removed: list[set[int]],
    factors: list[Floats],
    origin: int,
    marks: list[int],
) -> Outcome:
    """Scenarios: as recorded; without each set of wait groups; with the work's lengths times each of `factors`."""
    count = 1 + len(removed) + len(factors)
    # Event brackets hold an unknown number of commands, so their stalls replay as plain waits.
    is_stall = (waits.kind == tl.ON_QUEUE) & bool((work.correlation != NONE).any())
    stalls, waits, group = waits.take(is_stall), waits.take(~is_stall), group[~is_stall]
    launched = _without_stalls(work.launched, work.thread, stalls) - origin
    called, returned = (
        _without_stalls(times, waits.thread, stalls) - origin
        for times in (waits.called, waits.returned)
    )

    firsts = _blocks(work, waits, marks)
    lasts = np.append(firsts[1:], len(work)) - 1
    block_of = np.append(np.repeat(np.arange(len(firsts)), lasts - firsts + 1), NONE)
    previous_end = tl.pick(work.end, work.after, default=0)
    gap = np.clip(work.start - previous_end, 0, GAP_NS) * (work.launched < previous_end)
    # Work that was under way when the timeline began counts from there.
    length = np.maximum(work.end - np.maximum(work.start, origin), 0).astype(float)
    costs = [_block_costs(work, length + gap, launched, firsts)] * (1 + len(removed))
    costs += [
        _block_costs(work, length * factor + gap, launched, firsts)
        for factor in factors
    ]
    lengths, earliest = (np.stack(column, axis=1) for column in zip(*costs))

    depth = (
        1 if len(stalls) > 2 else QUEUE_DEPTH
    )  # a queue that was full has shown its depth
    stream_first = np.zeros(len(work), np.int64)
    for rows in tl.groups(work.stream_keys).values():
        stream_first[rows] = rows[0]
        done = np.searchsorted(
            np.maximum.accumulate(work.end[rows]), work.launched[rows]
        )
        depth = max(depth, int((np.arange(len(rows)) - done).max()))
    freeing = block_of[
        np.where(lasts - depth >= stream_first[lasts], lasts - depth, NONE)
    ].tolist()
    before = block_of[
        np.where(firsts > stream_first[firsts], firsts - 1, NONE)
    ].tolist()
    awaited = block_of[
        np.where(work.after[firsts] != firsts - 1, work.after[firsts], NONE)
    ].tolist()

    # A blocking copy launches its own target, so a wait is replayed once its call has returned.
    times = np.concatenate([work.launched[firsts], waits.returned - 1])
    order = np.argsort(times, kind="stable")
    before_marks = np.searchsorted(times[order], marks).tolist()
    before_marks[-1] = len(order)
    threads = np.concatenate([work.thread[firsts], waits.thread]).tolist()
    target_end = tl.pick(work.end, waits.target, default=0)
    blocked = waits.length
    tail = np.where(
        blocked > 0, np.clip(waits.end - target_end, 0, None), WAKE_NS
    ).tolist()
    start = (
        called + np.where(blocked > 0, waits.start, waits.returned) - waits.called
    ).tolist()
    blocked_list, call_length = blocked.tolist(), (returned - called).tolist()
    targets, groups, last_launch = (
        block_of[waits.target].tolist(),
        group.tolist(),
        launched[lasts].tolist(),
    )
    kept = {
        g: np.array(
            [True, *(g not in gone for gone in removed), *[True] * len(factors)]
        )
        for g in set(groups)
    }

    ends = np.full((len(firsts) + 1, count), -np.inf)  # the last row answers for NONE
    shifts: dict[int, Any] = {}
    shift = np.zeros(count)
    waited: dict[int, Any] = defaultdict(lambda: np.zeros(count))

    def play(event: int) -> None:
        nonlocal shift
        shift = shifts.get(threads[event], shift)
        if event < len(firsts):
            ready = ends[before[event]]
            if awaited[event] != NONE:
                ready = np.maximum(ready, ends[awaited[event]])
            ends[event] = np.maximum(ready + lengths[event], shift + earliest[event])
            if freeing[event] != NONE:
                stall = np.maximum(ends[freeing[event]] - shift - last_launch[event], 0)
                shift = shift + stall
                waited[NONE] += stall
        else:
            row = event - len(firsts)
            wait = (
                np.maximum(ends[targets[row]] + (tail[row] - start[row]) - shift, 0)
                * kept[groups[row]]
            )
            waited[groups[row]] += wait
            shift = (
                shift
                + wait
                - np.where(kept[groups[row]], blocked_list[row], call_length[row])
            )
        shifts[threads[event]] = shift

    host_threads, host_times = (
        np.concatenate([work.thread, waits.thread]),
        np.concatenate([work.launched, waits.returned]),
    )

    def saved_by(cut: int) -> Floats:
        finish = ends.max(axis=0)
        last_active = {
            thread: int(host_times[rows][host_times[rows] <= cut].max(initial=origin))
            for thread, rows in tl.groups(host_threads).items()
        }
        for thread, shift in shifts.items():
            until = last_active[thread] + cut - max(last_active.values())
            finish = np.maximum(
                finish,
                shift
                + (
                    _without_stalls(np.array([until]), np.array([thread]), stalls)[0]
                    - origin
                ),
            )
        return np.maximum(finish[0] - finish, 0) if shifts else np.zeros(count)

    saved, played = [], 0
    for mark, events in zip(marks, before_marks):
        for event in order[played : min(events, MAX_EVENTS)].tolist():
            play(event)
        played = min(events, MAX_EVENTS)
        saved.append(
            saved_by(mark)
            if events == played
            else saved_by(int(times[order[played - 1]])) * events / played
        )
    return Outcome(
        np.array(saved),
        {key: value * len(order) / played for key, value in waited.items()},
    )
