"""Ties the work of CUDA graphs to the calls that replayed them."""

from __future__ import annotations

import numpy as np

from syncprof.analysis.waits.streams import rows_by_correlation
from syncprof.model import timeline as tl
from syncprof.model.timeline import NONE, Calls, Ints, Mask, Names, Work


def is_replayed(calls: Calls, call_rows: Ints, names: Names) -> Mask:
    """Tell for each piece of work whether its call is a graph's launch."""
    return names.matching("GraphLaunch")[tl.pick(calls.name, call_rows)]


def repair_correlations(work: Work, calls: Calls, names: Names) -> None:
    """Match replays with launches by their order, if the records do not agree.

    Before CUDA 13.1 Update 1, they agree only in a process's first recording.
    """
    in_graphs = np.flatnonzero(work.node > 0)
    launches = calls.take(names.matching("GraphLaunch")[calls.name])
    if not len(in_graphs) or not len(launches):
        return
    # Work that was launched before the calls begin has none.
    in_graphs = in_graphs[work.start[in_graphs] >= launches.start[0]]
    correlations = work.correlation[in_graphs]
    is_matched = rows_by_correlation(launches, correlations) != NONE
    if (is_matched | (correlations < calls.correlation.min())).all():
        return
    replays = [in_graphs[rows] for rows in tl.groups(correlations).values()]
    launch = len(launches)
    for rows in sorted(replays, key=lambda rows: -work.start[rows].min()):
        launched = int(
            np.searchsorted(launches.start, work.start[rows].min(), side="right")
        )
        launch = max(min(launch, launched) - 1, 0)
        work.correlation[rows] = launches.correlation[launch]
