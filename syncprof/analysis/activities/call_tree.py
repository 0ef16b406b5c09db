"""Questions about where two stacks part, which is where two activities do."""

from __future__ import annotations

import re

import numpy as np

from syncprof.model import timeline as tl
from syncprof.model.stacks import Stacks
from syncprof.model.timeline import Ints, Mask


def ancestry(stacks: Stacks, stack: int) -> list[int]:
    """Return the stacks of its callers, outermost first, and then itself."""
    found = []
    while stack:
        found.append(stack)
        stack = stacks.parents[stack]
    return found[::-1]


def branch(stacks: Stacks, stack: int, other: int) -> list[int]:
    """Return the part of its ancestry that it does not share with the other."""
    shared = set(ancestry(stacks, other))
    return [each for each in ancestry(stacks, stack) if each not in shared]


def is_under(stacks: Stacks, values: Ints, holder: int) -> Mask:
    """Tell which stacks are the holder, or were called from it."""
    found = tl.map_distinct(lambda each: holder in ancestry(stacks, each), values)
    return found.astype(bool)


def in_branch(stacks: Stacks, values: Ints, stack: int, other: int) -> Mask:
    """Tell which stacks lie under the line at which `stack` parts from the other."""
    own = branch(stacks, stack, other)
    return is_under(stacks, values, own[0]) if own else np.zeros(len(values), bool)


def functions_called(stacks: Stacks, stack: int, other: int) -> list[str]:
    """Return the functions that `stack` is in and the other is not, outermost first."""
    lines = (stacks.leaves[each] for each in branch(stacks, stack, other)[1:])
    return [line.scope.name.rpartition(".")[2] for line in lines if line]


def best_matching(pattern: str, names: list[str]) -> str:
    """Return the outermost public name that matches, or else the innermost private one."""
    matches = [name for name in names if re.search(pattern, name, re.IGNORECASE)]
    public = [name for name in matches if not name.startswith("_")]
    return "".join(public[:1] or matches[-1:])
