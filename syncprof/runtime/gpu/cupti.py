"""`kernels` mode: CUPTI read directly by native/cupti_*.c, in one session, with no sync
and no pause.
"""

from __future__ import annotations

import os

from syncprof.ipc import backends
from syncprof.runtime import extensions, torch_internals
from syncprof.runtime.gpu.backend import (
    CuptiHeld,
    GpuBackend,
    GpuContext,
    Needs,
    check_no_profiler_is_prepared,
    wait_until,
)
from syncprof.runtime.gpu.sites import SyncSiteMarker
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import monotonic_ns

# The versions whose layouts are known: CUDA 12.1 to 12.9, and 13.0 to 13.5.
KNOWN_VERSIONS = range(18, 29), range(130000, 130600)
FIRST_VERSION_WITH_STALLS = 22  # CUDA 12.4
_OTHER_TOOLS = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
)
_reader = extensions.load("gpu._cupti")


class Cupti(GpuBackend):
    spec = backends.CUPTI

    @classmethod
    def why_unusable(cls) -> str:
        if _reader is None:
            return "syncprof's C extension was not built"
        if torch_internals.torch().version.hip:
            return "this is a ROCm build of torch"
        return ""

    def __init__(self, context: GpuContext, needs: Needs) -> None:
        super().__init__(context, needs)
        self._site_marker = SyncSiteMarker(context)
        self._is_verified = False

    def start(self) -> None:
        if _reader is None:
            raise Unavailable(self.why_unusable())
        try:
            version = _reader.version()
            if not any(version in known for known in KNOWN_VERSIONS):
                raise Unavailable(
                    f"the records of CUPTI version {version} are not known to this syncprof"
                )
            self._begin_segment(reports_stalls=version >= FIRST_VERSION_WITH_STALLS)
            self._start_reader()
        except LookupError as error:
            raise Unavailable(str(error)) from None
        except PermissionError as error:
            raise CuptiHeld(str(error)) from None
        self._site_marker.start()
        self.tick(0)

    def _start_reader(self) -> None:
        shared = self._context.client.shared
        views = shared.header, shared.device.view, shared.names.view
        try:
            _reader.start(*views, needs_subscription=True)
        except PermissionError:
            # torch.profiler keeps CUPTI's one subscription once it has run, used or
            # not.
            if any(map(os.environ.get, _OTHER_TOOLS)):
                raise
            check_no_profiler_is_prepared()
            _reader.start(*views, needs_subscription=False)

    def tick(self, now: int) -> None:
        requests, nonsense = _reader.status()
        if nonsense:
            raise Unavailable(f"CUPTI's first records make no sense: {nonsense}")
        # A call of our own must give a record. It needs a device that the program
        # already uses.
        if not self._is_verified and (
            requests or torch_internals.devices_with_context()
        ):
            torch_internals.has_drained()
            if not _reader.status()[0]:
                raise CuptiHeld("CUPTI gives no records; another tool may hold it")
            self._is_verified = True

    def catch_up(self, timeout_s: float) -> None:
        now = monotonic_ns()
        wait_until(
            lambda: torch_internals.has_drained() and _reader.flush() >= now, timeout_s
        )
        self.tick(now)

    def stop(self) -> None:
        self._site_marker.stop()
        self._end_segment()
        if _reader:
            _reader.stop()
