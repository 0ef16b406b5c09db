"""How an activity's rounds differ: late ones from early ones, and slow ones from the
rest.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from syncprof.analysis.activities.bins import means_and_counts
from syncprof.analysis.rollup import Rollup
from syncprof.analysis.sums import ActivitySums
from syncprof.model.stacks import Location
from syncprof.profile import Growth, Share

MIN_ROUNDS = 20
PARTS = 5  # of the run, each of which must be slower than the last
MIN_GROWTH_PER_PART = 1.04
MIN_GROWTH = 1.3
MIN_GROWTH_NS = 200_000
END_SHARE = 0.03  # of the rounds, that stand for the first or the last
MAX_SLOW_LINES = 5
MIN_EXCESS_SHARE = 0.1


def _costs_per_round(
    sums: ActivitySums, groups: list[int | str], rollup: Rollup
) -> Counter[Location]:
    count = sum(sums.rounds_in.get(group, 0) for group in groups)
    costs = [
        (stack, time / count)
        for (group, stack), time in sums.costs_in.items()
        if group in groups
    ]
    return Counter(
        {line: time for line, time in rollup.spread(costs).own.items() if line}
    )


def _excess(
    sums: ActivitySums, groups: list[int | str], base: list[int | str], rollup: Rollup
) -> list[Share]:
    """Return the lines that take longer in some rounds than in others, the largest
    first.
    """
    excess = _costs_per_round(sums, groups, rollup) - _costs_per_round(
        sums, base, rollup
    )
    return [
        Share(line.scope.file, line.line, seconds)
        for line, seconds in excess.most_common(MAX_SLOW_LINES)
        if seconds >= MIN_EXCESS_SHARE * excess.total()
    ]


def slow_lines(sums: ActivitySums, rollup: Rollup) -> list[Share]:
    return _excess(sums, ["slow"], ["usual"], rollup)


def _growing_line(sums: ActivitySums, added_s: float, rollup: Rollup) -> Share | None:
    groups: list[int | str] = [
        *sorted(each for each in sums.rounds_in if isinstance(each, int))
    ]
    half = len(groups) // 2
    late = groups[-2:]
    early = groups[:half]
    lines = _excess(sums, late, early, rollup)
    if not lines or not early:
        return None
    # The groups are not the very first and last rounds, so only the line's share holds.
    share = lines[0].seconds / sum(line.seconds for line in lines)
    return Share(lines[0].file, lines[0].line, share * added_s)


def growth(sums: ActivitySums, rollup: Rollup) -> Growth | None:
    """Describe rounds that get steadily slower, unless their inputs get as much larger."""
    binned = sums.by_number
    means, counts = means_and_counts(binned)
    if sum(counts) < MIN_ROUNDS:
        return None
    positions = (np.cumsum(counts) - np.array(counts) / 2) / sum(counts)
    evenly = np.linspace(0, 1, 100)
    times = np.interp(evenly, positions, means)
    sizes = [binned.items[key] / binned.count[key] for key in sorted(binned.count)]
    items = np.median(np.interp(evenly, positions, sizes).reshape(PARTS, -1), axis=1)
    parts = np.median(times.reshape(PARTS, -1), axis=1)
    is_steady = (parts[1:] >= MIN_GROWTH_PER_PART * parts[:-1]).all()
    larger = max(items[-1] / items[0], 1) if items[0] else 1
    if not is_steady or parts[-1] < max(
        MIN_GROWTH * larger * parts[0], parts[0] + MIN_GROWTH_NS
    ):
        return None
    ends = round(END_SHARE * len(times))
    first_s = float(min(np.median(times[:ends]), parts[0])) / 1e9
    last_s = float(max(np.median(times[-ends:]), parts[-1])) / 1e9
    return Growth(first_s, last_s, _growing_line(sums, last_s - first_s, rollup))
