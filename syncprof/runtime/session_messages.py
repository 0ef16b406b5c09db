"""Tells the collector when each session records, and asks it for their profiles."""

from __future__ import annotations

import sys

from syncprof.errors import describe_error
from syncprof.ipc.messages import (
    Request,
    SessionDiscarded,
    SessionOpened,
    SessionPaused,
    SessionResumed,
    SettingsChanged,
)
from syncprof.ipc.settings import Reply
from syncprof.runtime import console
from syncprof.runtime.collector_client import CollectorLost
from syncprof.runtime.error_guard import ErrorGuard, hide_our_frames, is_programs
from syncprof.runtime.instruments import Instruments
from syncprof.runtime.session import Session

MAX_INTERRUPTIONS = 3  # of a wait for the collector, which saves all the same


def announce(instruments: Instruments, session: Session) -> None:
    instruments.send(SessionOpened(session.number, session.settings()))


def send_settings(instruments: Instruments, session: Session) -> None:
    instruments.send(SettingsChanged(session.number, session.settings()))


def resume(instruments: Instruments, sessions: list[Session]) -> None:
    sessions = [each for each in sessions if each.is_open and not each.is_recording]
    if not sessions:
        return
    now = instruments.recorder.settle()
    counters = instruments.client.shared.counters()
    for session in sessions:
        session.is_recording = True
        first_step = session.window.first_step
        instruments.send(SessionResumed(session.number, now, counters, first_step))


def pause(instruments: Instruments, sessions: list[Session]) -> None:
    sessions = [session for session in sessions if session.is_recording]
    if not sessions:
        return
    now = instruments.recorder.settle()
    counters = instruments.client.shared.counters()
    for session in sessions:
        session.is_recording = False
        instruments.send(SessionPaused(session.number, now, counters))


def discard(instruments: Instruments, session: Session) -> None:
    session.is_recording = False
    instruments.send(SessionDiscarded(session.number))


def ask(instruments: Instruments, request: Request, session: Session) -> Reply:
    """Have the collector "peek" at a session, "save" it or "finish" it.

    An exception that the program gets meanwhile is raised once the reply is there.
    """
    interruptions: list[BaseException] = []

    def postpone(interruption: BaseException) -> None:
        if not is_programs(interruption):
            raise interruption
        hide_our_frames(interruption)
        interruptions.append(interruption)
        if len(interruptions) >= MAX_INTERRUPTIONS:
            raise interruption

    instruments.tell_facts(is_final=request == "finish")
    send_settings(instruments, session)
    if session.role.is_child and request != "peek" and not session.after_finish:
        instruments.client.post(request, session.number)  # the first process waits
        return Reply()
    reply = instruments.client.ask(request, session.number, postpone)
    if request == "finish":
        session.reply = reply
    console.write(session.stdout, reply.stdout)
    console.write(sys.stderr, reply.stderr)
    if interruptions:
        raise interruptions[0]
    return reply


def guard_for_profile(session: Session) -> ErrorGuard:
    """Return a guard of its own, since a profile is asked for even after a failure."""

    def warn(error: BaseException) -> None:
        if isinstance(error, CollectorLost):
            session.warn("collector-failed", f"the report is lost: {error}")
        else:
            reason = describe_error(error)
            session.warn("internal-error", f"the report is lost: {reason}")

    return ErrorGuard(warn)
