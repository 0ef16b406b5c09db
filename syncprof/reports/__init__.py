"""One file a format. They read only the profile, except the trace export, which reads the timeline."""

from __future__ import annotations

from syncprof.errors import SyncprofError
from syncprof.options import ending_of
from syncprof.profile import Profile


def render(
    profile: Profile, path: str, details: bool = False, lprof_times: str = "adjusted"
) -> bytes:
    ending = ending_of(path)
    if ending == ".json":
        return profile.to_json()
    if ending == ".lprof":
        from syncprof.reports.lprof import dump

        return dump(profile, lprof_times)
    if ending == ".html":
        from syncprof.reports.html import page

        text = page(profile)
    elif ending == ".md":
        from syncprof.reports.markdown import summary

        text = summary(profile)
    elif ending == ".csv":
        from syncprof.reports.csv import csv_text

        text = csv_text(profile)
    elif ending == ".speedscope.json":
        from syncprof.reports.speedscope import speedscope

        text = speedscope(profile)
    elif ending == ".txt":
        from syncprof.reports.terminal import plain

        text = plain(profile, details)
    else:
        raise SyncprofError(
            f"cannot write {path}: a profile holds no timeline; ask for it when you run or import"
        )
    return text.encode(errors="replace")
