"""One session as the collector knows it: when it recorded, its exact counters, and its
totals.
"""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from syncprof.analysis.rollup import Context
from syncprof.analysis.sums import Counters
from syncprof.analysis.totals.accumulator import Accumulator, Series
from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.owner_filter import OwnerFilter
from syncprof.collector.ingest.step_log import StepLog, StepRows
from syncprof.ipc import layout, messages
from syncprof.ipc.settings import Role, SessionSettings
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Scope
from syncprof.model.steps import FIRST_CALL_KEY, StepChoice, source_of
from syncprof.model.timeline import (
    Calls,
    Ints,
    Ranges,
    Steps,
    Timeline,
    Waits,
    Work,
    sums,
)

KEPT_ROWS = 150_000  # of timelines, for the trace export and the excerpt
MAX_TIMELINES = 200
FOREVER = 2**62
# What ran before the selection narrowed is shown if it took this many times as long as
# the rest.
# Lines that ran once need far more, since they are usually set-up.
REPEATED_FACTOR = 3
ONCE_FACTOR = 100
MIN_EARLIER_NS = 50_000_000


@dataclass
class Span:
    start: int
    end: int = FOREVER


def _size(timeline: Timeline) -> int:
    return (
        len(timeline.calls)
        + len(timeline.work)
        + sum(len(spans.times) for spans in timeline.lines.values())
    )


def _padded_sum(first: Ints, second: Ints) -> Ints:
    longer, shorter = sorted((first, second), key=len, reverse=True)
    longer = longer.copy()
    longer[: len(shorter)] += shorter
    return longer


