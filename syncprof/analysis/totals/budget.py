"""Divides a span twice: by what the GPU was doing, and by the line that the time is
owed to.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from syncprof.analysis.constants import LAUNCH_GAP_NS
from syncprof.analysis.sums import Account
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.analysis.waits.attribution import causing_stacks, share_waits
from syncprof.analysis.waits.join import callers
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import (
    NONE,
    Coverage,
    Ints,
    Table,
    Timeline,
    Waits,
    Work,
    sums,
)

BUSY_KEYS = ("compute", "communication", "transfer")
KEYS = (
    "compute",
    "transfer",
    "communication",
    "input",
    "sync",
    "gc",
    "compile",
    "checkpoint",
    "launch",
    "host",
)


def main_stream(work: Work) -> Ints:
    """Return the rows of the stream with the most launches."""
    return max(
        tl.groups(work.stream_keys).values(),
        key=len,
        default=np.zeros(0, np.int64),
    )


def caught_up(work: Work, times: Ints) -> Ints:
    """Return when the GPU had finished what was launched before each time, or the time
    itself if that is later.
    """
    order = np.argsort(work.launched, kind="stable")
    ends = np.concatenate([[0], np.maximum.accumulate(work.end[order])])
    before = np.searchsorted(work.launched[order], times)
    return np.where(before > 0, np.maximum(ends[before], times), times)


def _layers(timeline: Timeline) -> dict[str, Table]:
    """Return what can explain a moment, the best explanation first."""
    work = timeline.work
    calls = timeline.calls
    overheads = timeline.overheads
    is_copy = np.isin(work.kind, (tl.UPLOAD, tl.DOWNLOAD))
    is_collective = work.kind == tl.COLLECTIVE
    loading = timeline.named(timeline.phases, "data")
    # A loader in another thread runs beside the loop, and is no reason why the GPU
    # idles.
    if (work.thread != NONE).any():
        loading = loading.take(np.isin(loading.thread, work.thread))
    launches = np.sort(calls.start[np.isin(calls.kind, (tl.LAUNCH, tl.COPY))])
    gaps = Table(launches[:-1], launches[1:])
    compiling = [timeline.named(overheads, name) for name in ("compile", "loading")]
    return {
        "compute": work.take(~is_copy & ~is_collective),
        "communication": work.take(is_collective),
        "transfer": work.take(is_copy),
        "gc": timeline.named(overheads, "gc"),
        "compile": Table.concatenate(compiling),
        "input": loading,
        "checkpoint": timeline.named(overheads, "checkpoint"),
        "launch": gaps.take(gaps.length <= LAUNCH_GAP_NS),
    }


def _add_budget(
    account: Account,
    timeline: Timeline,
    since: int,
    until: int,
    left_out: Coverage,
    threads: list[int],
) -> None:
    """Give each moment to the first layer that covers it, and idle moments to the
    threads' lines too.
    """
    layers = _layers(timeline) | {"host": Table(np.array([since]), np.array([until]))}
    explained = left_out
    for key, layer in layers.items():
        if not len(layer):
            continue
        before = explained
        explained = Coverage.of(before, layer)
        account.budget[key] += int(
            explained.within(since, until) - before.within(since, until)
        )
        if key in BUSY_KEYS:
            continue
        for thread in threads:
            # Our callbacks are no line's doing.
            ours = timeline.callbacks.take(timeline.callbacks.thread == thread)
            stacks, unexplained = line_times(
                timeline, thread, Coverage.of(before, ours), since
            )
            _, still_unexplained = line_times(
                timeline, thread, Coverage.of(explained, ours), since
            )
            for stack, total, _ in sums(unexplained - still_unexplained, stacks):
                account.idle_at[stack, key] += total


def _add_wall(
    account: Account,
    timeline: Timeline,
    stacks: Stacks,
    since: int,
    imports: Table,
    launching: set[int],
) -> None:
    serving = set(timeline.named(timeline.phases, "autograd").thread.tolist())
    for thread, spans in timeline.lines.items():
        left_out = Coverage.of(ours_in(timeline, thread), imports)
        own_stacks, lengths = line_times(timeline, thread, left_out, since)
        if thread in serving:
            # The line that called backward() only waits for this one.
            served, _ = callers(
                timeline, stacks, np.full(len(lengths), thread), spans.times
            )
            waiting = tl.look_up(timeline.lines, served, spans.times)
            is_awaited = (own_stacks != 0) & (served != thread)
            for stack, total, _ in sums(np.where(is_awaited, lengths, 0), waiting):
                account.wall[stack] -= total
        is_beside = launching and thread not in launching | serving
        for stack, total, _ in sums(lengths, own_stacks):
            account.wall[stack] += total
            if is_beside:
                account.beside[stack] += total
    held_up = timeline.held_up.take(timeline.held_up.start >= since)
    for stack, total, _ in sums(held_up.length, held_up.name):
        account.wall[stack] += total
    account.wall.pop(0, None)


def _blame(work: Work, waits: Waits) -> Iterator[tuple[int, ...]]:
    """Yield the waiting stack, the causing stack, the time and the count."""
    shares = share_waits(work, waits)
    return sums(
        shares.duration, waits.stack[shares.wait], causing_stacks(shares, work, waits)
    )


def account_of(
    timeline: Timeline, stacks: Stacks, since: int, *, without_imports: bool
) -> Account:
    """Divide the time from `since` to the timeline's end."""
    since = min(max(since, timeline.start), timeline.end)
    until = timeline.end
    imports = (
        timeline.named(timeline.overheads, "import") if without_imports else Table.of()
    )
    left_out = Coverage.of(timeline.pauses, imports)
    left_out_ns = int(left_out.within(since, until))
    with_callbacks = Coverage.of(left_out, timeline.callbacks)
    account = Account(
        span=until - since - left_out_ns,
        ours=int(with_callbacks.within(since, until)) - left_out_ns,
    )
    launching = set(np.unique(timeline.work.thread[timeline.launched_here]).tolist())
    _add_wall(account, timeline, stacks, since, imports, launching)
    if timeline.mode == tl.UNRECORDED:
        return account

    threads = [
        thread for thread in timeline.lines if thread in launching or not launching
    ]
    _add_budget(account, timeline, since, until, left_out, threads)
    waits = timeline.waits
    waits = replace(
        waits, start=np.maximum(waits.start, since), end=np.maximum(waits.end, since)
    )
    for waiter, cause, total, _ in _blame(timeline.work, waits):
        account.waited[waiter, cause] += total
    return account


def account_of_queue(timeline: Timeline, since: int, launched_from: int) -> Account:
    """Return the work that was still queued when the timeline ended, as if the host had
    waited for it there.
    """
    account = Account()
    work = timeline.work
    own = np.flatnonzero(
        (work.launched >= launched_from)
        & (work.launched < timeline.end)
        & (work.kind != tl.UNSEEN)
    )
    since = max(since, timeline.end)
    if len(own) and work.end[own].max() > since:
        last = own[np.argmax(work.end[own])]
        until = int(work.end[last])
        account.span = until - since
        _add_budget(account, timeline, since, until, Coverage.of(Table.of()), [])
        wait = Waits.of(start=[since], end=until, target=last, stack=0)
        for _, cause, total, _ in _blame(work, wait):
            account.queued[cause] += total
    return account
