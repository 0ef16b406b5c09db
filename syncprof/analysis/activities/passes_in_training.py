"""Decides what a training job's passes without gradients are for.

A teacher's or a target network's pass comes once in each step, and is part of it. An
evaluation or a rollout calls one module many times in a row, or comes in few steps.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from syncprof.analysis.activities.call_tree import best_matching, functions_called
from syncprof.analysis.activities.division import Kind
from syncprof.model.stacks import Stacks

# What people call the functions that do each.
NAMES = {
    Kind.EVALUATION: r"eval|valid|(\b|_)(val|test)(\b|_)",
    Kind.ROLLOUT: r"rollout|collect|episode|trajector|experience",
    Kind.CHECKPOINT: r"save|checkpoint",
}
MOST_STEPS = 0.75
MIN_CALLS_IN_A_ROW = 5
CHECKPOINTING = -2  # in place of a module


class Caller(NamedTuple):
    stack: int
    module: int


@dataclass
class Habits:
    """How one line calls one module."""

    calls: int = 0
    series: int = 0  # of calls with no training between them
    last_series: int = -1
    batch: int = 0
    is_in_eval_mode: bool = False
    reads_a_loader: bool = False
    came_before_training: bool = False


class PassesInTraining:
    def __init__(self) -> None:
        self.habits: dict[Caller, Habits] = defaultdict(Habits)
        self.steps = 0
        self.training_stack = 0
        self.training_batch = 0

    def _named_kind(self, caller: Caller, stacks: Stacks) -> Kind | None:
        functions = functions_called(stacks, caller.stack, self.training_stack)
        for kind in (Kind.EVALUATION, Kind.ROLLOUT):
            if best_matching(NAMES[kind], functions):
                return kind
        return None

    def _gathers_experience(self, habits: Habits) -> bool:
        if habits.is_in_eval_mode or habits.reads_a_loader:
            return False
        return habits.came_before_training or habits.batch < self.training_batch

    def kind_of(
        self, caller: Caller, stacks: Stacks, *, has_marked_steps: bool
    ) -> Kind:
        """`has_marked_steps` says that the program itself tells what a step holds."""
        habits = self.habits[caller]
        is_in_most_steps = habits.series >= max(MOST_STEPS * self.steps, 2)
        if caller.module == CHECKPOINTING:
            return Kind.TRAIN if is_in_most_steps else Kind.CHECKPOINT
        if is_in_most_steps and has_marked_steps:
            return Kind.TRAIN
        named = self._named_kind(caller, stacks)
        is_repeated = habits.calls >= MIN_CALLS_IN_A_ROW * habits.series
        if named is Kind.EVALUATION and habits.is_in_eval_mode:
            return named
        if is_in_most_steps and not is_repeated:
            return Kind.TRAIN
        if named:
            return named
        return Kind.ROLLOUT if self._gathers_experience(habits) else Kind.EVALUATION
