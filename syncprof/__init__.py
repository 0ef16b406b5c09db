"""A line profiler for PyTorch that gives each GPU wait back to the line that caused it.

Importing this loads nothing else: the rest comes in when it is first used.
"""

from __future__ import annotations

import _thread
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from syncprof.errors import SyncError, SyncprofError

if TYPE_CHECKING:
    from syncprof.profile import Profile
    from syncprof.runtime.decorator import Profiler

__version__ = "0.1.0"
__all__ = [
    "SyncError",
    "SyncprofError",
    "from_torch_profiler",
    "load",
    "no_syncs",
    "step",
    "syncprof",
]
T = TypeVar("T")

# Held while any of our modules is imported. A fork waits for it, or the child would
# inherit a module's lock from a thread that it does not have.
_import_lock: Any = _thread.RLock()


def _release_import_lock() -> None:
    if _import_lock._is_owned():
        _import_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _import_lock.acquire(timeout=10),
        after_in_parent=_release_import_lock,
        after_in_child=_release_import_lock,
    )


def _ours(name: str) -> Any:
    """Import one of the package's modules, none of which depends on this one."""
    with _import_lock:
        __import__("syncprof.importing")
        return sys.modules["syncprof.importing"].import_ours(f"syncprof.{name}")


def is_enabled() -> bool:
    return _ours("options").is_enabled()


def step() -> None:
    """Mark the end of a training step."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return
    # Nothing records until that module has been imported, to its end.
    mark_step = getattr(sys.modules.get("syncprof.runtime.decorator"), "step", None)
    if mark_step:
        mark_step()


def no_syncs(gpu: str = "kernels") -> Profiler:
    """Return a context manager or decorator that raises SyncError if its code waits for
    the GPU.
    """
    options = _ours("options").Options.checked(gpu=gpu, quiet=True)
    return _ours("runtime.decorator").NoSyncs(options)


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a saved profile."""
    return _ours("profile").load(path)


def from_torch_profiler(profiler: Any = None, **options: Any) -> Any:
    """Analyse a finished torch.profiler session and return its Profile.

    It also serves as `on_trace_ready`.

    With options alone (`output`, `quiet`, `details`), it returns such a handler.
    """
    handler = _ours("integrations.torch_profiler").handler(**options)
    return handler if profiler is None else handler(profiler)


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(_ours("integrations.ipython").SyncprofMagics)


class _Syncprof(ModuleType):
    """Makes the module callable, so that `import syncprof` and `from syncprof import
    syncprof` are alike.
    """

    @overload
    def __call__(self, target: T, /, **options: Any) -> T: ...
    @overload
    def __call__(self, /, **options: Any) -> Profiler: ...
    def __call__(self, /, *targets: Any, **options: Any) -> Any:
        if targets and not is_enabled():
            return targets[0]
        checked = _ours("options").Options.checked(**options)
        profiler = _ours("runtime.decorator").Profiler(checked)
        return profiler(*targets) if targets else profiler

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, (__name__,)


sys.modules[__name__].__class__ = _Syncprof
syncprof: _Syncprof = sys.modules[__name__]  # type: ignore[assignment]

if (
    os.environ.get("SYNCPROF_STANDBY", "").strip().lower()
    not in ("", "0", "false", "off", "no")
    and is_enabled()
):
    _ours("multiprocess.standby").stand_by_for_variable()
