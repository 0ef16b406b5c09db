"""Divides a training job into training, evaluation, rollouts and checkpoints.

Backward passes, optimizer steps, forward passes and saves are anchors, each of one
kind. The time between two anchors of different kinds is cut where the lines change.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities.call_tree import in_branch
from syncprof.analysis.activities.division import (
    Kind,
    all_of,
    commonest,
    without_repeats,
)
from syncprof.analysis.activities.passes_in_training import (
    CHECKPOINTING,
    Caller,
    PassesInTraining,
)
from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import NONE, Coverage, Ints, Mask, Spans, Table, Timeline

MIN_OTHER_NS = 1_000_000  # less between two activities is no activity of its own


@dataclass
class _Anchors(Table):
    stack: Ints
    module: Ints  # NONE where it is certainly training
    batch: Ints
    is_in_eval_mode: Ints


class _Side(NamedTuple):
    """The anchor at one end of a gap."""

    kind: int
    stack: int


def training_phases(timeline: Timeline) -> tl.Phases:
    phases = timeline.phases
    return tl.Phases.concatenate(
        [timeline.named(phases, name) for name in ("backward", "optimizer")]
    )


def _anchors(timeline: Timeline, thread: int) -> _Anchors:
    """Return those of one thread, in their order."""
    phases = training_phases(timeline)
    phases = phases.take(phases.thread == thread)
    passes = timeline.passes.take(timeline.passes.thread == thread)
    may_be_apart = (passes.lacks_gradients == 1) | (passes.is_in_eval_mode == 1)
    saves = timeline.named(timeline.overheads, "checkpoint")
    # A dataset may read its samples with torch.load().
    loading = Coverage.of(timeline.named(timeline.phases, "data"))
    saves = saves.take((saves.thread == thread) & ~loading.holds(saves.start))
    anchors = _Anchors.concatenate(
        [
            _Anchors.of(start=phases.start, end=phases.end),
            _Anchors.of(start=saves.start, end=saves.end, module=CHECKPOINTING),
            _Anchors.of(
                start=passes.start,
                end=passes.end,
                module=np.where(may_be_apart, passes.module, NONE),
                batch=passes.batch,
                is_in_eval_mode=passes.is_in_eval_mode,
            ),
        ]
    )
    anchors = anchors.take(np.argsort(anchors.start, kind="stable"))
    anchors.start, anchors.end = timeline.clipped_times(anchors)
    anchors.end = np.maximum.accumulate(anchors.end)
    threads = np.full(len(anchors), thread)
    anchors.stack = tl.look_up(timeline.lines, threads, anchors.start)
    return anchors


class Training:
    def __init__(self) -> None:
        self.has_begun = False
        self.holders: dict[Kind, int] = {}
        self._thread = NONE
        self._passes = PassesInTraining()
        self._training_anchors = 0
        self._last = _Side(Kind.TRAIN, 0)
        # The stacks that ran between two anchors of one kind.
        self._usual_stacks: dict[int, set[int]] = defaultdict(set)

    def _learn(self, timeline: Timeline, anchors: _Anchors) -> None:
        is_training = anchors.module == NONE
        series = self._training_anchors + np.cumsum(is_training)
        self._training_anchors += int(is_training.sum())
        if is_training.any():
            self._passes.training_stack = int(anchors.stack[is_training][-1])
            batch = int(anchors.batch[is_training].max())
            self._passes.training_batch = max(self._passes.training_batch, batch)
        loading = Coverage.of(timeline.named(timeline.phases, "data"))
        previous_ends = np.append(timeline.start, anchors.end[:-1])
        follows_loader = loading.within(previous_ends, anchors.start) > 0
        for caller, rows in self._callers(anchors).items():
            habits = self._passes.habits[caller]
            habits.calls += len(rows)
            habits.series += int(
                np.count_nonzero(np.diff(series[rows], prepend=habits.last_series))
            )
            habits.last_series = int(series[rows[-1]])
            habits.batch = int(anchors.batch[rows[-1]])
            habits.is_in_eval_mode = bool(anchors.is_in_eval_mode[rows[-1]] == 1)
            habits.reads_a_loader |= bool(follows_loader[rows].mean() > 0.5)
            habits.came_before_training |= not series[rows[0]]

    def _callers(self, anchors: _Anchors) -> dict[Caller, Ints]:
        """Return the rows of the anchors that may be no training."""
        rows = np.flatnonzero(anchors.module != NONE)
        modules = anchors.module[rows] - CHECKPOINTING  # so that none is negative
        return {
            Caller(stack, module + CHECKPOINTING): rows[own]
            for (stack, module), own in tl.pair_groups(anchors.stack[rows], modules)
        }

    def _kinds(
        self, anchors: _Anchors, stacks: Stacks, *, has_marked_steps: bool
    ) -> Ints:
        kinds = np.full(len(anchors), Kind.TRAIN, np.int64)
        for caller, rows in self._callers(anchors).items():
            kinds[rows] = self._passes.kind_of(
                caller, stacks, has_marked_steps=has_marked_steps
            )
        for kind, rows in tl.groups(kinds).items():
            self.holders[Kind(kind)] = commonest(anchors.stack[rows])
        self.holders[Kind.TRAIN] = self._passes.training_stack
        return kinds

    def _note_usual_stacks(self, lines: Spans, anchors: _Anchors, kinds: Ints) -> None:
        following = np.searchsorted(anchors.start, lines.times, side="right")
        is_inside = (following > 0) & (following < len(anchors))
        following = following[is_inside]
        is_between_equals = kinds[following - 1] == kinds[following]
        stacks = lines.values[is_inside][is_between_equals]
        for kind, rows in tl.groups(kinds[following][is_between_equals]).items():
            self._usual_stacks[kind].update(np.unique(stacks[rows]).tolist())

    def _belongs(self, values: Ints, side: _Side, other: _Side, stacks: Stacks) -> Mask:
        is_usual = np.isin(values, list(self._usual_stacks[side.kind]))
        return is_usual | in_branch(stacks, values, side.stack, other.stack)

    def _cut(
        self, gap: Spans, end: int, before: _Side, after: _Side, stacks: Stacks
    ) -> tuple[int, int, int]:
        """Return when the first activity ends, when the second begins, and how long
        lines of neither run in between.
        """
        of_first = self._belongs(gap.values, before, after, stacks)
        of_second = self._belongs(gap.values, after, before, stacks)
        edges = np.append(gap.times, end)
        second = np.flatnonzero(of_second & ~of_first).min(initial=len(of_second))
        first = np.flatnonzero((of_first & ~of_second)[:second]).max(initial=-1) + 1
        unknown = np.diff(edges)[first:second][~(of_first | of_second)[first:second]]
        return int(edges[first]), int(edges[second]), int(unknown.sum())

    def _spans(
        self, timeline: Timeline, anchors: _Anchors, kinds: Ints, stacks: Stacks
    ) -> Spans:
        lines = timeline.lines.get(self._thread) or all_of(Kind.OTHER, timeline.start)
        self._note_usual_stacks(lines, anchors, kinds)
        # Training is taken to go on after the timeline.
        side_kinds = np.concatenate([[self._last.kind], kinds, [Kind.TRAIN]])
        side_stacks = [
            self._last.stack,
            *anchors.stack.tolist(),
            self._passes.training_stack,
        ]
        starts = np.append(timeline.start, anchors.end)
        ends = np.maximum(np.append(anchors.start, timeline.end), starts)
        changes = [(timeline.start, self._last.kind)]
        for row in np.flatnonzero(np.diff(side_kinds)).tolist():
            before = _Side(int(side_kinds[row]), side_stacks[row])
            after = _Side(int(side_kinds[row + 1]), side_stacks[row + 1])
            times, values = lines.between(starts[row], ends[row])
            gap = Spans(np.maximum(times, starts[row]), values)
            ended, began, unknown_ns = self._cut(gap, ends[row], before, after, stacks)
            between = after.kind if before.kind == Kind.TRAIN else before.kind
            if unknown_ns >= MIN_OTHER_NS or (unknown_ns and row == len(anchors)):
                between = Kind.OTHER
            changes += [(ended, between), (began, after.kind)]
        times, values = np.array(changes, np.int64).T
        is_inside = times < timeline.end
        return without_repeats(times[is_inside], values[is_inside])

    def divide(
        self, timeline: Timeline, stacks: Stacks, steps: int, *, has_marked_steps: bool
    ) -> Spans | None:
        """Return the kind at each moment, or None if nothing has been trained yet.

        `steps` is how many the job has made so far.
        """
        phases = training_phases(timeline)
        if len(phases):
            self.has_begun = True
            self._thread = commonest(phases.thread)
        thread = self._thread if self.has_begun else timeline.main_thread
        anchors = _anchors(timeline, thread)
        self._passes.steps = steps
        self._learn(timeline, anchors)
        if not self.has_begun:
            return None
        kinds = self._kinds(anchors, stacks, has_marked_steps=has_marked_steps)
        if self._last.kind == Kind.TRAIN and (kinds == Kind.TRAIN).all():
            spans = all_of(Kind.TRAIN, timeline.start)
        else:
            spans = self._spans(timeline, anchors, kinds, stacks)
        self._last = _Side(Kind.TRAIN, self._passes.training_stack)
        if len(anchors) and spans.values[-1] == kinds[-1]:
            self._last = _Side(int(kinds[-1]), int(anchors.stack[-1]))
        elif spans.values[-1] not in (Kind.TRAIN, Kind.OTHER):
            kind = Kind(spans.values[-1])
            self._last = _Side(kind, self.holders[kind])
        return spans
