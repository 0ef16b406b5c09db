"""Takes out of a session's records what other threads and tasks ran for other blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from syncprof.ipc.messages import BlockOwner
from syncprof.ipc.settings import SessionSettings
from syncprof.model import timeline as tl
from syncprof.model.timeline import Ints, Mask, Ranges, Spans, Timeline

R = TypeVar("R", bound=Ranges)


class OwnerTree:
    """Which block is inside which. runtime/owners.py explains the numbers."""

    def __init__(self) -> None:
        self._outer = [0]
        self._is_in_report = [False]  # of some block that is no gate

    def add(self, owner: BlockOwner) -> None:
        """Add an owner.

        Numbers come in order. One is repeated if the program was interrupted.
        """
        is_in_report = self._is_in_report[owner.outer] or not owner.is_gate
        self._outer[owner.number :] = [owner.outer]
        self._is_in_report[owner.number :] = [is_in_report]

    def covered_by(self, settings: SessionSettings) -> Mask:
        """Tell for each owner whether what it ran counts in the session."""
        if not settings.owner:
            is_left_out = np.array(self._is_in_report) & settings.leaves_out_blocks
            return ~is_left_out
        covered: list[bool] = []
        for number, outer in enumerate(self._outer):
            covered.append(number == settings.owner or (outer > 0 and covered[outer]))
        return np.array(covered)


class OwnerFilter:
    def __init__(self, covered: Mask, node_owners: Ints, *, is_block: bool) -> None:
        self._covered = covered
        self._is_block = is_block
        self._is_foreign_node = ~self.covers(node_owners)
        self._is_foreign_node[0] = False  # outside profiled code, the owner is unknown

    def covers(self, owners: Ints) -> Mask:
        # An owner that has not been described yet is newer than the session.
        covered = np.append(self._covered, self._covered[0])
        return covered[np.minimum(owners, len(self._covered))]

    def _is_foreign(self, nodes: Ints) -> Mask:
        is_known = nodes < len(self._is_foreign_node)
        return self._is_foreign_node[np.where(is_known, nodes, 0)]

    def apply(self, timeline: Timeline) -> Timeline:
        """Return the timeline as the session sees it.

        The others' GPU work stays, as work without a launch, since it explains waits.
        """
        nodes = timeline.nodes
        pauses = timeline.pauses
        # Time is left out only if all that the session covers stood still.
        stood_still = (
            self.covers(pauses.owner) if self._is_block else pauses.others_go_on != 1
        )
        timeline = replace(timeline, nodes={}, pauses=pauses.take(stood_still))
        if self._covered.all():
            return timeline

        def is_foreign(threads: Ints, times: Ints) -> Mask:
            return self._is_foreign(tl.look_up(nodes, threads, times))

        def own(table: R) -> R:
            return table.take(~is_foreign(table.thread, table.start))

        lines = {}
        for thread, (times, stacks) in timeline.lines.items():
            own_stacks = np.where(self._is_foreign(nodes[thread].at(times)), 0, stacks)
            if own_stacks.any():
                lines[thread] = Spans(times, own_stacks)

        work = timeline.work.take(np.arange(len(timeline.work)))
        is_others = is_foreign(work.thread, work.launched)
        work.kind[is_others] = tl.UNSEEN
        work.stack[is_others] = 0

        waits = timeline.waits
        calls = timeline.calls
        lost = timeline.lost
        joins = timeline.thread_waits
        passes = timeline.passes
        return replace(
            timeline,
            lines=lines,
            tracing={
                thread: costs
                for thread, costs in timeline.tracing.items()
                if thread in lines
            },
            thread_waits=joins.take(~is_foreign(joins.thread, joins.start)),
            passes=passes.take(~is_foreign(passes.thread, passes.start)),
            tasks=own(timeline.tasks),
            work=work,
            waits=waits.take(~is_foreign(waits.thread, waits.called)),
            calls=calls.take(~is_foreign(calls.thread, calls.start)),
            lost=lost.take(~is_foreign(lost.thread, lost.start)),
            ranges=own(timeline.ranges),
            phases=own(timeline.phases),
            overheads=own(timeline.overheads),
            operators=own(timeline.operators),
            bounds=own(timeline.bounds),
            held_up=own(timeline.held_up),
        )
