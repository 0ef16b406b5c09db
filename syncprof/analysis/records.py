"""What the names in CUDA and ROCm activity records mean."""

from __future__ import annotations

import functools
import re

from syncprof import timeline as tl

_CALLS = [
    (r"StreamSynchronize", tl.STREAM_SYNC),
    (r"(Device|Ctx|Thread)Synchronize", tl.DEVICE_SYNC),
    (r"EventSynchronize", tl.EVENT_SYNC),
    (r"StreamWaitEvent", tl.STREAM_WAIT),
    (r"EventRecord", tl.EVENT_RECORD),
    (r"Memcpy", tl.COPY),
    (r"Launch(?!HostFunc)|Memset|^INVALID$", tl.LAUNCH),
    (r"(Free|FreeHost|HostUnregister)(_v\d+)*$", tl.FREE),
]
_COPIES = [(r"HtoD|HostToDevice", tl.UPLOAD), (r"DtoH|DeviceToHost", tl.DOWNLOAD), (r"", tl.DEVICE_COPY)]
SYNC_RECORDS = {"Stream Sync", "Context Sync", "Event Sync", "Stream Wait Event", "Unknown Sync"}


@functools.cache
def call_kind(name: str) -> int:
    return next((kind for pattern, kind in _CALLS if re.search(pattern, name)), tl.OTHER)


@functools.cache
def work_kind(name: str) -> int:
    if name.startswith(("Memcpy", "Copy")):
        return next(kind for pattern, kind in _COPIES if re.search(pattern, name))
    if name.startswith("Memset"):
        return tl.MEMSET
    return tl.COLLECTIVE if re.match(r"(void )?([nr]ccl|msccl)", name) else tl.KERNEL


def phase_of(name: str) -> str | None:
    """The phase that one of torch's own range names announces."""
    if name.startswith("enumerate(DataLoader)"):
        return "data"
    return "optimizer" if name.startswith(("Optimizer.step#", "Optimizer.zero_grad#")) else None


def is_runtime_call(name: str) -> bool:
    return bool(re.match(r"(cuda|cu|hip)[A-Z]\w+$|INVALID$", name))


def range_name(name: str) -> str:
    """Ranges that differ only by a running number are one range."""
    return re.sub(r"#\d+$", "", name)[:200]
