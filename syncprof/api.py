"""The decorator, the context manager and their relatives."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from syncprof import engine, is_enabled, process
from syncprof.environment import Rank
from syncprof.errors import SyncError
from syncprof.integrations import ray
from syncprof.lines.selection import absolute
from syncprof.lines.targets import functions_of
from syncprof.options import Options
from syncprof.session import Session

T = TypeVar("T")

# The session of decorated functions, which lasts until exit: started by `syncprof run` or the first decorator.
_main: Session | None = None
_is_run = False
_decorated: dict[int, tuple[CodeType, str]] = {}
_open_blocks: list[Session] = []


def _is_left_out(options: Options) -> bool:
    rank = Rank()
    return options.ranks is not None and rank.world_size > 1 and rank.number not in options.ranks


def _has_something_to_say(session: Session) -> bool:
    assert session.profile
    was_missed = any(notice.code == "window-missed" for notice in session.profile.warnings)
    return bool(session.profile.functions or session.remote_profiles or session.options.output or was_missed)


def start_run(options: Options, patterns: Iterable[str]) -> Session | None:
    global _main, _is_run
    _is_run = True
    process.claim(None)
    if not is_enabled() or _is_left_out(options):
        return None
    selection = engine.get().selection
    selection.everything = True
    selection.choose_patterns(patterns)
    _main = Session(options)
    _main.start()
    return _main


def _configure(options: Options) -> None:
    """All decorators feed one session, so their options are merged."""
    global _main
    if _main is None and not _is_run and not _is_left_out(options):
        _main = Session(options)
        _main.publishes = _has_something_to_say
        _main.is_suspended = bool(_open_blocks) and not options.output
        ray.serve_driver(_main)
        _main.start()
    elif _main and not _main.is_finished:
        session = _main
        merged, conflicts = session.options.merged(options)
        if conflicts:
            session.warn("options-conflict", f"one process has one {', '.join(conflicts)}; the first one given is used")
        if merged != session.options:
            session.engine.guarded(session.engine.cut)(lambda: session.reconfigure(merged))


def choose(functions: Iterable[tuple[CodeType, str]], options: Options) -> None:
    functions = list(functions)
    is_new = any(id(code) not in _decorated for code, _ in functions)
    _decorated.update({id(code): (code, name) for code, name in functions})
    if not functions or (process.is_child(functions[0][0].co_filename) and not _is_run_here() and not ray.is_worker()):
        return
    for code, _ in functions:
        process.claim(code.co_filename)
    _configure(options)
    if (running := engine.current()) and is_new:
        if running.selection.everything and _main and _is_run_here():
            running.guarded(_main.forget_start_up)()
        for code, name in functions:
            running.selection.choose(code, name)
        running.guarded(running.reselect)()


def _is_run_here() -> bool:
    return _main is not None and _main.engine is engine.current()


def decorate(target: T, options: Options) -> T:
    """Returns its argument: the code is recorded where it runs, so there is no wrapper to behave differently."""
    if is_enabled():
        functions: list[FunctionType] = functions_of(target)
        for function in functions:
            ray.tag(function, _main.options.merged(options)[0] if _main else options)
        choose(((function.__code__, function.__qualname__) for function in functions), options)
    return target


def decorated_functions() -> list[tuple[str, int, str]]:
    return [(absolute(code.co_filename), code.co_firstlineno, name) for code, name in _decorated.values()]


def mark_section(frame: FrameType, is_open: bool) -> None:
    """kernprof's `with profile:` and enable(): the frame's lines go into the run's own profile."""
    if running := engine.current():
        running.selection.everything = False
        running.selection.open_block(frame.f_code) if is_open else running.selection.close_block(frame.f_code)
        running.guarded(running.reselect)()


def open_session(
    session: Session, targets: Iterable[object] = (), frame: FrameType | None = None, everything: bool = False
) -> None:
    """Start a session with an end of its own: a block, a cell or a trainer's callback."""
    if not is_enabled() or _is_left_out(session.options):
        return
    functions = [(f.__code__, f.__qualname__) for target in targets for f in functions_of(target)]
    running = engine.get()
    for code, name in [*functions, *_decorated.values()]:
        running.selection.choose(code, name)
    running.selection.everything = everything
    if frame:
        running.selection.open_block(frame.f_code)
    if process.is_child(frame.f_code.co_filename if frame else ""):
        session.publishes = lambda finished: bool(finished.profile and finished.profile.rank is not None)
    ray.serve_driver(session)
    # What a block reports need not be reported again at exit.
    if _main and not _is_run and not _main.options.output:
        _main.is_suspended = True
    _open_blocks.append(session)
    caller: FrameType | None = sys._getframe()
    while everything and caller:
        running.selection.left_out.add(id(caller.f_code))
        caller = caller.f_back
    session.start()


def close_session(session: Session, frame: FrameType | None = None) -> None:
    if session not in _open_blocks:
        return
    _open_blocks.remove(session)
    if _main and not _open_blocks:
        _main.is_suspended = False
    running = session.engine
    if frame:
        running.selection.close_block(frame.f_code)
        running.guarded(running.reselect)()
    if session.is_finished and running is engine.current():
        running.guarded(running.cut)(lambda: None)
    session.finish()
    running.selection.everything = False
    running.selection.left_out.clear()
    running.guarded(running.reselect)()


class Profiler:
    """What `syncprof(...)` returns: a decorator with options, and a context manager."""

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
        self._entered.append((session, frame))
        open_session(session, frame=frame)
        return session

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        close_session(*self._entered.pop())

    def __reduce__(self) -> tuple[Any, ...]:
        return Profiler, (self.options,)


class NoSyncs(Profiler):
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        from syncprof.reports.gates import describe, gated_syncs

        session = self._entered[-1][0]
        super().__exit__(kind, error, traceback)
        if kind is not None or not is_enabled():
            return
        if session.profile is None or session.profile.blocked_s is None:
            raise SyncError("no_syncs() measured no GPU, so it cannot vouch for this block")
        if found := gated_syncs(session.profile):
            listed = describe(session.profile, [(sync, sync.count) for sync in found], "")
            raise SyncError(f"the block waits for the GPU:\n{listed}")
