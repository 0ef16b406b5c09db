"""What a timeline is divided into: one activity at each moment, and their rounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from syncprof.model import timeline as tl
from syncprof.model.timeline import Coverage, Ints, Spans, Table


class Kind(IntEnum):
    """In lower case, these are the kinds in a profile."""

    OTHER = 0
    TRAIN = 1
    EVALUATION = 2
    ROLLOUT = 3
    CHECKPOINT = 4
    REQUEST = 5
    PREFILL = 6
    DECODE = 7
    INFERENCE = 8
    IDLE = 9


@dataclass
class Rounds(Table):
    """Each time that an activity ran: a step, an evaluation, a request or a token.

    A round belongs to the timeline in which it ends, and may begin before that.
    """

    kind: Ints
    count: Ints  # very short steps come several to a row


@dataclass
class Inputs(Table):
    """The passes whose inputs are the job's items."""

    kind: Ints
    items: Ints
    is_of_tokens: Ints


class Division(NamedTuple):
    kinds: Spans  # it reaches back before the timeline, as queued work does
    usual: Kind  # that of the job's steps
    rounds: Rounds
    inputs: Inputs
    holders: dict[Kind, int]  # a stack in which each was seen

    @property
    def inputs_of_steps(self) -> Inputs:
        """Those of the job's steps, without what it does between them."""
        is_between = np.isin(self.inputs.kind, (Kind.EVALUATION, Kind.ROLLOUT))
        return self.inputs.take(~is_between)

    def segments(self, end: int) -> Rounds:
        times, kinds = self.kinds
        return Rounds.of(
            start=times, end=np.append(times[1:], end), kind=kinds, count=1
        )

    def coverage(self, kinds: Iterable[int], end: int) -> Coverage:
        segments = self.segments(end)
        return Coverage.of(segments.take(np.isin(segments.kind, list(kinds))))


def without_repeats(times: Ints, kinds: Ints) -> Spans:
    """Drop the spans that have no length, and join neighbours of one kind."""
    has_length = np.append(np.diff(times) > 0, True)
    times = times[has_length]
    kinds = kinds[has_length]
    is_new = np.diff(kinds, prepend=tl.NONE) != 0
    return Spans(times[is_new], kinds[is_new])


def overlaid(kinds: Spans, stretches: Table, kind: Kind, end: int) -> Spans:
    """Give those stretches to a kind."""
    coverage = Coverage.of(stretches)
    edges = np.concatenate([kinds.times, coverage.starts, coverage.ends])
    times = tl.distinct_times(edges[(edges >= kinds.times[0]) & (edges < end)])
    return without_repeats(
        times, np.where(coverage.holds(times), kind, kinds.at(times))
    )


def all_of(kind: Kind, start: int) -> Spans:
    return Spans(np.array([start]), np.array([kind]))


def commonest(values: Ints) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[np.argmax(counts)])
