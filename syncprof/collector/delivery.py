"""The one way to save a live profile, and the text that the program is to print.

A session's terms are its options, and these:

publishes        "always" (the default), "never", "if-any" if anything was recorded, "if-rank" under several ranks,
                 or "if-asked" where `attach` does the saving
keeps_timelines  the answer holds them, for a trace to be exported later
names_host       the profile says which machine it is from, even without ranks
patterns         those of -p: what was typed, by what it was resolved to
was_suspended    a block has reported part of the run, and the children with it
only_holds       it records nothing, and keeps the collector for sessions to come
may_yield        a child that does the work leads the report
expects_children why a child may be missing, if the report is to say that one is
snapshot_s       how often to save, if the user said
lists_outside_syncs  syncs outside profiled code are listed with the others
kernprof         the file and the flags of kernprof's command line, in place of the outputs and the report
"""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

import msgspec

from syncprof.advice import advise_merged
from syncprof.analysis.merge import combine
from syncprof.collector.recording import Recording
from syncprof.collector.result import Result
from syncprof.errors import SyncprofError
from syncprof.files import write_atomically
from syncprof.options import ENDINGS, TRACE_ENDING, ending_of, path_for_rank
from syncprof.profile import Profile, parse
from syncprof.reports import render


def _write(result: Result, paths: list[str], terms: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The paths that were saved, and what went wrong with the others. One failure must not cost the rest."""
    saved, problems = [], []
    for path in paths:
        try:
            if path.lower().endswith(TRACE_ENDING) and result.stacks:
                from syncprof.reports.chrome import export

                content = export(result.timelines, result.stacks, result.profile)
            elif "kernprof" in terms and not path.lower().endswith(ENDINGS[:-1]):
                from syncprof.reports.lprof import dump

                content = dump(result.profile, terms["lprof_times"], terms["kernprof"]["decorated"])
            else:
                content = render(result.profile, path, terms["details"], terms["lprof_times"])
            write_atomically(path, content)
            saved.append(path)
        except SyncprofError as error:
            problems.append(str(error))
    return saved, problems


def _is_published(profile: Profile, recording: Recording) -> bool:
    terms = recording.terms
    is_merge = recording.remote_profiles or profile.ranks
    if terms["ranks"] is not None and (profile.rank or 0) not in terms["ranks"] and not is_merge:
        return False
    was_missed = any(notice.code == "window-missed" for notice in profile.warnings)
    has_children = profile.children and not terms.get("was_suspended")
    has_any = bool(profile.functions or has_children or recording.remote_profiles or terms["outputs"] or was_missed)
    return {"never": False, "if-asked": False, "if-any": has_any, "if-rank": profile.rank is not None}.get(
        terms.get("publishes", ""), True
    )


def outputs_of(terms: dict[str, Any], rank: int | None) -> list[str]:
    outputs = [terms["kernprof"]["path"]] if "kernprof" in terms else list(terms["outputs"])
    if rank is not None and not outputs and not terms["quiet"] and terms["rank_output"]:
        outputs = [terms["rank_output"]]  # only one rank prints, so the others would be lost
    return [] if terms.get("publishes") == "never" else [path_for_rank(path, rank) for path in outputs]


def _is_merged_into(own: Result | None, result: Result) -> bool:
    """Whether the first process is one of the ranks, and so has files of its own."""
    return bool(own and own.profile.functions and any(rank.rank == own.profile.rank for rank in result.profile.ranks))


def save_snapshot(result: Result, recording: Recording, own: Result | None = None) -> None:
    """A failure is not reported: the last save will meet it too, or not matter. A pipe takes only that one."""
    if own and _is_merged_into(own, result):
        save_snapshot(own, recording)
    if _is_published(result.profile, recording):
        paths = outputs_of(recording.terms, result.profile.rank)
        _write(result, [path for path in paths if os.path.isfile(path) or not os.path.exists(path)], recording.terms)


def _kernprof_text(profile: Profile, terms: dict[str, Any], saved: list[str]) -> tuple[str, str]:
    from syncprof.reports import answer, lprof
    from syncprof.reports.view import View

    flags, out = terms["kernprof"], io.StringIO()
    if flags["level"] < 0 or profile.rank or not saved:
        return "", ""
    path = flags["given"] if saved[0] == flags["path"] else saved[0]
    print(f"Wrote profile results to {path!r}", file=out)
    if flags["level"] > 0:
        lprof.show(profile, terms["lprof_times"], out, flags["decorated"], **flags["show"])
    else:
        print(f"Inspect results with:\npython -m line_profiler -rmt {path}", file=out)
    view = View(profile)
    return (
        out.getvalue(),
        f"syncprof: times are {terms['lprof_times']}. {' '.join(answer.sentences(view))}\n" * view.has_gpu,
    )


def _report_text(profile: Profile, recording: Recording, saved: list[str]) -> str:
    from syncprof.reports.terminal import text_for

    terms = recording.terms
    unsaid = [notice for notice in profile.warnings if notice.code not in recording.warnings]
    names = [path.removeprefix(terms["folder"] + os.sep) if terms["folder"] else path for path in saved]
    text = text_for(msgspec.structs.replace(profile, warnings=unsaid), terms["details"], *terms["terminal"])
    text += "".join(f"syncprof: saved {name}\n" for name in names)
    if saved and profile.rank is not None and not recording.remote_profiles:
        text += (
            f"syncprof: that was rank {profile.rank} of {profile.world_size}; "
            "`syncprof report` merges the ranks' files\n"
        )
    return text


def publish(result: Result, recording: Recording, own: Result | None = None) -> dict[str, Any]:
    """Saves the files, and returns the answer to the program. `own` is its own part of a whole job's result."""
    terms, answer, saved, problems = recording.terms, {"stdout": "", "stderr": ""}, list[str](), list[str]()
    is_published, is_printer = (
        _is_published(result.profile, recording),
        (result.profile.rank or 0) == min(terms["ranks"] or [0]),
    )
    paths = outputs_of(terms, result.profile.rank)
    is_printer |= bool(result.profile.ranks)
    if own and _is_merged_into(own, result):
        problems = _write(own, outputs_of(terms, own.profile.rank), terms)[1]
    if recording.remote_profiles:
        workers, merged = combine(
            result.profile, [parse(content, "a worker's profile") for content in recording.remote_profiles]
        )
        advise_merged(merged)
        for worker in workers if len(workers) > 1 and is_published else ():
            its = [path_for_rank(path, worker.rank) for path in terms["outputs"] if ending_of(path) == ".json"]
            saved += _write(result._replace(profile=worker), its, terms)[0]
        result, paths, is_printer = result._replace(profile=merged), list(terms["outputs"]), True
    profile = result.profile
    if is_published:
        written, failed = _write(result, paths, terms)
        saved, problems = saved + written, problems + failed
    is_reported = is_published and is_printer and not terms["quiet"] and "kernprof" not in terms
    if is_reported:
        answer["stderr"] = _report_text(profile, recording, saved)
    elif is_published:
        if "kernprof" in terms:
            answer["stdout"], answer["stderr"] = _kernprof_text(profile, terms, saved)
        unsaid = [
            n for n in profile.warnings if n.code not in recording.warnings and n.code != "incomplete" and is_printer
        ]
        answer["stderr"] += "".join(
            f"syncprof: warning [{n.code}]: {n.message}\n" for n in unsaid if not terms["is_gate"]
        )
    if problems:
        answer["stderr"] += f"syncprof: warning [not-saved]: {'; '.join(problems)}\n"
    if terms["is_gate"]:
        from syncprof.reports.gates import objection

        answer["objection"] = objection(profile)
    timelines = pickle.dumps((result.timelines, result.stacks)) if terms.get("keeps_timelines") else b""
    return {**answer, "profile": profile.to_json(), "timelines": timelines}
