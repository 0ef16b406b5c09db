"""Readers of other tools' files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from syncprof.advice import advise_merged
from syncprof.errors import SyncprofError
from syncprof.importers import chrome, nsight
from syncprof.importers.input_file import InputFile
from syncprof.importers.pipeline import Analysis
from syncprof.importers.raw import RawTrace
from syncprof.importers.repair import by_process
from syncprof.importers.sources import SourceFinder
from syncprof.merge.ranks import merge
from syncprof.profile import Profile


def looks_like_trace(path: str) -> bool:
    """For files met in a folder, which also holds configs and our own output."""
    if not re.search(r"\.(json|sqlite|nsys-rep)(\.gz)?$", path):
        return False
    if path.endswith(".nsys-rep"):
        return not os.path.exists(path.removesuffix("nsys-rep") + "sqlite")
    if ".trace.json" in path or ".sqlite" in path:
        return True
    try:
        with InputFile(path) as stream:
            return bool(
                re.search(rb'"(traceEvents|ph|deviceProperties)"\s*:', stream.head)
            )
    except SyncprofError:
        return True  # reading it says why


def read(path: str) -> RawTrace:
    with InputFile(path) as stream:
        if stream.head.startswith(b"SQLite format 3"):
            trace = nsight.read(stream)
        elif path.endswith((".nsys-rep", ".qdrep")) or stream.head.startswith(
            b"NVIDIA"
        ):
            raise SyncprofError(
                f"{path} is in Nsight's own format; run `nsys export --type sqlite` on it and import that"
            )
        else:
            trace = chrome.read(stream)
    if trace.rank is None and (
        named := re.search(r"rank[-_]?(\d{1,6})", os.path.basename(path))
    ):
        trace.rank = int(named[1])
    return trace


def import_traces(
    paths: Sequence[str],
    source_folders: Sequence[str] = (),
    library_frames: bool = False,
) -> tuple[Profile, Callable[[], bytes]]:
    """The profile, and what exports the last trace. One rank's traces add up; several ranks' are merged."""
    finder, ranks = SourceFinder(source_folders), dict[object, Analysis]()
    analysis = None
    for path in paths:
        if analysis:
            analysis.timeline = None  # only one is held at a time
        trace = read(path)
        parts = by_process(trace)
        first_rank = len(ranks) if len(parts) > 1 else 0
        for trace in parts:
            trace.rank = trace.rank if trace.rank is None else trace.rank + first_rank
            # TensorBoard's handler names a file WORKER.TIME.pt.trace.json.
            worker = (
                re.sub(r"(\.\d{10,})?\.pt\.trace\.json(\.gz)?$", "", path)
                if trace.rank is None
                else trace.rank
            )
            analysis = ranks.setdefault(worker, Analysis(library_frames))
            analysis.add(trace)
        del trace, parts
    assert analysis
    if len(ranks) == 1:
        profile = analysis.profile(finder)
    else:
        profile = merge(each.profile(finder) for each in ranks.values())
        advise_merged(profile)
    return profile, lambda: analysis.export(profile)
