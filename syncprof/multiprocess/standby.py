"""The job's side of `syncprof attach`.

Until it is asked, it has a signal handler and nothing else.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from syncprof.errors import describe_error
from syncprof.ipc import handoff
from syncprof.ipc.memory import leave_mark
from syncprof.runtime import console, job_spec, torch_internals
from syncprof.runtime.controller import controller
from syncprof.runtime.environment import Rank
from syncprof.runtime.error_guard import ErrorGuard
from syncprof.runtime.import_hooks import after_import
from syncprof.runtime.job_spec import JobSpec
from syncprof.runtime.process_session import process_session
from syncprof.unpatched import Lock

# No scheduler or trainer uses it, and a process that does not handle it ignores it.
SIGNAL = getattr(signal, "SIGURG", 0)
MARK = "standby-syncprof"  # a mapping of this name shows from outside that a process stands by
_job = JobSpec()


def _can_begin() -> bool:
    """Tell whether recording can begin now. If not, `attach` asks again."""
    if controller.lock._is_owned():
        return False
    return (
        not torch_internals.is_being_imported()
        and not torch_internals.stream_is_capturing()
    )


def _answer() -> None:
    with contextlib.suppress(OSError):  # it has given up
        # A process that is blocked in a wait gives no tick by itself.
        instruments = controller.instruments
        if instruments and instruments.child and instruments.child.is_outside_callbacks:
            instruments.call_untimed(instruments.on_tick)
        address = handoff.address_for_attach(os.getpid())
        if controller.instruments:
            handoff.send(address, handoff.BUSY)
        elif _can_begin():
            encoded = handoff.send(address, handoff.HELLO, awaits_answer=True)
            if encoded:
                _join(JobSpec.decode(encoded.decode()))


def _join(job: JobSpec) -> None:
    is_worker = torch_internals.is_loader_worker()
    rank = Rank().apparent if is_worker else job.rank
    may_lead = not is_worker and (job.pid == os.getpid() or job_spec.may_lead())
    job = job._replace(patterns=job.patterns or _job.patterns, rank=rank)
    process_session.join_job(job, may_lead=may_lead)


def _fail(error: BaseException) -> None:
    console.say(
        f"warning [internal-error]: syncprof could not be attached: {describe_error(error)}"
    )


_guarded_answer = ErrorGuard(_fail)(_answer)
_answering = Lock()


def answer(*_: object) -> None:
    if not _answering.locked():  # a second signal can interrupt the first one's handler
        with _answering:
            _guarded_answer()


def _hide_from_dynamo() -> None:
    for function in (answer, _guarded_answer):
        torch_internals.hide_from_dynamo(function.__code__)


def stand_by(job: JobSpec) -> None:
    global _job
    was_standing_by = _job.stands_by
    _job = job._replace(stands_by=True)
    process_session.stands_by = True
    if not handoff.EXISTS or threading.current_thread() is not threading.main_thread():
        console.say(
            "warning [not-standing-by]: standby needs Linux, and must begin in the main thread"
        )
        return
    job_spec.announce(
        _job._replace(directory=job.directory or "".join(sys.path[:1])), with_hook=True
    )
    if not was_standing_by:
        signal.signal(SIGNAL, answer)
        leave_mark(MARK)
        after_import("torch", _hide_from_dynamo)


def stand_by_for_variable() -> None:
    stand_by(job_spec.announced() or JobSpec())
