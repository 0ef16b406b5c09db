"""Finds a server's requests, and the time in which it has none.

A thread's work between two waits for more is a request if it calls the model. Where a
coroutine or another thread waits for that work, the request is that one's whole call.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from syncprof.analysis.activities.division import Kind, all_of, commonest, overlaid
from syncprof.model import timeline as tl
from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import NONE, Coverage, Ints, Ranges, Spans, Table, Timeline

MIN_REQUESTS = 3
MIN_SLEEPING_SHARE = 0.1
MIN_COVERED_SHARE = 0.8  # of the model's calls, that a handler's must cover
_SLEEP = re.compile(r"\bsleep\(")
SourceOf = Callable[[Location], str]


@dataclass
class _Stretches(Ranges):
    """Work between two waits. Its name is the stack that does the request's work."""

    is_request: Ints


class Served(NamedTuple):
    kinds: Spans
    requests: Ranges  # those that end in the timeline


def _model_calls(timeline: Timeline) -> Ranges:
    """Return the forward passes, or without any, the launches."""
    passes = timeline.passes
    if len(passes):
        start, end = timeline.clipped_times(passes)
        return Ranges.of(start=start, end=end, thread=passes.thread)
    work = timeline.work.take(timeline.launched_here)
    return Ranges.of(start=work.launched, end=work.launched, thread=work.thread)


def _function_calls(timeline: Timeline, stacks: Stacks, network: Ranges) -> Ranges:
    """Stand in for the model's calls in a server that has none: its functions' lines."""

    def is_in_function(stack: int) -> bool:
        line = stacks.leaves[stack]
        return line is not None and line.scope.name != "<module>"

    found = []
    for thread, (times, values) in timeline.lines.items():
        own_waits = network.take(network.thread == thread)
        if thread == timeline.main_thread and not len(own_waits):
            continue
        is_call = tl.map_distinct(is_in_function, values) == 1
        is_call &= ~np.isin(values, timeline.lines[thread].at(own_waits.start))
        found.append(Ranges.of(start=times[is_call], end=times[is_call], thread=thread))
    return Ranges.concatenate(found)


def _busy(timeline: Timeline, thread: int) -> Coverage:
    """Return when the thread runs profiled code, and waits for no new work."""
    times, values = timeline.lines[thread]
    edges = np.concatenate([[timeline.start], times, [timeline.end]])
    outside = Table(edges[:-1], edges[1:]).take(np.append(True, values == 0))
    waits = timeline.waits_for_work
    resting = Coverage.of(outside, waits.take(waits.thread == thread))
    return resting.gaps(timeline.start, timeline.end)


def _first_stacks(timeline: Timeline, spans: Ranges) -> Ints:
    """Return the stack of the first line that begins in each span."""
    stacks = np.zeros(len(spans), np.int64)
    for thread, rows in tl.groups(spans.thread).items():
        if thread in timeline.lines:
            times, values = timeline.lines[thread]
            first = np.searchsorted(times, spans.start[rows])
            stacks[rows] = np.append(values, 0)[first]
    return stacks


def _visits(timeline: Timeline, threads: set[int]) -> Ranges:
    found = []
    for thread in threads:
        busy = _busy(timeline, thread)
        found.append(Ranges.of(start=busy.starts, end=busy.ends, thread=thread))
    return Ranges.concatenate(found)


