"""Finds prefill and decode in the shapes of a model's inputs.

A decoding pass gets one new token, or without a cache, one more than the pass before.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities.call_tree import branch, is_under
from syncprof.analysis.activities.division import Kind, Rounds, commonest
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import Mask, Passes, Timeline

MIN_TOKENS = 2
MAX_THREADS = 1000  # whose last pass is remembered


class _LastPass(NamedTuple):
    end: int = 0
    length: int = 0
    is_decode: bool = False


def _of_the_language_model(passes: Passes) -> Passes:
    passes = passes.take(passes.sequence > 0)
    if passes.is_of_tokens.any():
        passes = passes.take(passes.is_of_tokens == 1)
    if not len(passes):
        return passes
    own = passes.take(passes.module == commonest(passes.module))
    # If it never gets a prompt, an encoder does.
    return own if (own.sequence > 1).any() else passes


def _decoding(passes: Passes, last: _LastPass) -> Mask:
    lengths = passes.sequence
    previous = np.append(last.length, lengths[:-1])
    goes_on = ((lengths == 1) & (previous > 1)) | (
        (lengths == previous + 1) & (previous > 0)
    )
    # A pass as long as the one before is of the same kind.
    rows = np.arange(1, len(passes) + 1)
    decided_by = np.maximum.accumulate(np.where(lengths == previous, 0, rows))
    return np.append(last.is_decode, goes_on)[decided_by]


def _call_start(
    timeline: Timeline, stacks: Stacks, thread: int, since: int, until: int
) -> int:
    """Return when the outermost call began that leads to the pass at `until`.

    That is generate(), or a function around it, whose set-up delays the first token.
    """
    if thread not in timeline.lines:
        return until
    times, values = timeline.lines[thread].between(since, until + 1)
    if not len(times):
        return until
    branches = (
        branch(stacks, values[-1], other) for other in np.unique(values).tolist()
    )
    longest = max(branches, key=len)
    if not longest:
        return until
    outside = np.flatnonzero(~is_under(stacks, values, longest[0]))
    return int(times[outside[-1] + 1])


class Generation:
    def __init__(self) -> None:
        self.holders: dict[Kind, int] = {}
        self._passes = 0
        self._tokens = 0
        self._last: dict[int, _LastPass] = {}  # by thread

    def _rounds_of(
        self,
        timeline: Timeline,
        stacks: Stacks,
        thread: int,
        passes: Passes,
        is_decode: Mask,
    ) -> Rounds:
        """A token takes from the end of one pass to the end of the next."""
        last = self._last.get(thread, _LastPass())
        starts = np.append(last.end or timeline.start, passes.end[:-1])
        for row in np.flatnonzero(~is_decode).tolist():
            starts[row] = _call_start(
                timeline, stacks, thread, starts[row], passes.start[row]
            )
        kinds = np.where(is_decode, Kind.DECODE, Kind.PREFILL)
        calling = tl.look_up(timeline.lines, passes.thread, passes.start)
        for kind, rows in tl.groups(kinds).items():
            self.holders[Kind(kind)] = commonest(calling[rows])
        return Rounds.of(start=starts, end=passes.end, kind=kinds, count=1)

    def rounds(self, timeline: Timeline, stacks: Stacks, ended: Passes) -> Rounds:
        """Return the prompts and the tokens, if the job generates."""
        passes = _of_the_language_model(ended)
        by_thread = {
            thread: passes.take(rows)
            for thread, rows in tl.groups(passes.thread).items()
        }
        decoding = {
            thread: _decoding(own, self._last.get(thread, _LastPass()))
            for thread, own in by_thread.items()
        }
        self._passes += len(passes)
        self._tokens += sum(int(each.sum()) for each in decoding.values())
        generates = self._tokens >= max(self._passes / 2, MIN_TOKENS)
        found = []
        for thread, own in by_thread.items():
            if generates:
                found.append(
                    self._rounds_of(timeline, stacks, thread, own, decoding[thread])
                )
            self._last.pop(thread, None)
            self._last[thread] = _LastPass(
                int(own.end[-1]), int(own.sequence[-1]), bool(decoding[thread][-1])
            )
        self._last = dict(list(self._last.items())[-MAX_THREADS:])
        return Rounds.concatenate(found)