class SessionState:
    def __init__(self, catalog: Catalog, settings: SessionSettings) -> None:
        self._catalog = catalog
        self.settings = settings
        # What it recorded until something was chosen.
        self.before_narrowing: set[Scope] = set()
        self.warnings: dict[str, str] = {}  # that the program has printed
        self.remote_profiles: list[bytes] = []
        self.out_of_memory: messages.RanOutOfMemory | None = None
        self.discard()

    def change_settings(self, message: messages.SettingsChanged) -> None:
        self.settings = message.settings

    def narrow(self, message: messages.SessionNarrowed) -> None:
        self.before_narrowing = set(self._catalog.scopes.values())

    def add_warning(self, warning: messages.SessionWarning) -> None:
        self.warnings[warning.code] = warning.text

    def note_out_of_memory(self, message: messages.RanOutOfMemory) -> None:
        self.out_of_memory = message

    def add_worker_profile(self, message: messages.WorkerProfile) -> None:
        self.remote_profiles.append(message.content)

    def _source_of(self, location: Location) -> str:
        lines = self._catalog.texts.lines.get(location.scope.file, [])
        return "".join(lines[location.line - 1 : location.line])

    def discard(self) -> None:
        self.spans: list[Span] = []
        self.totals = Accumulator(self._catalog.stacks, self._source_of)
        self.timelines: list[Timeline] = []
        self.first_step: int | None = None
        self._counted = np.zeros((1, layout.NODE_WORDS), np.int64)
        self._choice = StepChoice(self.settings.step_sources)
        self._first_starts: dict[int, int] = {}
        # Steps that lie in timelines that the totals has.
        self._fed: Counter[int] = Counter()
        self._chosen_until = 0
        self.fed_until = 0

    def copy(self) -> SessionState:
        duplicate = copy.copy(self)
        duplicate.totals = self.totals.copy()
        duplicate.timelines = list(self.timelines)
        duplicate._fed = self._fed.copy()
        duplicate._choice = copy.deepcopy(self._choice)
        duplicate._first_starts = dict(self._first_starts)
        duplicate.spans = copy.deepcopy(self.spans)
        return duplicate

    @property
    def is_open(self) -> bool:
        return bool(self.spans) and self.spans[-1].end == FOREVER

    def resume(self, time: int, counters: Ints, first_step: int | None) -> None:
        self.spans.append(Span(time))
        self.first_step = first_step
        self._counted = _padded_sum(self._counted, -counters)

    def pause(self, time: int, counters: Ints) -> None:
        if self.is_open:
            self.spans[-1].end = max(time, self.spans[-1].start)
            self._counted = _padded_sum(self._counted, counters)

    def _owner_filter(self) -> OwnerFilter:
        covered = self._catalog.owners.covered_by(self.settings)
        return OwnerFilter(
            covered, self._catalog.node_owners, is_block=bool(self.settings.owner)
        )

    # Steps

    def _own_steps(self, log: StepLog, start: int, end: int, span: Span) -> StepRows:
        """Return its steps that end in that time, without one that began before the
        span.
        """
        steps = log.between(start, end)
        is_whole = (steps.start >= span.start) | (steps.count > 1)
        return steps.take(is_whole & self._owner_filter().covers(steps.owner))

    def choose_steps(self, log: StepLog, until: int) -> int | None:
        """Look ahead as far as `until`, and return the key of the best steps."""
        self._choice.sources = self.settings.step_sources
        for span in self.spans:
            start = max(span.start, self._chosen_until)
            steps = self._own_steps(log, start, min(span.end, until), span)
            for key, rows in tl.groups(steps.key).items():
                self._first_starts.setdefault(
                    key, max(int(steps.start[rows[0]]), span.start)
                )
                count = int(steps.count[rows].sum())
                busy_ns = int(steps.busy_ns[rows].sum())
                is_picked = key - FIRST_CALL_KEY in self._catalog.picked
                self._choice.add(key, count, busy_ns, is_chosen=is_picked)
        self._chosen_until = max(self._chosen_until, until)
        return self._choice.best

    def _series(self, log: StepLog, start: int, end: int, span: Span) -> Series | None:
        steps = self._own_steps(log, start, end, span)
        best = self._choice.best
        earlier_count = self._fed[best or 0]
        self._fed.update({key: total for key, total, _ in sums(steps.count, steps.key)})
        if best is None:
            return None
        # A step runs from the end of the one before it. So the first holds all the
        # set-up, unless it is a call, or earlier steps were skipped.
        source = source_of(best)
        is_call = source in ("calls", "module") and not self.first_step
        if earlier_count:
            first_start = start
        elif is_call:
            first_start = self._first_starts[best]
        else:
            first_start = span.start
        steps = steps.take(steps.key == best)
        return Series(
            key=best,
            source=source,
            start=first_start,
            starts_clean=(is_call or bool(self.first_step)) and not earlier_count,
            first_number=earlier_count,
            steps=Steps(steps.start, steps.end, steps.count),
        )

    # Timelines

    def unfed_spans(self, until: int) -> list[Span]:
        spans = [
            Span(max(span.start, self.fed_until), min(span.end, until))
            for span in self.spans
        ]
        return [span for span in spans if span.start < span.end]

    def _own_timeline(
        self, joined: Timeline, start: int, end: int, span: Span
    ) -> Timeline:
        timeline = self._owner_filter().apply(joined.between(start, end))
        timeline.work.stack[timeline.work.launched < span.start] = 0
        if self.settings.measures_gpu or timeline.mode == tl.UNUSED:
            return timeline
        return replace(
            timeline,
            mode=tl.UNRECORDED,
            work=Work.of(),
            waits=Waits.of(),
            calls=Calls.of(),
            lost=Calls.of(),
            bounds=Ranges.of(),
        )

    def take(self, joined: Timeline, log: StepLog, *, is_last: bool) -> None:
        """Add to the totals whatever part of a timeline lies in the session's spans."""
        for span in self.spans:
            start = max(joined.start, span.start, self.fed_until)
            end = min(joined.end, span.end)
            if start >= end:
                continue
            timeline = self._own_timeline(joined, start, end, span)
            if start == span.start and self.fed_until:
                self.totals.resume(start)
            series = self._series(log, start, end, span)
            if is_last and end == span.end and span is self.spans[-1]:
                _reach_to_the_last_work(timeline, span.start)
            self._keep(self.totals.add(timeline, series))
            self.fed_until = end
        unfinished = [span for span in self.spans[:-1] if span.end > self.fed_until]
        self.spans = unfinished + self.spans[-1:]

    def _keep(self, timeline: Timeline) -> None:
        """Keep the latest timelines, which are past warm-up.

        The closing one is often a stub.
        """
        self.timelines.append(timeline)
        del self.timelines[:-MAX_TIMELINES]
        while len(self.timelines) > 2 and sum(map(_size, self.timelines)) > KEPT_ROWS:
            del self.timelines[0]

    # Results

    def _hidden(self, counters: Counters) -> set[Scope]:
        """Return the code that was recorded, but that this session did not select."""
        if self.settings.selects_everything or self.settings.role is Role.GATE:
            return set()
        unwanted = self._catalog.unwanted()
        if self.settings.leaves_out_blocks:
            # Code with a block in it is also recorded in threads that are outside the
            # block.
            unwanted |= self._catalog.wanted - self._catalog.selected_whole
        if (
            self.before_narrowing
            and not self.settings.kernprof
            and self._did_most_before_narrowing(counters)
        ):
            return unwanted - self.before_narrowing
        return unwanted

    def _did_most_before_narrowing(self, counters: Counters) -> bool:
        """Tell whether most of the run came before any function was chosen.

        A leftover `@profile` in a module that is imported late must not cost the run.
        """
        catalog = self._catalog
        selected_ns = 0.0
        earlier_ns = 0.0
        repeated_ns = 0.0
        for stack, nanoseconds in counters.wall.items():
            path = catalog.stacks.path(stack)
            if any(location.scope in catalog.wanted for location in path):
                selected_ns += nanoseconds
            elif path and not catalog.is_startup_import(path[-1]):
                earlier_ns += nanoseconds
                if counters.hits[stack] > 2:
                    # A statement that spans lines is hit twice.
                    repeated_ns += nanoseconds
        if not selected_ns and self.settings.role is Role.RUN:
            return True
        if earlier_ns < MIN_EARLIER_NS:
            return False
        return (
            max(earlier_ns / ONCE_FACTOR, repeated_ns / REPEATED_FACTOR) > selected_ns
        )

    def counters(self, nodes: Ints) -> tuple[Counters, Counter[Scope]]:
        """Return what the recorder counted for this session: by stack, and each
        function's calls.
        """
        catalog = self._catalog
        counters = Counters()
        calls: Counter[Scope] = Counter()
        used = np.flatnonzero(self._counted[1:, layout.HITS :].any(axis=1)) + 1
        used = used[used < len(nodes)]
        used = used[self._owner_filter().covers(nodes[used, layout.OWNER])]
        stacks = catalog.stacks_of(used).tolist()
        for stack, node, counted in zip(
            stacks, nodes[used].tolist(), self._counted[used].tolist()
        ):
            code_id = node[layout.CODE]
            # The events of such code are no line's hits.
            is_inline = code_id in catalog.inlines or code_id in catalog.wrappers
            hits = 0 if is_inline else counted[layout.HITS]
            if node[layout.LINE] == layout.CALLS and code_id in catalog.scopes:
                calls[catalog.scopes[code_id]] += hits
            elif stack:
                counters.hits[stack] += hits
                _add_times(counters, stack, counted, node[layout.PARENT])
        return counters, calls

    def context(self, counters: Counters, calls: Counter[Scope]) -> Context:
        catalog = self._catalog
        context = Context(
            sources=catalog.texts.lines,
            calls=calls,
            hidden=self._hidden(counters),
            chosen=catalog.wanted,
            reached_from=catalog.reached_from,
            modules={
                number: (each.root, each.name, each.type)
                for number, each in catalog.modules.items()
            },
            first_step=self.first_step or 0,
            lists_operators=self.settings.lists_operators,
            lists_outside_syncs=self.settings.lists_outside_syncs,
        )
        best = self._choice.best
        if best is not None:
            scope = catalog.scopes.get(best - FIRST_CALL_KEY)
            context.step_source = source_of(best)
            context.step_name = scope.name if scope else catalog.step_names.get(best)
        return context


def _reach_to_the_last_work(timeline: Timeline, since: int) -> None:
    """Extend the span by the time for which the GPU went on with its work."""
    work = timeline.work
    is_own = (
        (work.launched >= since)
        & (work.launched < timeline.end)
        & (work.kind != tl.UNSEEN)
    )
    end = int(work.end[is_own].max(initial=timeline.end))
    if end > timeline.end:
        for thread, (times, values) in timeline.lines.items():
            timeline.lines[thread] = tl.Spans(
                np.append(times, timeline.end), np.append(values, 0)
            )
        timeline.end = end


def _add_times(counters: Counters, stack: int, counted: list[int], parent: int) -> None:
    counters.wall[stack] += counted[layout.WALL]
    if counted[layout.CPU_WALL]:
        counters.cpu[stack] += counted[layout.CPU]
        counters.cpu_wall[stack] += counted[layout.CPU_WALL]
    if parent == layout.NO_PATH_REPEATED:
        # The line is among its own callers, so it has this time already.
        counters.detached[stack] -= counted[layout.WALL]
    elif parent == layout.NO_PATH or counted[layout.DETACHED]:
        counters.detached[stack] += counted[layout.DETACHED]