class Serving:
    def __init__(self, source_of: SourceOf) -> None:
        self._source_of = source_of
        self.holder = 0
        self._is_server = False
        self._has_model = False
        self._handler = 0  # the stack of its first line, if requests are its calls
        self._threads: set[int] = set()
        # By thread: the stretch that the last timeline's end has cut.
        self._unfinished: dict[int, tuple[int, bool]] = {}

    def _main_thread_sleeps(
        self, timeline: Timeline, stacks: Stacks, working: Coverage
    ) -> bool:
        """Tell a main thread that waits for requests from one that prepares batches."""
        if timeline.main_thread not in timeline.lines or not working.total:
            return False

        def is_sleep(stack: int) -> bool:
            line = stacks.leaves[stack]
            return line is not None and bool(_SLEEP.search(self._source_of(line)))

        start = working.starts[0]
        end = working.ends[-1]
        times, values = timeline.lines[timeline.main_thread].between(start, end)
        edges = np.append(np.maximum(times, start), end)
        free = np.diff(edges - working.until(edges))
        asleep = free[tl.map_distinct(is_sleep, values) == 1].sum()
        return asleep >= max(free.sum() / 2, MIN_SLEEPING_SHARE * (end - start))

    def _serving_threads(
        self, timeline: Timeline, calls: Ranges, network: Ranges
    ) -> set[int]:
        threads = set(np.unique(calls.thread).tolist()) & timeline.lines.keys()
        main = timeline.main_thread
        # The main thread may have warmed the model up, but it serves only by listening.
        if main not in network.thread:
            is_main_most = 2 * np.count_nonzero(calls.thread == main) > len(calls)
            return set() if is_main_most else threads - {main}
        return threads

    def _stretches(
        self, timeline: Timeline, threads: set[int], calls: Ranges
    ) -> _Stretches:
        found = []
        unfinished = {}
        for thread in threads:
            busy = _busy(timeline, thread)
            own = _Stretches.of(start=busy.starts, end=busy.ends, thread=thread)
            if not len(own):
                continue
            call_times = np.append(
                np.sort(calls.start[calls.thread == thread]), timeline.end
            )
            first_calls = call_times[np.searchsorted(call_times, own.start)]
            own.is_request[:] = first_calls < own.end
            own.name = timeline.lines[thread].at(first_calls)
            if thread in self._unfinished and own.start[0] == timeline.start:
                own.start[0], was_request = self._unfinished[thread]
                own.is_request[0] |= was_request
            if own.end[-1] == timeline.end:
                unfinished[thread] = int(own.start[-1]), bool(own.is_request[-1])
            found.append(own)
        self._unfinished = unfinished
        return _Stretches.concatenate(found)

    def _handlers(
        self, timeline: Timeline, threads: set[int], calls: Ranges, count: int
    ) -> Ranges | None:
        """Return the calls of the coroutine or function that waits for the model's
        work.

        `count` is the number of stretches of that work.
        """
        candidates = [timeline.tasks]
        queues = timeline.named(timeline.waits_for_work, "queue")
        if threads & set(queues.thread.tolist()):
            others = timeline.lines.keys() - threads - {timeline.main_thread}
            candidates.append(_visits(timeline, others))
        spans = Ranges.concatenate(candidates)
        spans.name = _first_stacks(timeline, spans)
        # The first line of one that began earlier is no longer on record.
        spans.name[spans.start < timeline.start] = self._handler
        fitting = []
        for stack, rows in tl.groups(spans.name).items():
            own = spans.take(rows)
            covers = (
                len(calls)
                and Coverage.of(own).holds(calls.start).mean() >= MIN_COVERED_SHARE
            )
            if stack and covers and len(own) >= max(count / 2, 1):
                fitting.append(own)
        # A client in the same process takes longer than the handler.
        return min(fitting, key=lambda own: np.median(own.length), default=None)

    def divide(self, timeline: Timeline, stacks: Stacks) -> Served | None:
        """Return the requests and the kind at each moment, or None if it is no server."""
        network = timeline.named(timeline.waits_for_work, "network")
        if not (self._is_server or len(network) or len(timeline.lines) > 1):
            return None
        calls = _model_calls(timeline)
        self._has_model |= bool(len(calls))
        if not self._has_model and len(network):
            calls = _function_calls(timeline, stacks, network)
        threads = self._serving_threads(timeline, calls, network)
        threads |= self._threads & timeline.lines.keys()
        stretches = self._stretches(timeline, threads, calls)
        work = stretches.take(stretches.is_request == 1)
        if not self._is_server and len(work) >= MIN_REQUESTS:
            self._is_server = bool(len(network)) or self._main_thread_sleeps(
                timeline, stacks, Coverage.of(work)
            )
        if not self._is_server:
            return None

        self._threads = threads
        requests = self._handlers(timeline, threads, calls, len(work))
        if requests is None:
            requests = Ranges.concatenate([work])
            has_ended = requests.end < timeline.end
        else:
            self._handler = int(requests.name[0])
            has_ended = requests.end <= timeline.end
        if len(requests):
            self.holder = commonest(requests.name)
        kinds = overlaid(
            all_of(Kind.IDLE, timeline.start), stretches, Kind.OTHER, timeline.end
        )
        kinds = overlaid(
            kinds, Table.concatenate([work, requests]), Kind.REQUEST, timeline.end
        )
        return Served(kinds, requests.take(has_ended))

    def for_the_path(
        self, timeline: Timeline, stacks: Stacks, in_requests: Coverage
    ) -> Timeline:
        """Return the timeline so that the critical path stays within the requests.

        A wait for the next request must not lead to the thread that sends it.
        """
        waits = timeline.thread_waits
        is_in_request = in_requests.holds((waits.start + waits.end) // 2)
        lines = self._with_awaits(timeline, stacks, in_requests)
        return replace(timeline, lines=lines, thread_waits=waits.take(is_in_request))

    def _with_awaits(
        self, timeline: Timeline, stacks: Stacks, in_requests: Coverage
    ) -> dict[int, Spans]:
        """Move the time in which a request awaits from the event loop to its own line."""
        handler = stacks.leaves[self._handler]
        if not handler:
            return timeline.lines

        def is_handlers(stack: int) -> bool:
            return any(line.scope == handler.scope for line in stacks.path(stack))

        lines = dict(timeline.lines)
        for thread in set(timeline.tasks.thread.tolist()) & lines.keys():
            times, values = lines[thread]
            rows = np.where(
                tl.map_distinct(is_handlers, values), np.arange(len(values)), NONE
            )
            latest = tl.pick(values, np.maximum.accumulate(rows), default=0)
            ends = np.append(times[1:], timeline.end)
            is_await = values == stacks.parents[self._handler]
            is_await &= in_requests.within(times, ends) == ends - times
            lines[thread] = Spans(
                times, np.where(is_await & (latest != 0), latest, values)
            )
        return lines
