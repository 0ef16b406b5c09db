"""`kernels` mode: CUPTI read directly by native/cupti_*.c, in one session, with no sync
and no pause.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from syncprof.ipc import backends
from syncprof.runtime import console, extensions, torch_internals
from syncprof.runtime.gpu.backend import (
    CuptiHeld,
    CuptiStopped,
    GpuBackend,
    GpuContext,
    Needs,
    check_no_profiler_is_prepared,
    wait_until,
)
from syncprof.runtime.gpu.cupti_versions import Policy, policy_for, reasons_for
from syncprof.runtime.gpu.sites import SyncSiteMarker
from syncprof.runtime.torch_internals import Unavailable
from syncprof.unpatched import monotonic_ns

SILENCE_NS = 1_000_000_000  # after this long without a record, CUPTI is tested
RARE_FLUSH_NS = 5_000_000_000
# Signs of tools that may have CUPTI's one subscription, and need its buffers.
_OTHER_TOOLS = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "KINETO_USE_DAEMON",
)
_OTHER_CLIENTS = "cupti", "jax", "tensorflow", "triton.profiler"
_reader: Any = extensions.load("gpu._cupti")


class Status(NamedTuple):
    buffer_requests: int
    nonsense: str | None  # what shows that the records cannot be read
    has_failed: bool
    oldest_loan: int  # when the oldest buffer that CUPTI has was lent, or 0
    last_record: int
    impossible_since: int  # or 0


def _status() -> Status:
    return Status(*_reader.status())


def loaded_version() -> int | None:
    try:
        return _reader.version() if _reader else None
    except LookupError:
        return None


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
        self._policy = Policy()
        self._tested_at = 0
        self._flushed_at = monotonic_ns()
        self._has_ended = False

    def start(self) -> None:
        if _reader is None:
            raise Unavailable(self.why_unusable())
        try:
            version = _reader.version()
            self._policy = self._policy_for(version)
            self._begin_segment()
            self._start_reader()
        except LookupError as error:
            raise Unavailable(str(error)) from None
        except PermissionError as error:
            raise CuptiHeld(str(error)) from None
        self._site_marker.start()
        self.tick(0)

    def _policy_for(self, version: int) -> Policy:
        policy = policy_for(version)
        if not policy:
            raise Unavailable(
                f"the records of CUPTI version {version} are not known to this syncprof"
            )
        for reason in reasons_for(version):
            console.debug(f"CUPTI {version}: {reason}")
        if not policy.flushes_in_background:
            self._context.warn(
                "cupti-unsafe",
                "CUPTI 13.0.0 can crash or hang a program that is traced; install nvidia-cuda-cupti 13.0.85 or later",
            )
        return policy

    def _start_reader(self) -> None:
        shared = self._context.client.shared
        views = shared.header, shared.device.view, shared.names.view
        try:
            _reader.start(*views, self._policy, may_share=False)
        except PermissionError:
            # torch.profiler keeps the subscription once it has run, and leaves no other
            # sign.
            if any(map(os.environ.get, _OTHER_TOOLS)) or any(
                map(torch_internals.find, _OTHER_CLIENTS)
            ):
                raise
            check_no_profiler_is_prepared()
            _reader.start(*views, self._policy, may_share=True)

    def _end_at(self, time: int, reason: str) -> CuptiStopped:
        """Keep what was recorded until that time."""
        self._end_segment(time)
        self._has_ended = True
        return CuptiStopped(reason)

    def _answers(self) -> bool:
        """Tell whether a call of our own gets a record.

        CUPTI must ask for a buffer to hold it, unless it has one.
        """
        before = _status()
        if before.oldest_loan or not torch_internals.devices_with_context():
            return True
        torch_internals.has_drained()
        return _status().buffer_requests > before.buffer_requests

    def _check(self, now: int, *, is_due: bool) -> None:
        status = _status()
        if status.nonsense:
            raise Unavailable(f"CUPTI's first records make no sense: {status.nonsense}")
        if status.impossible_since:
            raise self._end_at(
                status.impossible_since, "CUPTI's kernel times have become impossible"
            )
        self._is_verified |= bool(status.buffer_requests)
        is_due |= (
            not self._is_verified
            or now - max(status.last_record, self._tested_at) > SILENCE_NS
        )
        if is_due:
            self._tested_at = now
        if status.has_failed or (is_due and not self._answers()):
            if not self._is_verified:
                raise CuptiHeld("CUPTI gives no records; another tool may hold it")
            _reader.flush()
            raise self._end_at(
                _status().last_record, "CUPTI has stopped giving records"
            )

    def tick(self, now: int) -> None:
        if (
            not self._policy.flushes_in_background
            and now - self._flushed_at > RARE_FLUSH_NS
        ):
            self._flushed_at = now
            _reader.flush()
        self._check(now, is_due=False)

    def catch_up(self, timeout_s: float) -> None:
        now = monotonic_ns()
        wait_until(
            lambda: torch_internals.has_drained() and _reader.flush() >= now, timeout_s
        )
        self._check(now, is_due=True)

    def stop(self) -> None:
        self._site_marker.stop()
        now = monotonic_ns()
        never_returned = _reader.stop() if _reader else 0
        if self._has_ended:
            return
        if never_returned and now - never_returned > SILENCE_NS:
            self._context.warn(
                "cupti-stopped",
                "another tool took CUPTI's records, so later GPU figures are scaled",
            )
            now = never_returned
        self._end_segment(now)
