"""The tracer, probes, GPU backend and collector client that open sessions share.

The controller makes them for the first session, and takes them away after the last.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from syncprof.ipc import layout
from syncprof.ipc.messages import Environment, FreeThreaded, ProfilerPause, RankKnown
from syncprof.model import steps
from syncprof.model.ownership import KNOWN_LIBRARIES
from syncprof.runtime import (
    environment,
    extensions,
    job_spec,
    run_identity,
    torch_internals,
)
from syncprof.runtime.activities import Activities
from syncprof.runtime.child_client import ChildClient, ChildController
from syncprof.runtime.collector_client import CollectorClient
from syncprof.runtime.error_guard import ErrorGuard
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.gpu.manager import GpuManager
from syncprof.runtime.import_hooks import after_import
from syncprof.runtime.job_spec import JobSpec
from syncprof.runtime.owners import VARIABLE, Owners
from syncprof.runtime.probes import Probes
from syncprof.runtime.tracing.tracer import Listeners, Tracer
from syncprof.unpatched import monotonic_ns, system

TICK_NS = 20_000_000
POLL_NS = 500_000_000
_signals = extensions.load("_signals")


class InstrumentsController(ChildController, Protocol):
    lock: Any

    def update(self) -> None: ...
    def warn(self, code: str, message: str) -> None: ...
    def on_failure(self, error: BaseException) -> None: ...
    def on_step(self, key: int, nanoseconds: int, *, is_picked: bool) -> None: ...
    def on_outermost_call(self) -> None: ...
    def on_ray_shutdown(self) -> None: ...
    def may_log_operators_here(self) -> bool: ...


class Instruments:
    def __init__(
        self, controller: InstrumentsController, job: JobSpec | None, may_lead: bool
    ) -> None:
        """With a job, this process records for that job's collector."""
        self._controller = controller
        self._undo: list[Callable[[], None]] = []
        self._polled_at = 0
        self._told_facts: object = None

        self.client = CollectorClient(job.address if job else "", may_lead=may_lead)
        self.send = self.client.send
        self.guard = ErrorGuard(controller.on_failure)
        self.rank = environment.Rank((job or JobSpec()).rank)
        self.owners = Owners(self.send)
        self.activities = Activities()
        self.child = None
        if job:
            self.child = ChildClient(
                self.client.shared, controller, self.arm_signals, may_lead=may_lead
            )
        self._probes = Probes(self.activities, self.owners, self.send, self)
        self.tracer = self._make_tracer()
        self._probes.tracer = self.tracer
        self.selection = self.tracer.selection
        self.recorder = self.tracer.recorder
        context = GpuContext(
            tracer=self.tracer,
            client=self.client,
            guard=self.guard,
            warn=controller.warn,
            activities=self.activities,
            pause=self.pause,
            may_log_operators_here=controller.may_log_operators_here,
        )
        self.gpu = GpuManager(context, controller.lock, controller.update)

    def _make_tracer(self) -> Tracer:
        listeners = Listeners(
            probe_number=self._probes.number_of,
            on_probe=self._probes.on_probe,
            on_tick=self.on_tick,
            on_boundary=self._on_boundary,
            on_call=self._on_call,
            owner_number=self.owners.current_number,
            owner_variable=VARIABLE,
            may_learn=lambda: not self.activities.is_in(layout.IMPORT, layout.COMPILE),
        )
        warn = self._controller.warn
        return Tracer(self.client.shared, self.send, self.guard, warn, listeners)

    # Beginning and end

    def start(self) -> None:
        self.arm_signals()
        self.at_stop(
            after_import("torch", self.guard(self._meet_torch), self._untraced)
        )
        if not self.tracer.hook.covers_all_threads:
            for name in (*KNOWN_LIBRARIES, "torch._dynamo"):
                self.at_stop(after_import(name, None, self._untraced))
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            self.send(FreeThreaded())
        self.tell_facts()

    def at_stop(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def stop(self, *, is_forked: bool = False) -> None:
        """Leave the process as it was found.

        A forked child must touch neither its parent's memory nor its CUDA state.
        """
        self.guard.has_failed = True  # callbacks that are on their way do nothing
        self.tracer.detach(is_forked)
        for undo in self._undo:
            undo()
        self.gpu.abandon()
        if _signals:
            _signals.disarm()
        if not self.child and not is_forked:
            job_spec.withdraw_collector()
        self.client.close(is_forked=is_forked)

    def arm_signals(self) -> None:
        """Save before SIGTERM or SIGHUP kills the program, if it has no handler."""
        needs_saving = not self.child or self.child.is_analysed
        is_immune = system.getpid() == 1
        if _signals and self.client.is_remote and needs_saving and not is_immune:
            _signals.arm(self.client.shared.header, self.client.shared.final_report)

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        """Run a large import without the trace function, which would double its time."""
        is_nested = self.activities.is_in(layout.IMPORT)
        if self.selection.patterns or is_nested or self.tracer.hook.covers_all_threads:
            yield
            return
        self._probes.note(layout.IMPORT, True)
        try:
            with self.tracer.hook.suspended():
                yield
        finally:
            self._probes.note(layout.IMPORT, False)

    def _meet_torch(self) -> None:
        # All guards share one code object. The Python recorder is entered without one.
        for function in (self.guard(print), *vars(type(self.recorder)).values()):
            if hasattr(function, "__code__"):
                torch_internals.hide_from_dynamo(function.__code__)
        if not torch_internals.cuda_is_started():
            on_start = self.guard(self._on_cuda_start)
            self.at_stop(torch_internals.when_cuda_starts(on_start))
        self.gpu.has_torch = True
        self._controller.update()

    def _on_cuda_start(self) -> None:
        self.ask_for_analysis()
        self.gpu.on_cuda_start()

    def ask_for_analysis(self) -> None:
        if self.child:
            self.child.ask_for_analysis()

    def tell_facts(self, *, is_final: bool = False) -> None:
        self.rank.refresh()
        has_cuda = torch_internals.cuda_is_started()
        facts = self.gpu.has_torch, has_cuda, self.rank.apparent
        if facts == self._told_facts and not is_final:
            return
        self._told_facts = facts
        job_spec.announce_rank(self.rank.apparent)
        if has_cuda or self.rank.world_size > 1:
            self.ask_for_analysis()
        if has_cuda:
            self.send(environment.device_properties())
        self.send(Environment(environment.describe(is_final)))
        if self.rank.world_size > 1:
            run_id = run_identity.id_of_ranks(self.rank.world_size)
            self.send(RankKnown(self.rank.number, self.rank.world_size, run_id))
        else:
            self.send(RankKnown(rank=0, world_size=1, run_id=""))

    # Our own time

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Leave some long work of ours out of the recorded span."""
        start = monotonic_ns()
        owner = self.owners.current_number()
        others_go_on = self.owners.are_others_open()
        try:
            yield
        finally:
            others_go_on |= self.owners.are_others_open()
            self.send(ProfilerPause(start, monotonic_ns(), owner, others_go_on))

    def call_untimed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run what the program calls on purpose: guarded, and on no line's time."""
        return self.recorder.call_untimed(self.guard(function), *arguments)

    # What the tracer and the probes report

    def set_next_tick(self) -> None:
        self.recorder.deadline = monotonic_ns() + TICK_NS

    def on_tick(self) -> None:
        self.set_next_tick()
        lock = self._controller.lock
        # A finalizer or a signal handler can run lines in the middle of our own work.
        if lock._is_owned() or not lock.acquire(blocking=False):
            return
        try:
            self._tick(monotonic_ns())
        finally:
            lock.release()

    def _tick(self, now: int) -> None:
        if not self.guard.has_failed:
            self.gpu.tick(now)
        if self.child and not self.activities.forbids_cuda_calls():
            self.child.tick(now)
        is_due = now - self._polled_at > POLL_NS
        if is_due and not self.guard.has_failed and not self.activities.is_capturing:
            self._polled_at = now
            self.tell_facts()
            self.client.poll()

    def _tick_if_due(self) -> None:
        """Tick for a loop in which no line is recorded, and so none gives a tick."""
        if monotonic_ns() >= self.recorder.deadline:
            self.on_tick()

    def _on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        for listener in self.gpu.boundary_listeners:
            listener(previous, node, is_line, start)

    def _on_call(self, code_id: int, nanoseconds: int) -> None:
        if nanoseconds >= 0:
            key = steps.FIRST_CALL_KEY + code_id
            is_picked = code_id in self.selection.picked
            self._controller.on_step(key, nanoseconds, is_picked=is_picked)
        if self.recorder.counting_only:
            self._tick_if_due()
        self._controller.on_outermost_call()

    def on_step(self, key: int, start: int = 0) -> None:
        if key <= steps.BACKWARD:
            self.ask_for_analysis()
        if key < steps.OPTIMIZER:
            self.on_mark("step")
        if not self.recorder.counting_only:
            self.recorder.step(key, start)
        nanoseconds = monotonic_ns() - start if start else 0
        self._controller.on_step(key, nanoseconds, is_picked=False)
        if not start:
            self._tick_if_due()

    def on_mark(self, tag: str) -> None:
        backend = self.gpu.backend
        if backend:
            backend.mark(tag)

    def on_pass(self, is_backward: bool) -> None:
        self.gpu.on_pass(is_backward)

    def on_empty_cache(self, entering: bool) -> None:
        backend = self.gpu.backend
        if backend and torch_internals.cuda_is_started():
            backend.on_empty_cache(entering)

    def on_collective(self) -> bool:
        """Return whether there are other ranks."""
        self.tell_facts()
        return self.rank.world_size > 1

    def on_ray_shutdown(self) -> None:
        self._controller.on_ray_shutdown()
