"""Where in the Python source a sync really happens, read from the stack as it begins."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from opcode import opname
from types import FrameType

from syncprof.ipc import layout
from syncprof.model.ownership import PACKAGE, WRAPPERS
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.torch_internals import Unavailable
from syncprof.runtime.tracing.targets import absolute
from syncprof.runtime.tracing.weak import ByIdentity

MAX_SITES = 20_000
CALLERS = 6
_numbers = itertools.count(1)  # sources of one recording follow one another


@functools.lru_cache(1024)
def _passes_on(file: str) -> bool:
    return file.startswith(PACKAGE) or bool(WRAPPERS.search(file))


class Sites:
    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._known: ByIdentity[dict[tuple[int, ...], int]] = ByIdentity()
        self._count = 0

    def here(self) -> int:
        """A site's number; 0 in a thread with no Python code, such as autograd's."""
        frame: FrameType | None = sys._getframe(1)
        wrapper = None
        while frame and _passes_on(frame.f_code.co_filename):
            wrapper, frame = frame.f_code, frame.f_back
        if frame is None:
            return 0
        known, caller = self._known.get(frame.f_code), frame.f_back
        key = frame.f_lasti, id(wrapper), id(caller and caller.f_code)
        if known is None:
            self._known.set(frame.f_code, known := {})
        if key not in known and self._count < MAX_SITES:
            known[key], self._count = next(_numbers), self._count + 1
            through = (
                ""
                if not wrapper or wrapper.co_filename.startswith(PACKAGE)
                else wrapper.co_name
            )
            self._context.tracer.recorder.aside(
                self._describe, known[key], frame, through
            )
        return known.get(key, 0)

    def _describe(self, number: int, frame: FrameType, through: str) -> None:
        code, offset = frame.f_code, max(frame.f_lasti, 0)
        bytecode = code.co_code
        while offset > 0 and opname[bytecode[offset]] == "CACHE":
            offset -= 2
        position = (
            next(itertools.islice(code.co_positions(), offset // 2, None))
            if hasattr(code, "co_positions")
            else None
        )
        callers, caller = list[tuple[str, str]](), frame
        while caller and len(callers) < CALLERS:
            callers.append((absolute(caller.f_code.co_filename), caller.f_code.co_name))
            caller = caller.f_back  # type: ignore[assignment]
        _, to_check = self._context.tracer.selection.sources.read(code, frame.f_globals)
        self._context.client.send(
            "site",
            number,
            callers,
            frame.f_lineno or 0,
            position,
            opname[bytecode[offset]],
            through,
            to_check,
        )
        self._context.tracer.learn_the_way_to(frame, is_new=True)


class Sightings:
    """Marks each sync with its site. Without torch's GPU trace, syncs are still found, but not their sites."""

    def __init__(
        self, context: GpuContext, after_sync: Callable[[], None] | None = None
    ) -> None:
        sites, mark = Sites(context), context.tracer.recorder.mark

        def sight(*_: int) -> None:
            mark(layout.SYNC_SITE, sites.here())
            if after_sync:
                after_sync()

        self._callbacks = dict.fromkeys(
            (f"{kind}Synchronization" for kind in ("Stream", "Device", "Event")),
            context.guard(sight),
        )
        self._is_on = False

    def start(self) -> None:
        try:
            gpu_trace.add_callbacks(self._callbacks)
        except Unavailable:
            return
        self._is_on = True

    def stop(self) -> None:
        if self._is_on:
            gpu_trace.remove_callbacks(self._callbacks)
        self._is_on = False
