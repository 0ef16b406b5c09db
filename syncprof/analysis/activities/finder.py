"""Divides each timeline into activities, by what the job has been seen to do."""

from __future__ import annotations

import copy

import numpy as np

from syncprof.analysis.activities.division import (
    Division,
    Inputs,
    Kind,
    Rounds,
    all_of,
    commonest,
    overlaid,
    without_repeats,
)
from syncprof.analysis.activities.generation import Generation
from syncprof.analysis.activities.serving import Serving, SourceOf
from syncprof.analysis.activities.training import Training
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import Passes, Spans, Table, Timeline

KEPT_SEGMENTS = 500  # for the work that is still queued when a timeline ends
# A round of each of these is one unbroken stretch of it.
_UNBROKEN = Kind.EVALUATION, Kind.ROLLOUT, Kind.CHECKPOINT, Kind.IDLE, Kind.OTHER
# The rounds of each of these are the job's steps.
_IN_STEPS = Kind.TRAIN, Kind.INFERENCE, Kind.OTHER


def _first_module(passes: Passes) -> Passes:
    """Return the passes of the module that gets the job's input.

    A loss function or a later layer is called as often, but comes after it.
    """
    modules, firsts, counts = np.unique(
        passes.module, return_index=True, return_counts=True
    )
    is_regular = 4 * counts >= counts.max()
    first = modules[is_regular][np.argmin(firsts[is_regular])]
    return passes.take(passes.module == first)


def _inputs(passes: Passes, kinds: Spans) -> Inputs:
    passes = passes.take(passes.batch > 0)
    found = []
    for kind, rows in tl.groups(kinds.at(passes.end - 1)).items():
        own = _first_module(passes.take(rows))
        # Without a cache, decoding gets the whole prefix and still makes one token.
        is_decode = kind == Kind.DECODE
        found.append(
            Inputs.of(
                start=own.start,
                end=own.end,
                kind=kind,
                items=own.batch if is_decode else own.items,
                is_of_tokens=1 if is_decode else own.is_of_tokens,
            )
        )
    return Inputs.concatenate(found)


class ActivityFinder:
    def __init__(self, stacks: Stacks, source_of: SourceOf) -> None:
        self._stacks = stacks
        self._training = Training()
        self._serving = Serving(source_of)
        self._generation = Generation()
        self._usual = Kind.OTHER
        self._holder = 0  # of a job that does one thing
        self._earlier = Spans(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def copy(self) -> ActivityFinder:
        duplicate = copy.copy(self)
        duplicate._training = copy.deepcopy(self._training)
        duplicate._generation = copy.deepcopy(self._generation)
        duplicate._serving = copy.copy(self._serving)
        return duplicate

    def _divide_inference(
        self, timeline: Timeline, passes: Passes
    ) -> tuple[Spans, Rounds]:
        served = self._serving.divide(timeline, self._stacks)
        tokens = self._generation.rounds(timeline, self._stacks, passes)
        if served:
            self._usual = Kind.REQUEST
        elif len(tokens):
            self._usual = Kind.DECODE
        elif len(passes):
            self._usual = Kind.INFERENCE
            calling = tl.look_up(timeline.lines, passes.thread, passes.start)
            self._holder = commonest(calling)

        rounds = [tokens]
        if served:
            kinds = served.kinds
            requests = served.requests
            rounds.append(
                Rounds.of(
                    start=requests.start, end=requests.end, kind=Kind.REQUEST, count=1
                )
            )
        else:
            rest = Kind.INFERENCE if self._usual is Kind.INFERENCE else Kind.OTHER
            kinds = all_of(rest, timeline.start)
        for kind in map(Kind, np.unique(tokens.kind)[::-1]):
            kinds = overlaid(
                kinds, tokens.take(tokens.kind == kind), kind, timeline.end
            )
        if served and len(tokens):
            # A streaming request may wait between its tokens.
            segments = Table(
                served.kinds.times, np.append(served.kinds.times[1:], timeline.end)
            )
            idle = segments.take(served.kinds.values == Kind.IDLE)
            kinds = overlaid(kinds, idle, Kind.IDLE, timeline.end)
        return kinds, Rounds.concatenate(rounds)

    def _after_earlier(self, kinds: Spans) -> Spans:
        """Put the last timelines' kinds before these, and keep the end for the next."""
        is_earlier = self._earlier.times < kinds.times[0]
        joined = without_repeats(
            np.concatenate([self._earlier.times[is_earlier], kinds.times]),
            np.concatenate([self._earlier.values[is_earlier], kinds.values]),
        )
        self._earlier = Spans(
            joined.times[-KEPT_SEGMENTS:], joined.values[-KEPT_SEGMENTS:]
        )
        return joined

    def _unbroken_rounds(self, kinds: Spans, start: int) -> Rounds:
        times, values = kinds
        ended = Rounds.of(start=times[:-1], end=times[1:], kind=values[:-1], count=1)
        is_round = np.isin(ended.kind, _UNBROKEN) & (ended.kind != self._usual)
        return ended.take(is_round & (ended.end >= start))

    def divide(
        self,
        timeline: Timeline,
        steps: tl.Steps,
        step_count: int,
        *,
        has_marked_steps: bool,
    ) -> Division:
        """`steps` are those that end in the timeline, each from the end of the last."""
        passes = timeline.passes.take(timeline.passes.end <= timeline.end)
        passes = passes.take(np.argsort(passes.end, kind="stable"))
        kinds = self._training.divide(
            timeline, self._stacks, step_count, has_marked_steps=has_marked_steps
        )
        if kinds is None:
            kinds, rounds = self._divide_inference(timeline, passes)
        else:
            self._usual = Kind.TRAIN
            rounds = Rounds.of()
        kinds = self._after_earlier(kinds)

        found = [rounds, self._unbroken_rounds(kinds, timeline.start)]
        if self._usual in _IN_STEPS:
            found.append(
                Rounds.of(
                    start=steps.start,
                    end=steps.end,
                    kind=self._usual,
                    count=steps.count,
                )
            )
        holders = {
            Kind.INFERENCE: self._holder,
            Kind.REQUEST: self._serving.holder,
            **self._generation.holders,
            **self._training.holders,
        }
        return Division(
            kinds,
            self._usual,
            Rounds.concatenate(found),
            _inputs(passes, kinds),
            holders,
        )

    def for_the_path(self, timeline: Timeline, division: Division) -> Timeline:
        if division.usual is not Kind.REQUEST:
            return timeline
        resting = division.coverage([Kind.IDLE, Kind.OTHER], timeline.end)
        in_requests = resting.gaps(timeline.start, timeline.end)
        return self._serving.for_the_path(timeline, self._stacks, in_requests)
