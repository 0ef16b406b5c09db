"""Divides a span twice: by what the GPU was doing, and by the line that the time is owed to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from syncprof.analysis.constants import LAUNCH_GAP_NS
from syncprof.analysis.sums import Account
from syncprof.analysis.totals.measure import line_times, ours_in
from syncprof.analysis.waits.attribution import share_waits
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
    """The rows of the stream with the most launches."""
    return max(
        tl.groups(work.stream_keys).values(),
        key=len,
        default=np.zeros(0, np.int64),
    )


def caught_up(work: Work, times: Ints) -> Ints:
    """When the GPU had finished what was launched before each time, or the time itself if that is later."""
    order = np.argsort(work.launched, kind="stable")
    ends = np.concatenate([[0], np.maximum.accumulate(work.end[order])])
    before = np.searchsorted(work.launched[order], times)
    return np.where(before > 0, np.maximum(ends[before], times), times)


def _layers(timeline: Timeline) -> dict[str, Table]:
    """What can explain a moment, the best explanation first."""
    work, calls = timeline.work, timeline.calls
    is_copy, is_collective = (
        np.isin(work.kind, (tl.UPLOAD, tl.DOWNLOAD)),
        work.kind == tl.COLLECTIVE,
    )
    layers: dict[str, Table] = {"compute": work.take(~is_copy & ~is_collective)}
    layers |= {
        "communication": work.take(is_collective),
        "transfer": work.take(is_copy),
    }
    layers["gc"] = timeline.named(timeline.overheads, "gc")
    layers["compile"] = Table.concatenate(
        [timeline.named(timeline.overheads, name) for name in ("compile", "loading")]
    )
    # A loader in another thread runs beside the loop, and is no reason why the GPU has nothing to do.
    loading = timeline.named(timeline.phases, "data")
    layers["input"] = (
        loading.take(np.isin(loading.thread, work.thread))
        if (work.thread != NONE).any()
        else loading
    )
    layers["checkpoint"] = timeline.named(timeline.overheads, "checkpoint")
    launches = np.sort(calls.start[np.isin(calls.kind, (tl.LAUNCH, tl.COPY))])
    is_hurried = np.diff(launches) <= LAUNCH_GAP_NS
    layers["launch"] = Table(launches[:-1][is_hurried], launches[1:][is_hurried])
    return layers


def _add_budget(
    account: Account,
    timeline: Timeline,
    since: int,
    until: int,
    left_out: Coverage,
    threads: list[int],
) -> None:
    explained = left_out
    for key, layer in (
        *_layers(timeline).items(),
        ("host", Table(np.array([since]), np.array([until]))),
    ):
        if not len(layer):
            continue
        before, explained = explained, Coverage.of(explained, layer)
        account.budget[key] += int(
            explained.within(since, until) - before.within(since, until)
        )
        for thread in threads if key not in BUSY_KEYS else ():
            ours = timeline.callbacks.take(
                timeline.callbacks.thread == thread
            )  # which is no line's doing
            stack_of, unexplained = line_times(
                timeline, thread, Coverage.of(before, ours), since
            )
            rest = line_times(timeline, thread, Coverage.of(explained, ours), since)[1]
            for stack, total, _ in sums(unexplained - rest, stack_of):
                account.idle_at[stack, key] += total


def _blame(work: Work, waits: Waits) -> list[tuple[int, ...]]:
    shares = share_waits(work, waits)
    cause = np.where(
        shares.work != NONE,
        tl.pick(work.stack, shares.work, default=0),
        waits.stack[shares.wait],
    )
    return list(sums(shares.duration, waits.stack[shares.wait], cause))


def account_of(
    timeline: Timeline, stacks: Stacks, since: int, without_imports: bool
) -> Account:
    """From `since` to the timeline's end."""
    account, since = Account(), min(max(since, timeline.start), timeline.end)
    imports = timeline.named(timeline.overheads, "import" if without_imports else "")
    left_out = Coverage.of(timeline.pauses, imports)
    account.span = timeline.end - since - int(left_out.within(since, timeline.end))
    with_callbacks = Coverage.of(left_out, timeline.callbacks)
    account.ours = int(
        with_callbacks.within(since, timeline.end)
        - left_out.within(since, timeline.end)
    )
    launching = set(np.unique(timeline.work.thread[timeline.launched_here]).tolist())
    serving = set(timeline.named(timeline.phases, "autograd").thread.tolist())
    for thread, spans in timeline.lines.items():
        stack_of, lengths = line_times(
            timeline, thread, Coverage.of(ours_in(timeline, thread), imports), since
        )
        if thread in serving:  # the line that called backward() only waits for this one
            served, _ = callers(
                timeline, stacks, np.full(len(lengths), thread), spans.times
            )
            waiting = tl.look_up(timeline.lines, served, spans.times)
            for stack, total, _ in sums(
                lengths * (stack_of != 0) * (served != thread), waiting
            ):
                account.wall[stack] -= total
        is_beside = bool(launching) and thread not in launching | serving
        for stack, total, _ in sums(lengths, stack_of):
            account.wall[stack] += total
            account.beside[stack] += total * is_beside
    held_up = timeline.held_up.take(timeline.held_up.start >= since)
    for stack, total, _ in sums(held_up.length, held_up.name):
        account.wall[stack] += total
    account.wall.pop(0, None)
    if timeline.mode != tl.UNRECORDED:
        threads = [
            thread for thread in timeline.lines if thread in launching or not launching
        ]
        _add_budget(account, timeline, since, timeline.end, left_out, threads)
        waits = timeline.waits
        waits = replace(
            waits,
            start=np.maximum(waits.start, since),
            end=np.maximum(waits.end, since),
        )
        for waiter, cause, total, _ in _blame(timeline.work, waits):
            account.waited[waiter, cause] += total
    return account


def account_of_queue(timeline: Timeline, since: int, launched_from: int) -> Account:
    """The work that was still queued when the timeline ended, as if the host had waited for it there."""
    account, work = Account(), timeline.work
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
        for _, cause, total, _ in _blame(
            work, Waits.of(start=[since], end=until, target=last, stack=0)
        ):
            account.queued[cause] += total
    return account
