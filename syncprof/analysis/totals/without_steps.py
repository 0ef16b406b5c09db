"""Finds the loop of a job that has no believable steps, by what it launches."""

from __future__ import annotations

import numpy as np

from syncprof.model import timeline as tl
from syncprof.model.timeline import Mask, Timeline, Work

REPEATS = 3
# Of the kernels' time, how much may come before an upload or a cold call in start-up.
EARLY_SHARE = 0.02
COLD_SHARE = 0.6
ONCE_TIMES = 3  # early uploads that take this many times the later ones do not recur


def repeated_work(timeline: Timeline) -> Mask:
    """Return the work of stacks that launch on several separate visits."""
    work = timeline.work
    visit = np.zeros(len(work), np.int64)
    for thread, rows in tl.groups(work.thread).items():
        if thread in timeline.lines:
            times = timeline.lines[thread].times
            visit[rows] = np.searchsorted(times, work.launched[rows], side="right")
    stacks_of_visits = np.unique(work.stack << 32 | visit) >> 32
    stacks, visits = np.unique(stacks_of_visits, return_counts=True)
    return np.isin(work.stack, stacks[(visits >= REPEATS) & (stacks != 0)])


def _launch_at_share(kernels: Work, share: float) -> int:
    """Return when that share of the kernels' time has been launched."""
    kernels = kernels.take(np.argsort(kernels.launched, kind="stable"))
    done = np.cumsum(kernels.length)
    return int(kernels.launched[np.searchsorted(done, share * done[-1])])


def start_up(timeline: Timeline) -> Mask:
    """Return the work up to the last thing that happens once, near the start.

    That is a cold call, or the upload of weights.
    """
    work = timeline.work
    kernels = work.take(work.kind == tl.KERNEL)
    if not len(kernels):
        return np.zeros(len(work), bool)
    ends = timeline.named(timeline.overheads, "cold").end
    ends = ends[ends <= _launch_at_share(kernels, COLD_SHARE)]
    uploads = work.take(work.kind == tl.UPLOAD)
    is_early = uploads.launched < _launch_at_share(kernels, EARLY_SHARE)
    if uploads.length[is_early].sum() > ONCE_TIMES * uploads.length[~is_early].sum():
        ends = np.append(ends, uploads.launched[is_early] + 1)
    return work.launched < ends.max(initial=timeline.start)


def end_of(timeline: Timeline, work: Work) -> int:
    """Return when the CPU is done with that work.

    The first wait for it belongs to it.
    """
    last_launch = int(work.launched.max())
    waits = timeline.waits
    closing = waits.returned[
        (waits.called >= last_launch) & (waits.start < work.end.max())
    ]
    end = int(closing.min()) if len(closing) else last_launch + 1
    return min(end, timeline.end)
