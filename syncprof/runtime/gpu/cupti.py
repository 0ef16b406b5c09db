"""`kernels` mode: CUPTI read directly by cupti.c, in one session, with no sync and no pause."""

from __future__ import annotations

import os

from syncprof.runtime import native, torch_internals
from syncprof.runtime.gpu.backend import GpuBackend, GpuContext, wait_until
from syncprof.runtime.gpu.sites import Sightings
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import monotonic_ns

# The versions whose layouts are known: CUDA 12.1 to 12.9, and 13.0 to 13.5.
KNOWN_VERSIONS = range(18, 29), range(130000, 130600)
_OTHER_TOOLS = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
)
_reader = native.extension("gpu._cupti")


class Held(Unavailable):
    """Another tool has CUPTI, so torch.profiler would fare no better."""


class Taken(Unavailable):
    """The program's own profiler has CUPTI."""


def check_no_profiler_is_prepared() -> None:
    if torch_internals.program_has_prepared_a_profiler():
        raise Taken("the program runs its own torch.profiler")


def is_built() -> bool:
    return _reader is not None


class Cupti(GpuBackend):
    name, holds_cupti = "cupti", True

    def __init__(self, context: GpuContext) -> None:
        super().__init__(context)
        self._sightings = Sightings(context)
        self._is_verified = False

    def start(self) -> None:
        if _reader is None:
            raise Unavailable("syncprof's C extension was not built")
        shared = self._context.client.shared
        try:
            if not any(
                (version := _reader.version()) in known for known in KNOWN_VERSIONS
            ):
                raise Unavailable(
                    f"the records of CUPTI version {version} are not known to this syncprof"
                )
            self._begin_stretch(reports_stalls=version >= 22)
            views = shared.header, shared.device.view, shared.names.view
            try:
                _reader.start(*views, True)
            except PermissionError:  # torch.profiler keeps CUPTI's one subscription once it has run, used or not
                if any(map(os.environ.get, _OTHER_TOOLS)):
                    raise
                check_no_profiler_is_prepared()
                _reader.start(*views, False)
        except LookupError as error:
            raise Unavailable(str(error)) from None
        except PermissionError as error:
            raise Held(str(error)) from None
        self._sightings.start()
        self.tick(0)

    def tick(self, now: int) -> None:
        requests, nonsense = _reader.status()
        if nonsense:
            raise Unavailable(f"CUPTI's first records make no sense: {nonsense}")
        # A call of our own must give a record. It needs a device that the program already uses.
        if not self._is_verified and (
            requests or torch_internals.devices_with_context()
        ):
            torch_internals.has_drained()
            if not _reader.status()[0]:
                raise Held("CUPTI gives no records; another tool may hold it")
            self._is_verified = True

    def catch_up(self, timeout_s: float) -> None:
        now = monotonic_ns()
        wait_until(
            lambda: torch_internals.has_drained() and _reader.flush() >= now, timeout_s
        )
        self.tick(now)

    def stop(self) -> None:
        self._sightings.stop()
        self._end_stretch()
        if _reader:
            _reader.stop()
