"""Where in the Python source a sync really happens, read from the stack as it begins."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from opcode import opname
from types import CodeType, FrameType

from syncprof.ipc import layout
from syncprof.ipc.messages import SyncSite
from syncprof.model.ownership import PACKAGE, WRAPPERS
from syncprof.runtime.gpu import gpu_trace
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.torch_internals import Unavailable
from syncprof.runtime.tracing.targets import absolute
from syncprof.runtime.tracing.weak import ByIdentity

MAX_SITES = 20_000
MAX_CALLERS = 6
_numbers = itertools.count(1)  # backends of one recording follow one another


@functools.lru_cache(1024)
def _passes_on(file: str) -> bool:
    return file.startswith(PACKAGE) or bool(WRAPPERS.search(file))


def _position_of(code: CodeType, offset: int) -> tuple[int | None, ...] | None:
    if not hasattr(code, "co_positions"):  # Python 3.10
        return None
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def _callers_of(frame: FrameType | None) -> list[tuple[str, str]]:
    callers: list[tuple[str, str]] = []
    while frame and len(callers) < MAX_CALLERS:
        callers.append((absolute(frame.f_code.co_filename), frame.f_code.co_name))
        frame = frame.f_back
    return callers


class Sites:
    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._known: ByIdentity[dict[tuple[int, ...], int]] = ByIdentity()
        self._count = 0

    def here(self) -> int:
        """Return the site's number, or 0 in a thread with no Python code, such as
        autograd's.
        """
        frame: FrameType | None = sys._getframe(1)
        wrapper = None
        while frame and _passes_on(frame.f_code.co_filename):
            wrapper = frame.f_code
            frame = frame.f_back
        if frame is None:
            return 0
        known = self._known.get(frame.f_code)
        if known is None:
            known = {}
            self._known.set(frame.f_code, known)
        caller = frame.f_back
        key = frame.f_lasti, id(wrapper), id(caller and caller.f_code)
        if key not in known and self._count < MAX_SITES:
            known[key] = next(_numbers)
            self._count += 1
            recorder = self._context.tracer.recorder
            recorder.call_untimed(self._describe, known[key], frame, wrapper)
        return known.get(key, 0)

    def _describe(
        self, number: int, frame: FrameType, wrapper: CodeType | None
    ) -> None:
        code = frame.f_code
        bytecode = code.co_code
        offset = max(frame.f_lasti, 0)
        while offset > 0 and opname[bytecode[offset]] == "CACHE":
            offset -= 2
        wrapper_name = ""
        if wrapper and not wrapper.co_filename.startswith(PACKAGE):
            wrapper_name = wrapper.co_name
        tracer = self._context.tracer
        _, check = tracer.selection.sources.read(code, frame.f_globals)
        site = SyncSite(
            number=number,
            callers=_callers_of(frame),
            line=frame.f_lineno or 0,
            position=_position_of(code, offset),
            instruction=opname[bytecode[offset]],
            wrapper=wrapper_name,
            check=check,
        )
        self._context.client.send(site)
        tracer.learn_the_way_to(frame, is_new=True)


class SyncSiteMarker:
    """Marks each sync with its site.

    Without torch's GPU trace, syncs are still found, but not their sites.
    """

    def __init__(
        self, context: GpuContext, after_sync: Callable[[], None] | None = None
    ) -> None:
        sites = Sites(context)
        mark = context.tracer.recorder.mark

        def mark_site(*_: int) -> None:
            mark(layout.SYNC_SITE, sites.here())
            if after_sync:
                after_sync()

        self._callbacks = dict.fromkeys(
            (f"{kind}Synchronization" for kind in ("Stream", "Device", "Event")),
            context.guard(mark_site),
        )
        self._warn = context.warn
        self._is_on = False

    def start(self) -> None:
        try:
            gpu_trace.add_callbacks(self._callbacks)
        except Unavailable as error:
            self._warn(
                "sites-unknown",
                f"{error}, so syncs inside libraries are only traced to your own line",
            )
            return
        self._is_on = True

    def stop(self) -> None:
        if self._is_on:
            gpu_trace.remove_callbacks(self._callbacks)
        self._is_on = False
