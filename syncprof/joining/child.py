"""Decides when a child begins to record: once it runs the user's code, or starts CUDA. A helper does neither.

Every child imports this, so it imports little.
"""

from __future__ import annotations

import importlib.util
import os
import sys

from syncprof.importing import import_ours, make_way_for
from syncprof.model.ownership import USER, owner_of
from syncprof.recording import family, torch_internals
from syncprof.recording.imports import after_import


class _Lookout:
    """On sys.meta_path until the child has joined. It finds nothing itself."""

    def __init__(self, job: family.Job) -> None:
        self._job, self._is_searching = job, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if self._is_searching or package in sys.stdlib_module_names or torch_internals.is_being_imported():
            return
        if path is None or not getattr(sys.modules.get(package), "__file__", None):  # a folder without __init__.py
            self._is_searching = True
            try:
                spec = importlib.util.find_spec(name) if name not in sys.modules else None
            except (ImportError, ValueError):
                spec = None
            finally:
                self._is_searching = False
            if spec and spec.has_location and owner_of(os.path.abspath(spec.origin or "")) == USER:
                self.join()

    def on_torch(self) -> None:
        if self in sys.meta_path and torch_internals.find("torch.cuda", "_queued_calls") is not None:
            torch_internals.when_cuda_starts(self.join)

    def join(self) -> None:
        if self in sys.meta_path:
            # A new list, since an import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            # `syncprof run` in a child begins a job of its own.
            if family.announced() == self._job:
                _join(self._job)


def _join(job: family.Job) -> None:
    if job.is_run:
        import_ours("syncprof.builtin").provide_profile(bool(job.door or job.stands_by))
    if job.stands_by:
        import_ours("syncprof.joining.standby").stand_by(job)
    else:
        import_ours("syncprof.api").join_job(job, family.may_lead())


def wait() -> None:
    if not (job := family.announced()):
        return
    script = sys.argv[0] if sys.argv[0] not in ("", "-", "-c", "-m") else ""
    is_worker = family.is_of_multiprocessing() and "resource_tracker" not in family.command()
    # Nothing here tells who wrote a command, so the collector drops those of libraries.
    is_command = bool(family.command()) and not family.is_of_multiprocessing()
    is_users = bool(script) and owner_of(os.path.abspath(script)) == USER
    if is_users or is_command or (is_worker and job.pid == os.getppid()):
        _join(job)
    else:
        lookout = _Lookout(job)
        sys.meta_path.insert(0, lookout)
        after_import("torch", lookout.on_torch)
    make_way_for(job.folder if is_worker else os.path.dirname(os.path.realpath(script)) if script else "")
