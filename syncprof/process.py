"""The process around a recording: its exit, its signals and its children."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from typing import Any

from syncprof.device import torch_private

PARENT_VARIABLE = "SYNCPROF_PARENT"
STUCK_S = 2.0  # for the main thread to answer SIGTERM by itself
SAVE_S = 20.0  # for saving, which a hung GPU would block for ever

_is_forked = _is_terminating = False
_handles_termination = False
_watcher_is_saving = threading.Event()


def say(message: str) -> None:
    try:
        print(f"syncprof: {message}", file=sys.stderr or sys.__stderr__, flush=True)
    except (OSError, ValueError):  # stderr is closed, and there is nowhere else to say it
        return


def describe_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    if os.environ.get("SYNCPROF_DEBUG"):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}{where}"


def came_from_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread happens to be, but its exception is the program's."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


# Children


def _identity() -> str:
    """Ranks that a launcher starts from the program itself are peers, not children."""
    return f"{os.environ.get('RANK', '').strip()}.{os.environ.get('LOCAL_RANK', '').strip()}"


def claim(file: str | None) -> None:
    """Tell children that this process reports on `file`, or with None, on everything."""
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE) or " ").split(" ")
    claimed = claimed if pid == str(os.getpid()) else []
    token = "*" if file is None else _token(file)
    if token not in claimed:
        os.environ[PARENT_VARIABLE] = " ".join([str(os.getpid()), _identity(), *claimed, token])


def _token(file: str) -> str:
    return f"{zlib.crc32(os.path.realpath(file).encode(errors='replace')):x}"


def is_child(file: str) -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and hasattr(multiprocessing, "parent_process"):
        if multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False):
            return True
    pid, identity, *claimed = (os.environ.get(PARENT_VARIABLE, "") + " ").split(" ")
    is_claimed = "*" in claimed or _token(file) in claimed
    return _is_forked or (pid != str(os.getpid()) and identity == _identity() and is_claimed)


def _after_fork() -> None:
    global _is_forked
    from syncprof import engine

    _is_forked = True
    if running := engine.current():
        running.abandon()
    release_termination()


# Steps


def _after_optimizer_step(optimizer: object, *_: object) -> None:
    if not torch_private.is_compiling():
        step("optimizer", id(optimizer))


def step(source: str, key: object = None) -> None:
    from syncprof import engine

    if running := engine.current():
        running.guarded(running.step)(source, key)


@functools.cache
def count_optimizer_steps() -> None:
    """Once for good: removing the hook would make a compiled optimizer recompile."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    for function in (_after_optimizer_step, step):
        torch_private.hide_from_dynamo(function.__code__)
    register_optimizer_step_post_hook(_after_optimizer_step)


# Exit


def finish_sessions() -> None:
    from syncprof import engine

    running = engine.current()
    for session in reversed(running.sessions[:] if running else []):
        session.finish()


def _at_exit() -> None:
    finish_sessions()
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        # CPython ends by SIGINT after an unhandled Ctrl-C, but forgets that when code runs from a
        # string, as it does in our imports. Raising one from a string reminds it.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


@functools.cache
def _register() -> None:
    atexit.register(_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def guard_exit() -> None:
    """Make sure that open sessions are saved however the program ends."""
    global _handles_termination
    _register()
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_termination)
        _handles_termination = True
        if "torch" in sys.modules:
            watch_for_stuck_termination()


def release_termination() -> None:
    global _handles_termination
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is _on_termination:
        if _watcher_pipe.cache_info().currsize:
            sys.modules["faulthandler"].unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _handles_termination = False


def _on_termination(*_: Any) -> None:
    global _is_terminating
    from syncprof import engine

    if signal.getsignal(signal.SIGTERM) is not _on_termination:
        return  # a later handler passes the signal on to us, and it decides whether the program ends
    running = engine.current()
    if _watcher_is_saving.is_set() and not (running and running.is_cutting_here):
        time.sleep(2 * SAVE_S)  # the program must not run on meanwhile
    if _is_terminating:
        return
    _is_terminating = True
    if running and running.is_cutting_here:
        running.after_cut.append(_save_and_die)
    else:
        _save_and_die()


def _save_and_die() -> None:
    try:
        finish_sessions()
    finally:
        _die()


def _die() -> None:
    import ctypes

    # signal.signal() works only in the main thread.
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(0))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SAVE_S)


@functools.cache
def _watcher_pipe() -> int:
    readable, writable = os.pipe()
    os.set_blocking(writable, False)

    def watch() -> None:
        global _is_terminating
        while os.read(readable, 65536):
            time.sleep(STUCK_S)
            if signal.getsignal(signal.SIGTERM) is _on_termination:
                if not _is_terminating:
                    _is_terminating = True
                    _watcher_is_saving.set()
                    _thread.start_new_thread(_save_and_die, ())
                time.sleep(SAVE_S)
                _die()

    _thread.start_new_thread(watch, ())
    return writable


def watch_for_stuck_termination() -> None:
    """Python runs no handler while the main thread is inside a collective or a sync.

    faulthandler's is in C, and what it writes to a pipe wakes a thread that can save instead.
    """
    import faulthandler

    if _handles_termination and not _is_forked and signal.getsignal(signal.SIGTERM) is _on_termination:
        faulthandler.register(signal.SIGTERM, _watcher_pipe(), all_threads=False, chain=True)
