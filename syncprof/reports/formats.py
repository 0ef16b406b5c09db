"""The formats that a profile can be saved in.

Each is imported when it is needed, since some are slow to.
"""

from __future__ import annotations

from collections.abc import Callable

from syncprof.errors import SyncprofError
from syncprof.options import TRACE_ENDING, Files, ending_of
from syncprof.profile import Profile


def _json(profile: Profile, files: Files) -> bytes:
    return profile.to_json()


def _html(profile: Profile, files: Files) -> str:
    from syncprof.reports.html import page

    return page(profile)


def _markdown(profile: Profile, files: Files) -> str:
    from syncprof.reports.markdown import summary

    return summary(profile)


def _text(profile: Profile, files: Files) -> str:
    from syncprof.reports.terminal import plain

    return plain(profile, details=files.details)


def _csv(profile: Profile, files: Files) -> str:
    from syncprof.reports.csv import csv_text

    return csv_text(profile)


def _speedscope(profile: Profile, files: Files) -> str:
    from syncprof.reports.speedscope import speedscope

    return speedscope(profile)


def _lprof(profile: Profile, files: Files) -> bytes:
    from syncprof.reports.lprof import dump

    return dump(profile, files.lprof_times)


# By ending. A trace is made from the timelines, which a profile does not hold.
FORMATS: dict[str, Callable[[Profile, Files], str | bytes]] = {
    ".json": _json,
    ".html": _html,
    ".md": _markdown,
    ".txt": _text,
    ".csv": _csv,
    ".speedscope.json": _speedscope,
    ".lprof": _lprof,
}


def render(profile: Profile, path: str, files: Files | None = None) -> bytes:
    ending = ending_of(path)
    if ending == TRACE_ENDING:
        raise SyncprofError(
            f"cannot write {path}: a profile holds no timeline; ask for it when you run or import"
        )
    content = FORMATS[ending](profile, files or Files())
    return content.encode(errors="replace") if isinstance(content, str) else content
