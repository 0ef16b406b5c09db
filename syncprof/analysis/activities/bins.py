"""Bins that keep a number's leading bits, so that a million rounds need few of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from syncprof.analysis.sums import Binned
from syncprof.model.timeline import Ints, sums

FINE_BITS = 8  # a bin is less than 1% wide
COARSE_BITS = 2


def bin_of(values: Ints, bits: int = FINE_BITS) -> Ints:
    """Return the least value of each one's bin."""
    _, lengths = np.frexp(values)
    dropped = np.maximum(lengths - bits, 0)
    return values >> dropped << dropped


def add_rounds(
    into: Binned, bins: Ints, counts: Ints, times: Ints, items: Ints
) -> None:
    for table, values in (
        (into.count, counts),
        (into.time, times),
        (into.items, items),
    ):
        for key, total, _ in sums(values, bins):
            table[key] += total


def means_and_counts(binned: Binned) -> tuple[list[float], list[float]]:
    """Return each bin's mean time and its number of rounds, in the order of the bins."""
    keys = sorted(binned.count)
    counts = [binned.count[key] for key in keys]
    return [binned.time[key] / binned.count[key] for key in keys], counts


def percentiles(by_length: Binned, wanted: Sequence[float]) -> list[float]:
    """Interpolate between neighbouring rounds, as numpy.percentile does."""
    means, counts = means_and_counts(by_length)
    lasts = np.cumsum(counts) - 1
    firsts = lasts - counts + 1
    ranks = np.stack([firsts, lasts], axis=1).ravel()
    positions = np.array(wanted) / 100 * lasts[-1]
    return np.interp(positions, ranks, np.repeat(means, 2)).tolist()
