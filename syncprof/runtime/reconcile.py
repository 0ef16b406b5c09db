"""Works out from the open sessions what to record, and sets the instruments to that."""

from __future__ import annotations

from typing import NamedTuple

from syncprof.ipc.settings import Role
from syncprof.runtime import session_messages
from syncprof.runtime.instruments import Instruments
from syncprof.runtime.session import Session
from syncprof.runtime.tracing.selection import Wanted


class WindowEnds(NamedTuple):
    """The sessions whose windows of steps have ended."""

    final: list[Session]
    provisional: list[Session]  # unless better steps turn up


def reconcile(
    instruments: Instruments, sessions: list[Session], ends: WindowEnds
) -> None:
    """Bring the instruments in line with the open sessions.

    Only the controller calls this, under its lock. It adds to `ends`.
    """
    has_new_selection = instruments.selection.apply(_wanted_by(sessions))
    _suspend_under_blocks(sessions)
    recorded = _advance_windows(instruments, sessions, ends)
    paused = [session for session in sessions if session not in recorded]
    session_messages.pause(instruments, paused)

    has_gate = any(session.role is Role.GATE for session in recorded)
    instruments.gpu.provide([session.options for session in recorded], is_gate=has_gate)

    counts_only = not recorded
    if instruments.recorder.counting_only != counts_only:
        instruments.activities.reset()
    set_call_reports(instruments, sessions)
    instruments.set_next_tick()
    if has_new_selection:
        instruments.tracer.reselect()
    if recorded or any(session.options.has_window for session in sessions):
        instruments.tracer.attach(counting_only=counts_only)
    else:
        instruments.tracer.detach()
    session_messages.resume(instruments, recorded)


def set_call_reports(instruments: Instruments, sessions: list[Session]) -> None:
    instruments.recorder.reports_calls = any(
        session.window.counts_calls or session.on_call for session in sessions
    )


def _wanted_by(sessions: list[Session]) -> Wanted:
    """Return all that any of them wants."""
    everything = any(session.wanted.everything for session in sessions)
    choosers = [s for s in sessions if s.role is not Role.GATE or not everything]
    return Wanted(
        everything=everything,
        libraries=any(s.wanted.libraries and s.options.libraries for s in sessions),
        patterns=tuple(each for s in sessions for each in s.wanted.patterns),
        functions=tuple(each for s in choosers for each in s.wanted.functions),
        blocks=tuple(each for s in sessions for each in s.wanted.blocks),
        gates=tuple(each for s in sessions for each in s.wanted.gates),
    )


def _suspend_under_blocks(sessions: list[Session]) -> None:
    """Suspend the process's session where a block replaces it.

    A block that covers all threads reports the decorated functions itself.
    """
    blocks = [session for session in sessions if session.role is Role.BLOCK]
    covers_all = any(not block.owner for block in blocks)
    for session in sessions:
        session.is_suspended = session.leaves_out_blocks and covers_all
        if session.leaves_out_blocks and blocks:
            session.has_met_block = True


def _advance_windows(
    instruments: Instruments, sessions: list[Session], ends: WindowEnds
) -> list[Session]:
    """Return the sessions that record now."""
    selection = instruments.selection
    is_guess = not selection.has_picked
    recorded = []
    for session in sessions:
        change = session.window.advance(is_guess, selection.sources.seems_to_train)
        if change.discards:
            session_messages.discard(instruments, session)
        if change.records and not session.is_suspended:
            recorded.append(session)
        if change.has_ended and change.is_provisional:
            ends.provisional.append(session)
        elif change.has_ended:
            ends.final.append(session)
    return recorded
