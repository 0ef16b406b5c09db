"""One session as the collector knows it: when it recorded, its exact counters, and its ledger."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from syncprof.analysis.ledger import Ledger, Series
from syncprof.analysis.rollup import Context
from syncprof.analysis.sums import Counters
from syncprof.collector.catalog import Catalog
from syncprof.collector.owner_filter import OwnerFilter
from syncprof.collector.step_log import StepLog
from syncprof.ipc import layout
from syncprof.ipc.settings import Role, SessionSettings
from syncprof.model import timeline as tl
from syncprof.model.stacks import Scope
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
FOREVER = 2**62
# What ran before the selection narrowed is shown if it took this many times as long as the rest.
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
        self.before_narrowing: set[Scope] = (
            set()
        )  # what it recorded until something was chosen
        self.warnings: dict[str, str] = {}  # that the program has printed
        self.remote_profiles: list[bytes] = []
        self.discard()

    def discard(self) -> None:
        self.spans: list[Span] = []
        self.ledger = Ledger(self._catalog.stacks)
        self.timelines: list[Timeline] = []
        self.first_step: int | None = None
        self._counted = np.zeros((1, layout.NODE_WORDS), np.int64)
        self._choice = StepChoice(self.settings.step_sources)
        self._first_starts: dict[int, int] = {}
        self._fed: Counter[int] = (
            Counter()
        )  # steps that lie in timelines that the ledger has
        self._chosen_until = self.fed_until = self.began = 0

    def copy(self) -> SessionState:
        twin = copy.copy(self)
        twin.ledger, twin.timelines, twin._fed = (
            self.ledger.copy(),
            list(self.timelines),
            self._fed.copy(),
        )
        twin._choice, twin._first_starts, twin.spans = (
            copy.deepcopy(self._choice),
            dict(self._first_starts),
            copy.deepcopy(self.spans),
        )
        return twin

    @property
    def is_open(self) -> bool:
        return bool(self.spans) and self.spans[-1].end == FOREVER

    def begin(self, time: int, counters: Ints, first_step: int | None) -> None:
        self.spans.append(Span(time))
        self.began, self.first_step = self.began or time, first_step
        self._counted = _padded_sum(self._counted, -counters)

    def rest(self, time: int, counters: Ints) -> None:
        if self.is_open:
            self.spans[-1].end = max(time, self.spans[-1].start)
            self._counted = _padded_sum(self._counted, counters)

    def _owner_filter(self) -> OwnerFilter:
        covered = self._catalog.owners.covered_by(self.settings)
        return OwnerFilter(
            covered, self._catalog.node_owners, is_block=bool(self.settings.owner)
        )

    # Steps

    def _own_steps(self, log: StepLog, start: int, end: int) -> list[Ints]:
        *columns, owner = log.between(start, end)
        is_own = self._owner_filter().covers(owner)
        return [column[is_own] for column in columns]

    def choose_steps(self, log: StepLog, until: int) -> int | None:
        """Look ahead as far as `until`, and return the key of the best steps."""
        self._choice.sources = self.settings.step_sources
        for span in self.spans:
            columns = self._own_steps(
                log, max(span.start, self._chosen_until), min(span.end, until)
            )
            is_whole = (columns[2] >= span.start) | (columns[1] > 1)
            key, count, start, _, time = (column[is_whole] for column in columns)
            for own, rows in tl.groups(key).items():
                self._first_starts.setdefault(own, max(int(start[rows[0]]), span.start))
                is_picked = own - FIRST_CALL_KEY in self._catalog.picked
                self._choice.add(
                    own, int(count[rows].sum()), int(time[rows].sum()), is_picked
                )
        self._chosen_until = max(self._chosen_until, until)
        return self._choice.best

    def _series(self, log: StepLog, start: int, end: int, span: Span) -> Series | None:
        key, count, begins, ends, _ = self._own_steps(log, start, end)
        is_whole, best = (begins >= span.start) | (count > 1), self._choice.best
        before = self._fed[best or 0]
        self._fed.update(
            {own: total for own, total, _ in sums(count[is_whole], key[is_whole])}
        )
        if best is None:
            return None
        source, is_own = source_of(best), is_whole & (key == best)
        # A step runs from the end of the one before it. The first holds all the set-up, unless it is a call.
        is_call = source in ("calls", "module") and not self.first_step
        first_start = (
            start if before else self._first_starts[best] if is_call else span.start
        )
        steps = Steps(begins[is_own], ends[is_own], count[is_own])
        return Series(
            best,
            source,
            first_start,
            (is_call or bool(self.first_step)) and not before,
            before,
            steps,
        )

    # Timelines

    def take(self, joined: Timeline, log: StepLog, is_last: bool) -> None:
        """Whatever part of it lies in our spans."""
        for span in self.spans:
            start, end = (
                max(joined.start, span.start, self.fed_until),
                min(joined.end, span.end),
            )
            if start >= end:
                continue
            timeline = self._owner_filter().apply(joined.between(start, end))
            timeline.work.stack[timeline.work.launched < span.start] = 0
            if not self.settings.measures_gpu and timeline.mode != tl.UNUSED:
                timeline = replace(
                    timeline,
                    mode=tl.UNRECORDED,
                    work=Work.of(),
                    waits=Waits.of(),
                    calls=Calls.of(),
                    lost=Calls.of(),
                    bounds=Ranges.of(),
                )
            if start == span.start and self.fed_until:
                self.ledger.resume(start)
            series = self._series(log, start, end, span)
            if end == span.end and is_last and span is self.spans[-1]:
                _reach_to_the_last_work(timeline, span.start)
            self._keep(self.ledger.add(timeline, series))
            self.fed_until = end
        self.spans = [
            span for span in self.spans[:-1] if span.end > self.fed_until
        ] + self.spans[-1:]

    def _keep(self, timeline: Timeline) -> None:
        # The latest are kept, since they are past warm-up. The closing one is often a mere stub.
        self.timelines.append(timeline)
        while (
            len(self.timelines) > 2
            and sum(map(_size, self.timelines)) > KEPT_ROWS
            or len(self.timelines) > 200
        ):
            del self.timelines[0]

    # Results

    def _hidden(self, counters: Counters) -> set[Scope]:
        """The code that was recorded, but that this session did not select."""
        if self.settings.selects_everything or self.settings.role is Role.GATE:
            return set()
        unwanted = self._catalog.unwanted()
        if self.settings.leaves_out_blocks:
            # Code with a block in it is also recorded in threads that are outside the block.
            unwanted |= self._catalog.wanted - self._catalog.selected_whole
        if (
            self.before_narrowing
            and not self.settings.kernprof
            and self._did_most_before_narrowing(counters)
        ):
            return unwanted - self.before_narrowing
        return unwanted

    def _did_most_before_narrowing(self, counters: Counters) -> bool:
        """A leftover `@profile` in a module that is imported late must not cost the run."""
        catalog = self._catalog
        selected_ns = 0.0
        earlier_ns = 0.0
        repeated_ns = 0.0
        for stack, nanoseconds in counters.wall.items():
            path = catalog.stacks.path(stack)
            if any(location.scope in catalog.wanted for location in path):
                selected_ns += nanoseconds
            elif path and not catalog.is_import(path[-1]):
                earlier_ns += nanoseconds
                if (
                    counters.hits[stack] > 2
                ):  # a statement that spans lines is hit twice
                    repeated_ns += nanoseconds
        if not selected_ns and self.settings.role is Role.RUN:
            return True
        if earlier_ns < MIN_EARLIER_NS:
            return False
        return (
            max(earlier_ns / ONCE_FACTOR, repeated_ns / REPEATED_FACTOR) > selected_ns
        )

    def counters(self, nodes: Ints) -> tuple[Counters, Context]:
        catalog = self._catalog
        counters = Counters()
        calls: Counter[Scope] = Counter()
        used = np.flatnonzero(self._counted[1:, layout.HITS :].any(axis=1)) + 1
        used = used[used < len(nodes)]
        used = used[self._owner_filter().covers(nodes[used, layout.OWNER])]
        rows = zip(
            catalog.stacks_of(used).tolist(),
            nodes[used, : layout.OWNER].tolist(),
            self._counted[used, layout.HITS :].tolist(),
        )
        for stack, (parent, code_id, line), (
            hits,
            wall,
            cpu,
            cpu_wall,
            detached,
        ) in rows:
            is_inline = (
                code_id in catalog.inlines or code_id in catalog.wrappers
            )  # its events are no line's hits
            if line == layout.CALLS and code_id in catalog.scopes:
                calls[catalog.scopes[code_id]] += 0 if is_inline else hits
            elif stack:
                counters.hits[stack] += 0 if is_inline else hits
                counters.wall[stack] += wall
                if cpu_wall:
                    counters.cpu[stack] += cpu
                    counters.cpu_wall[stack] += cpu_wall
                if (
                    detached or parent < 0
                ):  # a line that is among its own callers has this time already
                    counters.detached[stack] += (
                        -wall if parent == layout.NO_PATH_REPEATED else detached
                    )
        context = Context(
            sources=catalog.texts.lines,
            calls=calls,
            hidden=self._hidden(counters),
            chosen=catalog.wanted,
            reached_from=catalog.reached_from,
            modules=catalog.modules,
        )
        if (best := self._choice.best) is not None:
            scope = catalog.scopes.get(best - FIRST_CALL_KEY)
            context.step_source, context.step_name = (
                source_of(best),
                scope.name if scope else catalog.step_names.get(best),
            )
        context.first_step, context.lists_operators = (
            self.first_step or 0,
            self.settings.lists_operators,
        )
        context.lists_outside_syncs = self.settings.lists_outside_syncs
        return counters, context


def _reach_to_the_last_work(timeline: Timeline, since: int) -> None:
    """The span includes the time for which the GPU went on with its work."""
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
