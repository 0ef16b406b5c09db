"""The protocol between the engine and a GPU mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from syncprof.lines.python_recorder import Recorder
from syncprof.stacks import Stacks

if TYPE_CHECKING:
    from syncprof.lines.probes import Probes
    from syncprof.timeline import Timeline

# Fills in the work and waits of a timeline that has its lines. It may take long, and makes no CUDA call.
Reading = Callable[["Timeline"], None]


class Host(Protocol):
    """What a mode may ask of the engine."""

    recorder: Recorder
    stacks: Stacks
    probes: Probes
    recorded_stacks: set[int]  # that ran while the GPU was recorded

    def stack_of(self, node: int) -> int: ...

    def statement_of(self, node: int) -> str: ...

    def guarded(self, callback: Callable[..., Any]) -> Callable[..., Any]: ...

    def warn(self, code: str, message: str) -> None: ...

    def after_sync(self) -> None: ...

    def is_capturing(self) -> bool: ...

    def backward_caller(self) -> tuple[int, int] | None: ...

    def in_background(self, job: Callable[[], Any], waits: bool = True) -> Any: ...


class Mode(Protocol):
    name: str
    boundary_ns: int  # on_boundary is called after lines that took this long; -1 for never
    is_resting: bool  # the last cut began a gap, so its reading can wait for the next cut
    wants_drained_gpu: bool  # a cut is waiting for the program's next sync

    def start(self) -> None:
        """Raises Unavailable."""

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None: ...

    def mark(self, tag: str) -> None:
        """The stream is about to change, or a phase or range begins or ends."""

    def on_empty_cache(self, entering: bool) -> None: ...

    def is_due(self, now: int) -> bool:
        """Whether to cut now."""

    def cut(self, now: int, is_last: bool) -> tuple[int, Reading | None]:
        """Close what has been recorded so far. Returns where its timeline ends, and its reading."""

    def carry_on(self) -> None:
        """After a cut."""
