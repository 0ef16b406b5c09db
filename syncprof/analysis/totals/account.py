"""Divides a recorded span among the lines, with each wait on the lines that caused it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from syncprof.analysis.path import polling
from syncprof.analysis.path.pace import imports_in, last_queued
from syncprof.analysis.sums import Account
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.analysis.waits.attribution import causing_stacks, share_waits
from syncprof.analysis.waits.join import callers
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import NONE, Coverage, Table, Timeline, Waits, Work, sums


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
    imports = imports_in(timeline, without_imports=without_imports)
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

    polls = polling.by_line(timeline, polling.polls(timeline))
    waits = Waits.concatenate([timeline.waits, polls])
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
    last = last_queued(work, launched_from, timeline.end)
    since = max(since, timeline.end)
    if last != NONE and work.end[last] > since:
        until = int(work.end[last])
        account.span = until - since
        wait = Waits.of(start=[since], end=until, target=last, stack=0)
        for _, cause, total, _ in _blame(work, wait):
            account.queued[cause] += total
    return account
