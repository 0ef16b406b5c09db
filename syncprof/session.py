"""One recording, from its start, through its window of steps, to its profile."""

from __future__ import annotations

import re
import socket
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from syncprof import engine, environment, process
from syncprof.analysis.totals import Totals
from syncprof.errors import SyncprofError
from syncprof.options import Options
from syncprof.stacks import Scope
from syncprof.steps import Steps, StepSeries

if TYPE_CHECKING:
    from syncprof.device.memory import MemoryTracker
    from syncprof.profile import Profile
    from syncprof.timeline import Timeline

KEPT_ROWS = 150_000  # of timelines, for the trace export and the excerpt
TRIVIAL_NS = 2_000_000
_TRAINS = re.compile(r"\.(step|fit|train)\(")


class Session:
    """`profile` is the result, once the block or the window has ended. It is None before that."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.profile: Profile | None = None
        self.timelines: list[Timeline] = []
        self.calls: Counter[Scope] = Counter()
        self.is_recording = self.is_finished = False
        self.lists_outside_syncs = False
        self.step_sources = {"calls", "optimizer", "explicit"}
        self.on_finish: list[Callable[[Session], None]] = []
        self.ticker: Callable[[int], None] | None = None
        self.publishes: Callable[[Session], bool] = lambda session: True
        self.remote_profiles: list[Profile] = []
        self.is_suspended = False
        self.ticks_on_call = False
        self.outer_calls = 0
        self._warnings: dict[str, str] = {}
        self._memory: MemoryTracker | None = None
        self._all_steps = Steps(0, 0)
        self._steps: Steps | None = None
        self._series: StepSeries | None = None
        self._counted: StepSeries | None = None  # the steps on which the window opened or closed
        self._late_by = 0
        self._pinned: tuple[list[int], int] = [], 0
        self._is_resuming = False
        self._first_step: int | None = None

    def start(self) -> None:
        self.engine = engine.get()
        self.totals = Totals(self.engine.stacks)
        process.guard_exit()
        self.engine.guarded(self.engine.cut)(self._join)

    def _join(self) -> None:
        self.engine.sessions.append(self)
        self.engine.reselect()

    def reconfigure(self, options: Options) -> None:
        """Inside a cut. What was recorded before a window was asked for lies outside it."""
        if options.has_window and not self.options.has_window:
            self._discard()
        self.options = options

    def forget_start_up(self) -> None:
        """The first decoration makes the time so far nobody's. Once CUDA runs, its pending work still matters."""
        if self.engine.gpu.has_cuda:
            self.totals.host.span -= self.totals.span_before_cuda
            if self._steps:
                self._steps.shorten_first(int(self.totals.span_before_cuda))
        else:
            self.engine.cut(self._discard)

    def warn(self, code: str, message: str, is_printed: bool = True) -> None:
        if code not in self._warnings:
            self._warnings[code] = message
            if is_printed:
                process.say(f"warning [{code}]: {message}")

    # The window

    @property
    def counts_calls(self) -> bool:
        """Whether the end of a call may open or close the window."""
        best = self._all_steps.best
        is_by_calls = "calls" in self.step_sources and (best is None or best.source == "calls")
        return self.ticks_on_call or (self.options.has_window and is_by_calls)

    @property
    def _position(self) -> int:
        return self._all_steps.count - self._late_by

    def _should_record(self) -> bool:
        return not self.is_suspended and self.options.records_step(self._position)

    def wants_change(self) -> bool:
        if not self.options.has_window:
            return False
        is_idly_attached = self.engine.recorder.active and not self.engine.recording and not self.counts_calls
        return self.is_recording != self._should_record() or is_idly_attached or self._counted_the_wrong_thing()

    def _counted_the_wrong_thing(self) -> bool:
        """A window that was opened or closed on calls of a set-up helper, before the real steps began."""
        return self._counted is not None and self._counted is not self._all_steps.best

    def _discard(self) -> None:
        self.totals, self.timelines, self.calls = Totals(self.engine.stacks), [], Counter()
        self._steps = self._series = self._first_step = self._counted = None
        self.is_recording = False

    def _may_have_better_steps(self) -> bool:
        """With nothing chosen, any function of the script may have been taken for the step."""
        series, selection = self._all_steps.best, self.engine.selection
        if not selection.everything or series is None or series.source != "calls":
            return False
        texts = (line for lines in selection.sources.values() for line in lines)
        return series.total_ns < TRIVIAL_NS or any(map(_TRAINS.search, texts))

    def apply_change(self) -> None:
        """Inside a cut, with everything up to now folded in."""
        if self._counted_the_wrong_thing():
            self._discard()
            self._late_by = 0 if self.options.schedule else max(self._all_steps.count - self.options.skip, 0)
        should = self._should_record()
        if should != self.is_recording and self.options.has_window:
            self._counted = self._all_steps.best
        self._is_resuming |= should and not self.is_recording
        if should and self._first_step is None:
            self._first_step = self._all_steps.count
        has_ended = self.is_recording and not should and not self.is_suspended
        self.is_recording = should
        if not has_ended or self.options.records_after(self._position):
            return
        if self._may_have_better_steps():
            self.engine.after_cut.append(self._save_for_now)
        else:
            self._leave()
            self.engine.after_cut.append(self._conclude)

    def _save_for_now(self) -> None:
        from syncprof.publish import save

        save(self.build(), self)

    def begin_steps(self, now: int) -> None:
        if self._is_resuming:
            self._is_resuming = False
            self._steps = self._steps or Steps(now, self.engine.paused_ns)
            self._steps.resume(now, self.engine.paused_ns)

    def note_step(self, source: str, key: object, start: int, end: int) -> None:
        self.outer_calls += source == "calls"
        if source in self.step_sources and not self.is_suspended:
            if self.options.has_window:
                self._all_steps.note(source, key, start or -1, end, 0)
                self._all_steps.forget_before(end)
            if self.is_recording and self._steps:
                self._steps.note(source, key, start, end, self.engine.paused_ns)

    def forget_steps(self, before: int) -> None:
        if self._steps:
            self._steps.forget_before(before)

    def on_tick(self, now: int) -> None:
        if self.ticker:
            self.ticker(now)

    # Folding

    def pin_steps(self, until: int) -> None:
        """Set aside the steps of a timeline, which may be read much later."""
        series = self._steps.best if self._steps else None
        if self._series not in (None, series):
            self.totals.restart_steps()
        self._series = series
        if series:
            self._pinned = series.edges[: max(bisect_right(series.edges, until), 1)], series.first_kept
        self.forget_steps(until)

    def _with_steps(self, timeline: Timeline) -> Timeline:
        import numpy as np

        (edges, first), self._pinned = self._pinned, ([], 0)
        return replace(timeline, step_edges=np.array(edges, np.int64), first_step=first)

    def add_timeline(self, timeline: Timeline, mode: str) -> None:
        from syncprof.analysis.figures import measure

        timeline = self._with_steps(timeline)
        figures = measure(timeline, self.engine.stacks)
        self.totals.add_figures(figures, mode, self._series.rows if self._series else (), mode in ("kernels", "off"))
        self._keep(timeline)

    def wants_host_timeline(self) -> bool:
        return not self.totals.mode_spans and not self.timelines and (self.is_finished or self.options.has_window)

    def keep(self, timeline: Timeline) -> None:
        self.pin_steps(timeline.end)
        self._keep(self._with_steps(timeline))

    def _keep(self, timeline: Timeline) -> None:
        def size(item: Timeline) -> int:
            return len(item.calls) + len(item.work) + sum(len(spans.times) for spans in item.lines.values())

        # The latest are kept, since they are past warm-up. The closing one is often a mere stub.
        self.timelines.append(timeline)
        while len(self.timelines) > 2 and sum(map(size, self.timelines)) > KEPT_ROWS:
            del self.timelines[0]

    # The end

    def _leave(self) -> None:
        self.is_finished, self.is_recording = True, False
        self._memory = self.engine.gpu.memory
        if self in self.engine.sessions:
            self.engine.sessions.remove(self)

    def finish(self) -> None:
        if self.is_finished or self.engine is not engine.current():
            return
        self.is_finished = True
        try:
            self.collect_remote()
            self.engine.cut(self._leave)
        except Exception as error:
            self.warn("internal-error", f"the end of the recording is lost: {process.describe_error(error)}")
            self._leave()
        finally:
            self._conclude()

    def collect_remote(self) -> None:
        from syncprof.integrations.ray import collect

        self.remote_profiles += collect(self.warn)

    def snapshot(self) -> Profile:
        """The profile so far. Recording goes on."""
        self.engine.cut(lambda: None)
        return self.build()

    def _conclude(self) -> None:
        from syncprof.publish import publish

        self.engine.release()
        if engine.current() is None:
            process.release_termination()
        try:
            self.profile = self.build()
            if self.publishes(self):
                publish(self, already_said=set(self._warnings))
            for callback in self.on_finish:
                callback(self)
        except SyncprofError as error:
            process.say(f"warning [not-saved]: {error}")
        except Exception as error:
            process.say(f"warning [internal-error]: the report failed: {process.describe_error(error)}")

    def build(self) -> Profile:
        from syncprof.analysis.build import Builder, Context
        from syncprof.profile import Loader, Notice

        running, series = self.engine, self._steps.best if self._steps else None
        context = Context(running.selection.sources, self.calls, series, hidden=running.selection.hidden_scopes())
        context.starts_clean = bool(self._first_step) or (series is not None and series.source == "calls")
        context.has_operators = bool(self.totals.tables["operator_count"])
        context.lists_outside_syncs = self.lists_outside_syncs
        profile = Builder(self.totals, context).build()
        if profile.gpu_mode == "off" and running.gpu.has_cuda:
            profile.verdict = None
        if self.timelines:
            from syncprof.analysis.slices import excerpt

            profile.excerpt = excerpt(self.timelines, running.stacks, profile, context.hidden, self._first_step or 0)
        for step in profile.steps:
            step.index += self._first_step or 0
        if memory := self._memory or running.gpu.memory:
            memory.add_to(profile)
        profile.loaders = [Loader(*loader) for loader in sorted(running.probes.loaders)]
        profile.environment = environment.describe()
        running.rank.refresh()
        if running.rank.world_size > 1:
            profile.rank, profile.world_size = running.rank.number, running.rank.world_size
            profile.host = socket.gethostname()
        notices = dict(self._warnings)
        if self._first_step is None and not self.is_suspended:
            notices["window-missed"] = f"the program ended after {self._all_steps.count} steps, before the window began"
        profile.warnings += [Notice(code, message) for code, message in notices.items()]
        return profile
