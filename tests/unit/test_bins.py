"""Percentiles of any number of rounds come from a few bins."""

import numpy as np
import pytest

from syncprof.analysis.activities.bins import add_rounds, bin_of, percentiles
from syncprof.analysis.sums import Binned


@pytest.mark.parametrize("count", [1, 7, 100, 1_000_000])
def test_percentiles_are_within_one_percent(count):
    times = np.random.default_rng(count).lognormal(15, 1, count).astype(np.int64)
    ones = np.ones(count, np.int64)
    binned = Binned()
    add_rounds(binned, bin_of(times), ones, times, ones)
    wanted = [25, 50, 95, 99]
    assert percentiles(binned, wanted) == pytest.approx(
        np.percentile(times, wanted), rel=0.01
    )
    assert len(binned.count) < 2000
