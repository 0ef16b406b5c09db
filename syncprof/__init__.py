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


def _ours(name: str) -> Any:
    """The package's modules are built on one another, not on this one, which only passes calls on to them."""
    __import__("syncprof.importing")
    return sys.modules["syncprof.importing"].import_ours(f"syncprof.{name}")


def is_enabled() -> bool:
    return _ours("options").is_enabled()


def step() -> None:
    """Mark the end of a training step."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return
    if api := sys.modules.get("syncprof.api"):
        api.step()


def no_syncs(gpu: str = "kernels") -> Profiler:
    """A context manager that raises SyncError if its block makes the host wait for the GPU."""
    api = _ours("api")
    return api.NoSyncs(api.Options.checked(gpu=gpu, quiet=True))


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a saved profile."""
    return _ours("profile").load(path)


def from_torch_profiler(profiler: Any = None, **options: Any) -> Any:
    """Analyse a finished torch.profiler session and return its Profile. It also serves as `on_trace_ready`.

    With options alone (`output`, `quiet`, `details`), it returns such a handler.
    """
    handler = _ours("integrations.torch_profiler").handler(**options)
    return handler if profiler is None else handler(profiler)


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(_ours("integrations.ipython").SyncprofMagics)


class _Syncprof(ModuleType):
    """Makes the module callable, so that `import syncprof` and `from syncprof import syncprof` are alike."""

    @overload
    def __call__(self, target: T, /, **options: Any) -> T: ...
    @overload
    def __call__(self, /, **options: Any) -> Profiler: ...
    def __call__(self, /, *targets: Any, **options: Any) -> Any:
        if targets and not is_enabled():
            return targets[0]
        api = _ours("api")
        profiler = api.Profiler(api.Options.checked(**options))
        return profiler(*targets) if targets else profiler

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, (__name__,)


sys.modules[__name__].__class__ = _Syncprof
syncprof: _Syncprof = sys.modules[__name__]  # type: ignore[assignment]

if os.environ.get("SYNCPROF_STANDBY", "").strip().lower() not in ("", "0", "false", "off", "no") and is_enabled():
    _ours("joining.standby").stand_by_for_variable()
