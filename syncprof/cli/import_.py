"""`syncprof import`: analyse traces that other tools recorded."""

from __future__ import annotations

import os

from syncprof.cli.arguments import Parser, Start, expand_folders, protect_inputs
from syncprof.cli.report import deliver
from syncprof.errors import SyncprofError
from syncprof.importers import import_traces, looks_like_trace
from syncprof.options import TRACE_ENDING, check_outputs, ending_of
from syncprof.reports.activities import narrowed


def prepare(arguments: list[str]) -> Start:
    parser = Parser(
        "import",
        "Analyse torch.profiler traces or Nsight Systems SQLite exports; merge several ranks'.",
    )
    parser.add_argument(
        "traces",
        nargs="+",
        metavar="TRACE",
        help="files, plain or gzip, or a log folder",
    )
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        metavar="DIR",
        help="where to find the source files",
    )
    parser.add_argument(
        "--library-frames",
        action="store_true",
        help="attribute to libraries' functions too",
    )
    parser.add_activity_option()
    parser.add_output_options()
    parsed = parser.parse_intermixed_args(arguments)
    files = expand_folders(
        parsed.traces, looks_like_trace, "traces (.json, .json.gz or .sqlite)"
    )
    protect_inputs(files, check_outputs(parsed.output))
    for folder in parsed.source:
        if not os.path.isdir(folder):
            raise SyncprofError(f"--source {folder} is not a folder")
    exports = any(ending_of(path) == TRACE_ENDING for path in parsed.output)
    if exports and len(files) > 1:
        raise SyncprofError(
            "a trace can be exported from one input only, since ranks share no clock"
        )

    def start() -> int:
        profile, export = import_traces(
            files, parsed.source, library_frames=parsed.library_frames
        )
        return deliver(narrowed(profile, parsed.activity), parsed, export)

    return start
