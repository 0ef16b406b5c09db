"""The decorator, the context manager and their relatives."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from time import monotonic_ns
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from syncprof.errors import SyncError, describe_error
from syncprof.importing import import_ours
from syncprof.model import steps
from syncprof.options import Options, is_enabled
from syncprof.recording import conductor, console, family
from syncprof.recording.conductor import Conductor
from syncprof.recording.environment import Rank
from syncprof.recording.guard import programs_part
from syncprof.recording.imports import after_import
from syncprof.recording.lines.selection import Selection
from syncprof.recording.lines.targets import absolute, functions_of
from syncprof.recording.link import CollectorLost
from syncprof.recording.session import Session

T = TypeVar("T")
BRIEF_NS, BRIEF_BLOCKS = 1_000_000_000, 2  # after this many short blocks, the next is taken to be short too


class PlugIn:
    """How an integration joins in. It is loaded once the program has imported its library."""

    def on_decorated(self, function: FunctionType, options: Options) -> None: ...

    def on_session(self, session: Session) -> None: ...

    def reports_here(self) -> bool:
        """Whether a child process records all the same."""
        return False


_PLUG_IN_MODULES = {"ray": "syncprof.integrations.ray", "IPython": "syncprof.integrations.cells"}
_plug_ins: dict[str, PlugIn] = {}

# The session of decorated functions, which lasts until exit: started by `syncprof run` or the first decorator.
_main: Session | None = None
_is_run = _stands_by = False
_decorated: dict[tuple[str, int, str], CodeType] = {}
_open_blocks: dict[Session, tuple[Conductor, int]] = {}
_brief_blocks = 0


def _plug_in(library: str) -> PlugIn:
    if library not in _plug_ins:
        _plug_ins[library] = import_ours(_PLUG_IN_MODULES[library]).PlugIn()
    return _plug_ins[library]


def _loaded_plug_ins() -> list[PlugIn]:
    return [_plug_in(library) for library in _PLUG_IN_MODULES if library in sys.modules]


def _with_plug_ins(running: Conductor, action: Callable[[PlugIn], None]) -> None:
    for library in _PLUG_IN_MODULES:
        running.at_end(after_import(library, running.guard(lambda library=library: action(_plug_in(library)))))


def _is_left_out(options: Options) -> bool:
    rank = Rank()
    return options.ranks is not None and rank.world_size > 1 and rank.number not in options.ranks and not options.stop


def _conductor(is_brief: bool = False, job: family.Job | None = None, may_lead: bool = False) -> Conductor | None:
    try:
        return conductor.get(is_brief, job, may_lead)
    except CollectorLost:
        return None  # the job's report has been made
    except Exception as error:
        if programs_part(error)[0]:
            raise
        console.say(f"warning [internal-error]: syncprof did not start: {describe_error(error)}")
        return None


def _join(running: Conductor, session: Session) -> None:
    _with_plug_ins(running, lambda plug_in: plug_in.on_session(session))
    running.join(session)


def _take_everything(running: Conductor, options: Options) -> None:
    running.selection.take_everything(True)
    running.selection.follows_libraries = options.libraries
    running.tracer.leave_out_callers()


def _announce(running: Conductor, options: Options, patterns: Iterable[str] = ()) -> None:
    door = running.link.door * options.children
    job = family.Job(door, options.for_children(), tuple(patterns), _is_run, folder=sys.path[0] if sys.path else "")
    if door:
        family.announce(job._replace(rank=running.rank.apparent), with_hook=_is_run)


def _why_unseen(running: Conductor, options: Options) -> str:
    if not options.children:
        return "--no-children was given"
    if not running.link.door:
        return "children are followed only on Linux, by a collector process"
    return "a child is not followed under another Python, with -I, -E or -S, or with an environment of its own"


def start_run(session: Session, patterns: list[str]) -> None:
    global _main, _is_run
    _is_run = True
    family.claim(None)
    family.withdraw()
    if (running := conductor.current()) and running.guest:  # of another run, whose child this one is
        running.guest.leave()
    if is_enabled() and not _is_left_out(session.options) and (running := _conductor()):
        _take_everything(running, session.options)
        running.selection.choose_patterns(patterns)
        _main = session
        session.terms |= {"may_yield": True, "expects_children": _why_unseen(running, session.options)}
        _announce(running, session.options, running.selection.patterns)
        _join(running, session)


def stand_by() -> None:
    """Decorators choose what an attach will record, and start nothing."""
    global _stands_by
    _stands_by = True


def join_job(job: family.Job, may_lead: bool, parents: Selection | None = None) -> None:
    """Record for the report of the job's first process, or of `syncprof attach`. `parents` is for a forked child."""
    global _main, _is_run
    options = Options(**job.options)
    if conductor.current() or not job.door or not is_enabled() or _is_left_out(options):
        return
    if not (running := _conductor(False, job, may_lead)):
        return
    selection, before = running.selection, _main
    selection.is_guests = True
    if parents:
        selection.inherit(parents)
    elif job.is_run or job.is_attach:
        selection.take_everything(True)
        selection.follows_libraries = options.libraries
        selection.choose_patterns(job.patterns)
        selection.command = "" if family.is_of_multiprocessing() else family.command()
    for (_, _, name), code in _decorated.items():
        selection.choose(code, name)
    if parents and parents.follows_libraries:  # under a trainer's callback, which cannot name the dataset's code
        selection.take_everything(True)
        selection.follows_libraries = True
    _main = Session(options)
    _main.is_guest, _main.terms["publishes"] = True, "if-asked" if job.is_attach else "if-rank"
    if job.is_attach:  # which leaves the process as it was
        running.tracer.look_for_steps_inside_callers()
        running.at_end(lambda: globals().update(_main=before))
    elif announced := family.announced():
        _is_run = announced.is_run
        family.claim(None) if _is_run else None
        family.announce(announced._replace(rank=running.rank.apparent))
    _join(running, _main)


