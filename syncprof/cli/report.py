"""`syncprof report`: show, convert or merge saved profiles."""

from __future__ import annotations

import argparse
import io
import os
import re
import shutil
import sys
import time
from collections.abc import Callable

from syncprof.cli.arguments import Parser, Start, expand_folders, protect_inputs
from syncprof.errors import SyncprofError
from syncprof.files import write_atomically
from syncprof.options import TRACE_ENDING, check_outputs, ending_of
from syncprof.profile import Profile, load
from syncprof.recording import console
from syncprof.reports import render
from syncprof.reports.terminal import show

WATCH_S = 0.25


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


def _versions(paths: list[str]) -> list[tuple[str, int]] | None:
    """None until the run has saved something."""
    try:
        return [(file, os.stat(file).st_mtime_ns) for file in expand_folders(paths, is_rank_profile, "profiles")]
    except (FileNotFoundError, SyncprofError):
        return None


def _watch(parsed: argparse.Namespace) -> int:
    if _versions(parsed.profiles) is None:
        console.say(f"waiting for {', '.join(parsed.profiles)}; a run saves its first snapshot after 3 s")
    shown = None
    while True:
        if (versions := _versions(parsed.profiles)) not in (None, shown):
            shown, profile = versions, load_all(parsed.profiles)
            if sys.stdout.isatty():
                sys.stdout.write("\x1b[H\x1b[2J")
            if not profile.is_snapshot:
                return deliver(profile, parsed)
            text = io.StringIO()
            show(profile, text, parsed.details, sys.stdout.isatty())
            # The answer is at the top, so that is what stays on the screen.
            room = shutil.get_terminal_size().lines - 3 if sys.stdout.isatty() else None
            lines = text.getvalue().splitlines()[:room]
            saved_at = time.strftime("%X", time.localtime(max(stamp for _, stamp in shown or ()) / 1e9))
            print(*lines, f"\nSaved at {saved_at}. Ctrl-C stops watching.", sep="\n")
        time.sleep(WATCH_S)


def prepare(arguments: list[str]) -> Start:
    parser = Parser("report", "Show or convert a saved profile, or merge those of several ranks.")
    parser.add_argument("profiles", nargs="+", metavar="PROFILE", help="files, or a folder of them")
    parser.add_argument("--watch", action="store_true", help="keep the report of a run in progress fresh")
    parser.add_output_options()
    parsed = parser.parse_intermixed_args(arguments)
    protect_inputs(parsed.profiles, check_outputs(parsed.output))
    return lambda: _watch(parsed) if parsed.watch else deliver(load_all(parsed.profiles), parsed)
