"""kernprof's builtin `profile`."""

from __future__ import annotations

import builtins
import sys
from typing import Any

from syncprof.options import Options
from syncprof.runtime import job_spec
from syncprof.runtime.decorator import decorate
from syncprof.runtime.import_hooks import after_import
from syncprof.runtime.process_session import process_session


class BuiltinProfile:
    """kernprof's `profile`: a decorator, a context manager, and enable() and disable()."""

    def __init__(self, is_active: bool) -> None:
        self._is_active = is_active

    def __call__(self, target: Any) -> Any:
        result = decorate(target, Options()) if self._is_active else target
        # A child that imports the script afresh needs the name too, even if it is not
        # followed.
        job = job_spec.announced()
        if not job or not job.is_for_children:
            job = job or job_spec.JobSpec(is_run=True, directory=sys.path[0])
            job_spec.announce(job._replace(is_for_children=True), with_hook=True)
        return result

    add_function = __call__
    add_callable = __call__
    add_class = __call__
    add_module = __call__

    def _section(self, is_open: bool) -> None:
        if self._is_active:
            process_session.mark_section(sys._getframe(2), is_open=is_open)

    def enable(self) -> None:
        self._section(True)

    def disable(self, *_: object) -> None:
        self._section(False)

    __enter__ = enable
    enable_by_count = enable
    __exit__ = disable
    disable_by_count = disable

    def __reduce__(self) -> tuple[Any, ...]:
        return provide_profile, (False,)


def provide_profile(is_active: bool) -> BuiltinProfile:
    profile = vars(builtins).setdefault("profile", BuiltinProfile(is_active))
    if is_active:
        after_import(
            "line_profiler",
            lambda: sys.modules["line_profiler"].profile._kernprof_overwrite(profile),
        )
    return profile
