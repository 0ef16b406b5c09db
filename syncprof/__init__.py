"""A line profiler for PyTorch that gives each GPU wait back to the line that caused it.

Importing this loads nothing else: the rest comes in when it is first used.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from syncprof.errors import SyncError, SyncprofError

if TYPE_CHECKING:
    from syncprof.api import Profiler
    from syncprof.profile import Profile

__version__ = "0.1.0"
__all__ = ["SyncError", "SyncprofError", "from_torch_profiler", "load", "no_syncs", "step", "syncprof"]
T = TypeVar("T")


def is_enabled() -> bool:
    return os.environ.get("SYNCPROF", "").strip().lower() not in ("0", "false", "off", "no")


def step() -> None:
    """Mark the end of a training step."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return
    if process := sys.modules.get("syncprof.process"):
        process.step("explicit")


def no_syncs(gpu: str = "kernels") -> Profiler:
    """A context manager that raises SyncError if its block makes the host wait for the GPU."""
    from syncprof.api import NoSyncs
    from syncprof.options import Options

    return NoSyncs(Options.checked(gpu=gpu, quiet=True))


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a saved profile."""
    from syncprof import profile

    return profile.load(path)


def from_torch_profiler(profiler: Any = None, **options: Any) -> Any:
    """Analyse a finished torch.profiler session and return its Profile. It also serves as `on_trace_ready`.

    With options alone (`output`, `quiet`, `details`), it returns such a handler.
    """
    from syncprof.traces.live import handler

    return handler(**options) if profiler is None else handler(**options)(profiler)


def load_ipython_extension(shell: Any) -> None:
    from syncprof.integrations.ipython import SyncprofMagics

    shell.register_magics(SyncprofMagics)


class _Syncprof(ModuleType):
    """Makes the module callable, so that `import syncprof` and `from syncprof import syncprof` are alike."""

    @overload
    def __call__(self, target: T, /, **options: Any) -> T: ...
    @overload
    def __call__(self, /, **options: Any) -> Profiler: ...
    def __call__(self, /, *targets: Any, **options: Any) -> Any:
        if targets and not is_enabled():
            return targets[0]
        from syncprof.api import Profiler
        from syncprof.options import Options

        profiler = Profiler(Options.checked(**options))
        return profiler(*targets) if targets else profiler

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, (__name__,)


sys.modules[__name__].__class__ = _Syncprof
syncprof: _Syncprof = sys.modules[__name__]  # type: ignore[assignment]
