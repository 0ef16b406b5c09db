"""The job's side of `syncprof attach`. Until it is asked, it has a signal handler and nothing else."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from syncprof import api
from syncprof.errors import describe_error
from syncprof.recording import conductor, console, family, link, torch_internals
from syncprof.recording.environment import Rank
from syncprof.recording.guard import Guard
from syncprof.recording.imports import after_import
from syncprof.stream import door

# No scheduler or trainer uses it, and a process that does not handle it ignores it.
SIGNAL = getattr(signal, "SIGURG", 0)
MARK = "standby-syncprof"  # a mapping of this name shows from outside that a process stands by
_job = family.Job()


def _can_begin() -> bool:
    """If not, `attach` asks again."""
    return not torch_internals.is_being_imported() and not torch_internals.stream_is_capturing()


def _answer() -> None:
    with contextlib.suppress(OSError):  # it has given up
        # A process that is blocked in a wait gives no tick by itself.
        if (running := conductor.current()) and running.guest and running.guest.is_outside_callbacks:
            running.aside(running.on_tick)
        if conductor.current():
            door.knock(door.name_for_attach(os.getpid()), door.BUSY)
        elif _can_begin() and (terms := door.knock(door.name_for_attach(os.getpid()), door.HELLO, awaits_answer=True)):
            job = family.Job.decode(terms.decode())
            is_rank = not torch_internals.is_loader_worker()
            rank = job.rank if is_rank else Rank().apparent
            may_lead = is_rank and (job.pid == os.getpid() or family.may_lead())
            api.join_job(job._replace(patterns=job.patterns or _job.patterns, rank=rank), may_lead)


def _fail(error: BaseException) -> None:
    console.say(f"warning [internal-error]: syncprof could not be attached: {describe_error(error)}")


_guarded_answer = Guard(_fail)(_answer)
_answering = threading.Lock()


def answer(*_: object) -> None:
    if not _answering.locked():  # a second signal can interrupt the first one's handler
        with _answering:
            _guarded_answer()


def _hide_from_dynamo() -> None:
    for function in (answer, _guarded_answer):
        torch_internals.hide_from_dynamo(function.__code__)


def stand_by(job: family.Job) -> None:
    global _job
    was_standing_by, _job = _job.stands_by, job._replace(stands_by=True)
    api.stand_by()
    if not door.EXISTS or threading.current_thread() is not threading.main_thread():
        console.say("warning [not-standing-by]: standby needs Linux, and must begin in the main thread")
        return
    family.announce(_job._replace(folder=job.folder or "".join(sys.path[:1])), with_hook=True)
    if not was_standing_by:
        signal.signal(SIGNAL, answer)
        link.leave_mark(MARK)
        after_import("torch", _hide_from_dynamo)


def stand_by_for_variable() -> None:
    stand_by(family.announced() or family.Job())
