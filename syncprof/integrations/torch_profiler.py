"""Analyses a torch.profiler session of this process."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from syncprof.errors import SyncprofError, describe_error
from syncprof.importers import read
from syncprof.importers.pipeline import Analysis
from syncprof.importers.sources import SourceFinder
from syncprof.model.clock import utc_now
from syncprof.options import Files, check_outputs
from syncprof.profile import Profile, Run
from syncprof.reports import saving
from syncprof.reports.terminal import text_for
from syncprof.runtime import console, run_identity
from syncprof.runtime.environment import describe
from syncprof.runtime.output_names import output_names


class _ImportPath(SourceFinder):
    """torch has stripped a folder of sys.path from each file name."""

    def candidates(self, file: str) -> list[Path]:
        return [Path(directory, file).absolute() for directory in [*sys.path, ""]]


def _leave_export_to_program(profiler: Any, path: str) -> None:
    """Let the program export the trace too.

    torch exports a trace only once, so the program's own export gets a copy of ours.
    """
    cycle = getattr(profiler, "profiler", profiler)  # there is a new one for each cycle
    trace = open(path, "rb")  # it outlives its name
    weakref.finalize(cycle, trace.close)

    def export_chrome_trace(path: str, *_: Any, **__: Any) -> None:
        trace.seek(0)
        with open(path, "wb") as file:
            shutil.copyfileobj(trace, file)

    cycle.export_chrome_trace = export_chrome_trace


def _analyse(profiler: Any) -> Analysis:
    if not hasattr(profiler, "export_chrome_trace"):
        raise SyncprofError(
            f"from_torch_profiler takes a torch.profiler.profile, not {type(profiler).__name__}"
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "torch.profiler")
        try:
            profiler.export_chrome_trace(path)
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise SyncprofError(
                f"torch.profiler has no trace to give ({error}); it must have stopped, and it exports only once"
            ) from None
        _leave_export_to_program(profiler, path)
        analysis = Analysis()
        analysis.add(read(path))
    return analysis


def handler(
    output: Any = None, quiet: bool = False, details: bool = False
) -> Callable[[Any], Profile | None]:
    paths = check_outputs(output)

    def analyse(profiler: Any) -> Profile:
        analysis = _analyse(profiler)
        profile = analysis.profile(_ImportPath(()))
        profile.environment |= describe()
        run_id = run_identity.RUN_ID
        if profile.rank is not None and profile.world_size:
            run_id = run_identity.id_of_ranks(profile.world_size)
        profile.run = Run(run_id, run_identity.STARTED, "ok", utc_now())
        files = output_names.extend(Files(details=details), paths)
        files = files.for_rank(profile.rank)
        render = saving.renderer(profile, files, lambda: analysis.export(profile))
        saved = saving.save(profile, files, render)
        if saved.problems:
            console.say(f"warning [not-saved]: {'; '.join(saved.problems)}")
        if not quiet and not profile.rank:
            console.write(
                sys.stderr, text_for(profile, details, *console.terminal_of(sys.stderr))
            )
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
            console.say(
                f"warning [internal-error]: the trace was not analysed: {describe_error(error)}"
            )
            return None

    return handle
