"""Saves a live profile, and makes the text that the program is to print."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Collection

import msgspec

from syncprof.collector.ingest.result import Result
from syncprof.collector.ingest.session_state import SessionState
from syncprof.errors import describe_error
from syncprof.ipc.settings import Kernprof, Reply, Role, SessionSettings, Terminal
from syncprof.merge.ranks import merge_with_workers
from syncprof.model.text import clean
from syncprof.options import Files, is_profile_path, split_ending
from syncprof.profile import Notice, Profile, parse
from syncprof.reports import saving
from syncprof.reports.saving import Saved


def warning_line(code: str, message: str) -> str:
    return f"syncprof: warning [{code}]: {clean(message)}\n"


# Files


def files_of(settings: SessionSettings, rank: int | None) -> Files:
    return Files() if settings.is_private else settings.files.for_rank(rank)


def _save(
    result: Result,
    files: Files,
    settings: SessionSettings,
    *,
    is_snapshot: bool = False,
) -> Saved:
    def trace() -> bytes:
        from syncprof.reports.chrome import export

        return export(result.timelines, result.stacks, result.profile)

    render = saving.renderer(result.profile, files, trace)

    def content_of(path: str) -> bytes:
        # kernprof's file may have any name.
        if settings.kernprof and split_ending(path)[1].lower() in ("", ".lprof"):
            from syncprof.reports.lprof import dump

            return dump(result.profile, files.lprof_times, settings.kernprof.decorated)
        return render(path)

    return saving.save(result.profile, files, content_of, is_snapshot=is_snapshot)


def _is_published(profile: Profile, state: SessionState) -> bool:
    settings = state.settings
    if settings.is_private or settings.role is Role.ATTACHED:
        return False
    ranks = settings.job.ranks
    is_merge = state.remote_profiles or profile.ranks
    if ranks is not None and (profile.rank or 0) not in ranks and not is_merge:
        return False
    if settings.is_in_child:
        return profile.rank is not None
    if settings.role is not Role.DECORATORS:
        return True
    # Decorated functions that never ran need no report.
    return bool(
        profile.functions
        or (profile.children and settings.reports_children)
        or state.remote_profiles
        or settings.files.paths
        or any(notice.code == "window-missed" for notice in profile.warnings)
    )


def _save_own_rank(
    own: Result | None, merged: Result, settings: SessionSettings, *, is_snapshot: bool
) -> list[str]:
    """Give the first process files of its own, if it is a rank. Return the problems."""
    if not own or not own.profile.functions:
        return []
    if all(rank.rank != own.profile.rank for rank in merged.profile.ranks):
        return []
    files = files_of(settings, own.profile.rank)
    return _save(own, files, settings, is_snapshot=is_snapshot).problems


def save_snapshot(
    result: Result, state: SessionState, own: Result | None = None
) -> None:
    """Save the profile so far.

    A failure is not reported: the last save will meet it too, or not matter.
    """
    settings = state.settings
    _save_own_rank(own, result, settings, is_snapshot=True)
    if _is_published(result.profile, state):
        _save(
            result, files_of(settings, result.profile.rank), settings, is_snapshot=True
        )


def _merge_ray_workers(result: Result, state: SessionState) -> tuple[Result, Saved]:
    """Return the merge, and the JSON files that were saved for the workers."""
    sent = [parse(content, "a worker's profile") for content in state.remote_profiles]
    workers, merged = merge_with_workers(result.profile, sent)
    saved = Saved([], [])
    files = files_of(state.settings, None)
    files = files._replace(
        paths=tuple(filter(is_profile_path, files.paths)), rank_path=""
    )
    for worker in workers if len(workers) > 1 else ():
        own_result = result._replace(profile=worker)
        paths, problems = _save(own_result, files.for_rank(worker.rank), state.settings)
        saved.paths.extend(paths)
        saved.problems.extend(problems)
    return result._replace(profile=merged), saved


# Text


def _report(
    profile: Profile, details: bool, terminal: Terminal, saved: Collection[str]
) -> str:
    try:
        from syncprof.reports.terminal import text_for

        width, has_colour, encoding, directory = terminal
        text = text_for(profile, details, width, has_colour, encoding)
    except Exception as error:
        text = warning_line(
            "internal-error", f"the report failed: {describe_error(error)}"
        )
    for path in saved:
        name = (
            path.removeprefix(terminal.directory + os.sep)
            if terminal.directory
            else path
        )
        text += f"syncprof: saved {clean(name)}\n"
    return text


def _kernprof_text(
    profile: Profile, flags: Kernprof, times: str, saved: Collection[str]
) -> Reply:
    from syncprof.reports import lprof, sentences
    from syncprof.reports.view import View

    paths = [path for path in saved if path == flags.path] or list(saved)[-1:]
    if flags.verbosity < 0 or profile.rank or not paths:
        return Reply()
    path = clean(flags.path_as_typed if paths[0] == flags.path else paths[0])
    stdout = io.StringIO()
    print(f"Wrote profile results to {path!r}", file=stdout)
    if flags.verbosity > 0:
        lprof.show(
            profile,
            times,
            stdout,
            flags.decorated,
            output_unit=flags.unit_s,
            stripzeros=flags.skips_zero,
            summarize=flags.summarizes,
            rich=flags.is_rich,
        )
    else:
        print(
            f"Inspect results with:\npython -m line_profiler -rmt {path}", file=stdout
        )
    view = View(profile)
    if not view.has_gpu:
        return Reply(stdout.getvalue())
    headline = " ".join(sentences.sentences(view))
    return Reply(stdout.getvalue(), f"syncprof: times are {times}. {headline}\n")


def _warning_lines(notices: list[Notice]) -> str:
    kept = (notice for notice in notices if notice.code != "incomplete")
    return "".join(warning_line(notice.code, notice.message) for notice in kept)


def _text(profile: Profile, state: SessionState, saved: list[str]) -> Reply:
    settings = state.settings
    is_merge = profile.ranks or state.remote_profiles
    if not is_merge and (profile.rank or 0) != min(settings.job.ranks or [0]):
        return Reply()  # the first rank speaks for all
    unsaid = [
        notice for notice in profile.warnings if notice.code not in state.warnings
    ]
    if settings.kernprof:
        reply = _kernprof_text(
            profile, settings.kernprof, settings.files.lprof_times, saved
        )
        return reply._replace(stderr=reply.stderr + _warning_lines(unsaid))
    if not settings.terminal:
        return Reply(stderr=_warning_lines(unsaid))
    shown = msgspec.structs.replace(profile, warnings=unsaid)
    text = _report(shown, settings.files.details, settings.terminal, saved)
    if saved and profile.rank is not None and not is_merge:
        text += (
            f"syncprof: that was rank {profile.rank} of {profile.world_size}; "
            "`syncprof report` merges the ranks' files\n"
        )
    return Reply(stderr=text)


def publish(result: Result, state: SessionState, own: Result | None = None) -> Reply:
    """Save the files, and return the reply.

    `own` is this process's part of a job's result.
    """
    settings = state.settings
    if settings.role is Role.GATE:
        from syncprof.reports.gates import gate_failure

        profile = result.profile
        return Reply(profile=profile.to_json(), gate_failure=gate_failure(profile))

    is_published = _is_published(result.profile, state)
    files = files_of(settings, result.profile.rank)
    saved = Saved([], _save_own_rank(own, result, settings, is_snapshot=False))
    if state.remote_profiles:
        result, saved = _merge_ray_workers(result, state)
        files = files_of(settings, None)
    reply = Reply()
    if is_published:
        paths, problems = _save(result, files, settings)
        saved.paths.extend(paths)
        saved.problems.extend(problems)
        reply = _text(result.profile, state, saved.paths)
    if saved.problems:
        warning = warning_line("not-saved", "; ".join(saved.problems))
        reply = reply._replace(stderr=reply.stderr + warning)
    if settings.role is Role.BLOCK:
        reply = reply._replace(
            timelines=pickle.dumps((result.timelines, result.stacks))
        )
    return reply._replace(profile=result.profile.to_json())