def _follow_fork(parents: Conductor, sessions: list[Session]) -> None:
    selection, caller = parents.selection, sys._getframe(1).f_back
    followed = next((session for session in sessions if session.options.children and not session.is_gate), None)
    is_for_exec = caller is not None and caller.f_code.co_name == "_execute_child"
    if followed and not is_for_exec and (selection.everything or selection.has_picked or selection.patterns):
        job = family.Job(parents.link.door, followed.options.for_children(), rank=parents.rank.apparent)
        join_job(job._replace(is_attach=_stands_by or not family.announced()), False, selection)


conductor.in_forked_child.append(_follow_fork)


def choose(functions: Iterable[tuple[CodeType, str]], options: Options) -> None:
    """All decorators feed one session, so their options are merged."""
    global _main
    functions = list(functions)
    new = [(code, name) for code, name in functions if _decorated.get(_key(code, name)) is not code]
    _decorated.update({_key(code, name): code for code, name in functions})
    if not functions or (_stands_by and not _is_recorded_here()):
        return
    if not _is_recorded_here() and family.is_child(functions[0][0].co_filename):
        if not any(plug_in.reports_here() for plug_in in _loaded_plug_ins()):
            if _main is None and (job := family.announced()):
                join_job(job, family.may_lead())
            if not _is_recorded_here():
                return
    is_recorded_here = _is_recorded_here()
    for code, _ in functions:
        family.claim(code.co_filename)
    is_first = _main is None and not _is_run and not _is_left_out(options)
    running = _conductor() if is_first else conductor.current()
    if running:
        narrows = running.selection.everything and is_recorded_here
        running.aside(_select, running, new)
        if is_first:
            _main = Session(options)
            _main.terms["publishes"], _main.is_suspended = "if-any", bool(_open_blocks) and not options.output
            _main.terms["may_yield"] = True
            _announce(running, options)
            _join(running, _main)
        elif _main and is_recorded_here:
            _reconfigure(running, _main, options, narrows, bool(new))
    elif _main and new and _main.answer:
        _main.warn(
            "window-missed", f"{new[0][1]} was decorated after the window of steps had ended, so it is not recorded"
        )


def _is_recorded_here() -> bool:
    return _main is not None and _main.keeper is not None


def _key(code: CodeType, name: str) -> tuple[str, int, str]:
    return absolute(code.co_filename), code.co_firstlineno, name


def _select(running: Conductor, functions: list[tuple[CodeType, str]]) -> None:
    was_everything = running.selection.everything
    for code, name in functions:
        running.selection.choose(code, name)
    running.tracer.reselect(None if was_everything else [code for code, _ in functions])


def _reconfigure(running: Conductor, session: Session, options: Options, narrows: bool, has_new: bool) -> None:
    merged, conflicts = session.options.merged(options)
    if conflicts:
        session.warn("options-conflict", f"one process has one {', '.join(conflicts)}; the first one given is used")
    if "kernprof" in session.terms:
        session.terms["kernprof"]["decorated"] = list(_decorated)
    if merged != session.options or has_new:
        # What came before the first decoration, or before a window was asked for, is nobody's.
        discards = narrows or (merged.has_window and not session.options.has_window)
        session.options = merged
        running.configure(session, discards)
        if (job := family.announced()) and job.pid == os.getpid():
            family.announce(job._replace(door=job.door * merged.children, options=merged.for_children()))


