"""Decides when a child begins to record: once it runs the user's code, or starts CUDA.
A helper does neither.

Every child imports this, so it imports little.
"""

from __future__ import annotations

import importlib.util
import os
import sys

from syncprof.importing import import_ours, make_way_for
from syncprof.model.ownership import USER, owner_of
from syncprof.runtime import job_spec, torch_internals
from syncprof.runtime.import_hooks import after_import
from syncprof.runtime.job_spec import JobSpec


class _UserImportFinder:
    """On sys.meta_path until the child has joined. It finds nothing itself."""

    def __init__(self, job: JobSpec) -> None:
        self._job = job
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if (
            self._is_searching
            or package in sys.stdlib_module_names
            or torch_internals.is_being_imported()
        ):
            return
        if path is None or not getattr(sys.modules.get(package), "__file__", None):
            # A folder without __init__.py.
            self._is_searching = True
            try:
                spec = (
                    importlib.util.find_spec(name) if name not in sys.modules else None
                )
            except (ImportError, ValueError):
                spec = None
            finally:
                self._is_searching = False
            if (
                spec
                and spec.has_location
                and owner_of(os.path.abspath(spec.origin or "")) == USER
            ):
                self.join()

    def on_torch(self) -> None:
        if (
            self in sys.meta_path
            and torch_internals.find("torch.cuda", "_queued_calls") is not None
        ):
            torch_internals.when_cuda_starts(self.join)

    def join(self) -> None:
        if self in sys.meta_path:
            # A new list, since an import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            # `syncprof run` in a child begins a job of its own.
            if job_spec.announced() == self._job:
                _join(self._job)


def _provide_profile(*, is_active: bool) -> None:
    import_ours("syncprof.runtime.kernprof_builtin").provide_profile(is_active)


def _join(job: JobSpec) -> None:
    if job.is_run:
        _provide_profile(is_active=bool(job.address or job.stands_by))
    if job.stands_by:
        import_ours("syncprof.multiprocess.standby").stand_by(job)
    else:
        process_session = import_ours(
            "syncprof.runtime.process_session"
        ).process_session
        process_session.join_job(job, may_lead=job_spec.may_lead())


def _resume_run(job: JobSpec, script: str) -> None:
    """Go on with the run in the Python that its process has become by exec."""
    _provide_profile(is_active=True)
    process_session = import_ours("syncprof.runtime.process_session").process_session
    process_session.resume_run(job, os.path.abspath(script) if script else "")


def start() -> None:
    job = job_spec.announced()
    if not job:
        return
    script = sys.argv[0] if sys.argv[0] not in ("", "-", "-c", "-m") else ""
    is_worker = (
        job_spec.is_of_multiprocessing()
        and "resource_tracker" not in job_spec.command()
    )
    # Nothing here tells who wrote a command, so the collector drops those of libraries.
    is_command = bool(job_spec.command()) and not job_spec.is_of_multiprocessing()
    is_users = bool(script) and owner_of(os.path.abspath(script)) == USER
    if job.collector and job.is_run and job.first_pid == os.getpid():
        _resume_run(job, script)
    elif is_users or is_command or (is_worker and job.pid == os.getppid()):
        _join(job)
    else:
        finder = _UserImportFinder(job)
        sys.meta_path.insert(0, finder)
        after_import("torch", finder.on_torch)
    if is_worker:
        make_way_for(job.directory)
    else:
        make_way_for(os.path.dirname(os.path.realpath(script)) if script else "")
