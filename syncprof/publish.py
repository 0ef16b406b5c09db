"""Saves a finished session's files and prints its report."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from syncprof import process
from syncprof.errors import SyncprofError
from syncprof.files import write_atomically
from syncprof.options import TRACE_ENDING, Options, ending_of

if TYPE_CHECKING:
    from syncprof.profile import Profile
    from syncprof.session import Session


def default_output(program: str) -> str:
    stem = os.path.basename(program.rstrip("/\\")).removesuffix(".py")
    return os.path.abspath(f"{stem if stem.strip('-.') else 'profile'}.syncprof.json")


def path_for_rank(path: str, rank: int | None) -> str:
    if rank is None:
        return path
    stem = path[: -len(ending_of(path))]
    return f"{stem}.rank{rank}{path[len(stem) :]}"


def trace_of(session: Session, profile: Profile) -> bytes:
    from syncprof.reports.chrome import export

    return export(session.timelines, session.engine.stacks, profile)


def _save(profile: Profile, paths: list[str], options: Options, session: Session | None) -> list[str]:
    """One file that cannot be written must not cost the others."""
    from syncprof.reports import render

    saved = []
    for path in paths:
        try:
            if ending_of(path) == TRACE_ENDING and session:
                write_atomically(path, trace_of(session, profile))
            else:
                write_atomically(path, render(profile, path, options.details, options.lprof_times))
            saved.append(path)
        except SyncprofError as error:
            process.say(f"warning [not-saved]: {error}")
    return saved


def save(profile: Profile, session: Session) -> list[str]:
    options, outputs = session.options, list(session.options.output)
    if profile.rank is not None and not outputs and not options.quiet:
        outputs = [default_output(sys.argv[0])]  # only one rank prints, so the others would be lost
    return _save(profile, [path_for_rank(path, profile.rank) for path in outputs], options, session)


def publish(session: Session, already_said: set[str]) -> None:
    profile, options = session.profile, session.options
    assert profile
    if options.ranks is not None and (profile.rank or 0) not in options.ranks and not session.remote_profiles:
        return
    outputs, saved = list(options.output), []
    if session.remote_profiles:
        from syncprof.integrations.ray import combine

        workers, profile = combine(profile, session.remote_profiles)
        session.profile = profile
        for worker in workers if len(workers) > 1 else ():
            paths = [path_for_rank(path, worker.rank) for path in outputs if ending_of(path) == ".json"]
            saved += _save(worker, paths, options, None)
        saved += _save(profile, outputs, options, None)
    else:
        saved = save(profile, session)
    is_printer = session.remote_profiles or (profile.rank or 0) == min(options.ranks or [0])
    if options.quiet or not is_printer:
        return
    import msgspec

    from syncprof.reports.terminal import show

    unsaid = [notice for notice in profile.warnings if notice.code not in already_said]
    show(msgspec.structs.replace(profile, warnings=unsaid), sys.stderr, options.details)
    for path in saved:
        process.say(f"saved {os.path.relpath(path) if path.startswith(os.getcwd() + os.sep) else path}")
    if saved and profile.rank is not None and not session.remote_profiles:
        process.say(f"that was rank {profile.rank} of {profile.world_size}; `syncprof report` merges the ranks' files")
