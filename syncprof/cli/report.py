"""`syncprof report`: show, convert or merge saved profiles."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable

from syncprof.cli.arguments import Parser, Start, expand_folders, protect_inputs
from syncprof.files import write_atomically
from syncprof.options import TRACE_ENDING, check_outputs, ending_of
from syncprof.profile import Profile, load
from syncprof.recording import console
from syncprof.reports import render
from syncprof.reports.terminal import show


def deliver(profile: Profile, parsed: argparse.Namespace, trace: Callable[[], bytes] | None = None) -> int:
    # Everything is rendered before anything is written, so a failure leaves earlier files as they were.
    contents = {
        path: trace()
        if trace and ending_of(path) == TRACE_ENDING
        else render(profile, path, parsed.details, parsed.lprof_times)
        for path in parsed.output
    }
    for path, content in contents.items():
        write_atomically(path, content)
    if not parsed.quiet:
        show(profile, sys.stdout, parsed.details)
        for path in contents:
            console.say(f"saved {path}")
    return 0


def is_rank_profile(path: str) -> bool:
    """A folder also holds configs, traces and perhaps an earlier merge."""
    if not path.endswith(".json") or path.endswith(TRACE_ENDING):
        return False
    try:
        with open(path, "rb") as file:
            return bool(
                re.search(r"\.rank\d+\.json$", path) or re.search(rb'"format"\s*:\s*"syncprof"', file.read(4096))
            )
    except OSError:
        return True  # loading it says why


def load_all(paths: list[str]) -> Profile:
    files = expand_folders(paths, is_rank_profile, "syncprof profiles")
    if len(files) == 1:
        return load(files[0])
    from syncprof.advice import advise_merged
    from syncprof.analysis.merge import Merger

    merger, given = Merger(), set(paths)
    has_ranks = any(re.search(r"\.rank\d+\.json$", file) for file in files)
    for file in files:
        profile = load(file)
        if file in given or not (profile.ranks or (has_ranks and profile.rank is None)):
            merger.add(profile)
    advise_merged(merged := merger.result())
    return merged


def prepare(arguments: list[str]) -> Start:
    parser = Parser("report", "Show or convert a saved profile, or merge those of several ranks.")
    parser.add_argument("profiles", nargs="+", metavar="PROFILE", help="files, or a folder of them")
    parser.add_output_options()
    parsed = parser.parse_intermixed_args(arguments)
    protect_inputs(parsed.profiles, check_outputs(parsed.output))
    return lambda: deliver(load_all(parsed.profiles), parsed)
