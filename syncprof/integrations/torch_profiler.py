"""Analyses a torch.profiler session of this process."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from syncprof.errors import SyncprofError, describe_error
from syncprof.files import write_atomically
from syncprof.options import TRACE_ENDING, check_outputs, ending_of, path_for_rank
from syncprof.profile import Profile
from syncprof.recording import console
from syncprof.recording.environment import describe
from syncprof.reports import render
from syncprof.reports.terminal import text_for
from syncprof.traces import read
from syncprof.traces.analyse import Analysis
from syncprof.traces.sources import SourceFinder


class _ImportPath(SourceFinder):
    """torch has stripped a folder of sys.path from each file name."""

    def lines(self, file: str) -> list[str]:
        paths = (os.path.join(folder, file) for folder in [*sys.path, ""])
        return super().lines(next(filter(os.path.isfile, paths), file))


def _analyse(profiler: Any) -> Analysis:
    if not hasattr(profiler, "export_chrome_trace"):
        raise SyncprofError(f"from_torch_profiler takes a torch.profiler.profile, not {type(profiler).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "torch.profiler")
        try:
            profiler.export_chrome_trace(path)
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise SyncprofError(
                f"torch.profiler has no trace to give ({error}); it must have stopped, and it exports only once"
            ) from None
        analysis = Analysis()
        analysis.add(read(path))
    return analysis


def handler(output: Any = None, quiet: bool = False, details: bool = False) -> Callable[[Any], Profile | None]:
    paths = check_outputs(output)

    def analyse(profiler: Any) -> Profile:
        analysis = _analyse(profiler)
        profile = analysis.profile(_ImportPath(()))
        profile.environment |= describe()
        for path in paths:
            content = analysis.export(profile) if ending_of(path) == TRACE_ENDING else render(profile, path, details)
            write_atomically(path_for_rank(path, profile.rank), content)
        if not quiet and not profile.rank:
            console.write(sys.stderr, text_for(profile, details, *console.terminal_of(sys.stderr)))
        return profile

    def handle(profiler: Any) -> Profile | None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "_trace_ready":
            frame = frame.f_back
        if frame is None:
            return analyse(profiler)
        try:  # as on_trace_ready it runs inside the program's own step()
            return analyse(profiler)
        except Exception as error:
            console.say(f"warning [internal-error]: the trace was not analysed: {describe_error(error)}")
            return None

    return handle