def decorate(target: T, options: Options) -> T:
    """Returns its argument: the code is recorded where it runs, so there is no wrapper to behave differently."""
    if is_enabled():
        functions = functions_of(target)
        choose(((function.__code__, function.__qualname__) for function in functions), options)
        merged = _main.options.merged(options)[0] if _main else options
        if running := conductor.current():
            _with_plug_ins(running, lambda plug_in: [plug_in.on_decorated(f, merged) for f in functions] and None)  # type: ignore[arg-type, func-returns-value]
    return target


def step(key: int = steps.EXPLICIT) -> None:
    if running := conductor.current():
        running.aside(running.on_step, key)


def mark_section(frame: FrameType, is_open: bool) -> None:
    """kernprof's `with profile:` and enable(): the frame's lines go into the run's own profile."""
    if running := conductor.current():
        was_everything = running.selection.everything
        running.selection.take_everything(False)
        running.selection.open_block(frame.f_code) if is_open else running.selection.close_block(frame.f_code)
        running.aside(running.tracer.reselect, None if was_everything else [frame.f_code])


def open_session(
    session: Session, targets: Iterable[object] = (), frame: FrameType | None = None, everything: bool = False
) -> None:
    """Start a session with an end of its own: a block, a cell or a trainer's callback."""
    if not is_enabled() or _is_left_out(session.options):
        return
    functions = [(f.__code__, f.__qualname__) for target in targets for f in functions_of(target)]
    is_likely_brief = frame is not None and _brief_blocks >= BRIEF_BLOCKS and Rank().world_size == 1
    if not (running := _conductor(not session.options.output and (session.is_gate or is_likely_brief))):
        return
    selection = running.selection
    if frame:
        selection.open_block(frame.f_code, is_choice=not session.is_gate)
    if not (session.is_gate and selection.everything):
        for code, name in [*functions, *((code, key[2]) for key, code in _decorated.items())]:
            running.aside(selection.choose, code, name)
        selection.take_everything(False)
    if everything:
        _take_everything(running, session.options)
    selection.follows_libraries |= session.follows_libraries and session.options.libraries
    if family.is_child(frame.f_code.co_filename if frame else ""):
        session.terms["publishes"] = "if-rank"
    session.terms["keeps_timelines"] = not session.is_gate
    # What a block reports need not be reported again at exit.
    if _main and not _is_run and not _main.is_guest and not _main.options.output and not session.is_gate:
        _main.is_suspended = _main.terms["was_suspended"] = True
    _open_blocks[session] = running, monotonic_ns()
    _join(running, session)  # first, so that a suspended session does not see the block's frame
    running.aside(running.tracer.reselect)


def close_session(session: Session, frame: FrameType | None = None) -> None:
    global _brief_blocks
    if session not in _open_blocks:
        return
    running, began = _open_blocks.pop(session)
    _brief_blocks = (_brief_blocks + 1) * (monotonic_ns() - began < BRIEF_NS)
    if frame:
        running.selection.close_block(frame.f_code)
    session.finish()
    if _main and all(block.is_gate for block in _open_blocks):
        _main.is_suspended = False
    if running is conductor.current():
        if not session.is_gate and not (frame and _open_blocks):
            running.selection.take_everything(False)
            running.selection.follows_libraries = False
        running.aside(running.tracer.reselect)
        running.aside(running.update)


class Profiler:
    """What `syncprof(...)` returns: a decorator with options, and a context manager."""

    _is_gate = False

    def __init__(self, options: Options) -> None:
        self.options = options
        self._entered: list[tuple[Session, FrameType]] = []

    def __call__(self, target: T) -> T:
        return decorate(target, self.options)

    def __enter__(self) -> Session:
        return self.enter(sys._getframe(1))

    def enter(self, frame: FrameType) -> Session:
        while frame.f_back and frame.f_code.co_name == "enter_context":  # contextlib.ExitStack
            frame = frame.f_back
        session = Session(self.options)
        session.is_gate = self._is_gate
        self._entered.append((session, frame))
        open_session(session, frame=frame)
        return session

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        close_session(*self._entered.pop())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options,)


class NoSyncs(Profiler):
    _is_gate = True

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        session = self._entered[-1][0]
        super().__exit__(kind, error, traceback)
        if kind is None:
            raise_objection(session)


def raise_objection(gate: Session) -> None:
    objection = gate.answer.get("objection", "no_syncs() got no records, so it cannot vouch for this block")
    if is_enabled() and objection:
        raise SyncError(objection)
