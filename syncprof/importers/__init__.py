"""Readers of other tools' files."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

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
    """Tell a trace from the configs and our own output that a folder also holds."""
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
    with InputFile(path) as file:
        if file.head.startswith(b"SQLite format 3"):
            trace = nsight.read(file)
        elif path.endswith((".nsys-rep", ".qdrep")) or file.head.startswith(b"NVIDIA"):
            raise SyncprofError(
                f"{path} is in Nsight's own format; run `nsys export --type sqlite` on it and import that"
            )
        else:
            trace = chrome.read(file)
    rank_in_name = re.search(r"rank[-_]?(\d{1,6})", os.path.basename(path))
    if trace.rank is None and rank_in_name:
        trace.rank = int(rank_in_name[1])
    return trace


def _add_file(path: str, by_worker: dict[object, Analysis]) -> Analysis:
    """Add each process in a file to its worker's analysis, and return the last of
    those.
    """
    traces = by_process(read(path))
    first_rank = len(by_worker) if len(traces) > 1 else 0
    for trace in traces:
        if trace.rank is None:
            # TensorBoard's handler names a file WORKER.TIME.pt.trace.json.
            analysis = by_worker[
                re.sub(r"(\.\d{10,})?\.pt\.trace\.json(\.gz)?$", "", path)
            ]
        else:
            trace.rank += first_rank
            analysis = by_worker[trace.rank]
        analysis.add(trace)
    return analysis


def import_traces(
    paths: Sequence[str],
    source_folders: Sequence[str] = (),
    *,
    library_frames: bool = False,
) -> tuple[Profile, Callable[[], bytes]]:
    """Return the profile, and what exports the last trace.

    One rank's traces add up, and several ranks' are merged.
    """
    by_worker: dict[object, Analysis] = defaultdict(
        lambda: Analysis(library_frames=library_frames)
    )
    latest = Analysis()
    for path in paths:
        latest.forget_timeline()
        latest = _add_file(path, by_worker)
    finder = SourceFinder(source_folders)
    if len(by_worker) == 1:
        profile = latest.profile(finder)
    else:
        profile = merge(analysis.profile(finder) for analysis in by_worker.values())
    return profile, lambda: latest.export(profile)
