"""Splits the time in the ranks' collectives into transfer and waiting for peers."""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec.structs import replace

from syncprof.profile import Profile, RankSummary


def peer_wait_s(profile: Profile) -> float | None:
    """Return a rank's time in collectives, transfer included."""
    if profile.collectives_s:
        return float(np.sum(profile.collectives_s))
    waits = [line.collective_wait_s for _, line in profile.all_lines()]
    measured = [wait for wait in waits if wait is not None]
    return sum(measured) if measured else None


class Collectives:
    """The last rank to join a collective waits for nobody, so the quickest time is the
    transfer.
    """

    def __init__(self) -> None:
        self._quickest: Any = None
        self._counts_differ = False
        self._has_subgroups = False

    def add(self, profile: Profile) -> None:
        lengths = np.array(profile.collectives_s)
        self._has_subgroups |= profile.has_subgroups
        if self._quickest is None:
            self._quickest = lengths
        elif len(lengths) == len(self._quickest):
            self._quickest = np.minimum(self._quickest, lengths)
        else:
            self._counts_differ = True

    @property
    def why_unmatched(self) -> str:
        if self._counts_differ:
            return (
                "the ranks ran different collectives, so their time includes transfer"
            )
        if self._has_subgroups and len(self._quickest):
            return "the ranks are in different process groups, so their collectives' time includes transfer"
        return ""

    def split(self, summary: RankSummary) -> RankSummary:
        if self.why_unmatched or not len(self._quickest):
            return summary
        transfer_s = float(self._quickest.sum())
        waiting_s = max((summary.peer_wait_s or 0) - transfer_s, 0)
        return replace(summary, transfer_s=transfer_s, peer_wait_s=waiting_s)
