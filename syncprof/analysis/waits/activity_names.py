"""What the names in CUDA and ROCm activity records mean."""

from __future__ import annotations

import functools
import re

from syncprof.model import timeline as tl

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
_COPIES = [
    (r"HtoD|HostToDevice", tl.UPLOAD),
    (r"DtoH|DeviceToHost", tl.DOWNLOAD),
    (r"", tl.DEVICE_COPY),
]
# NCCL, RCCL, MSCCL, NVSHMEM, DeepEP, and the all-reduce kernels of vLLM, SGLang,
# TensorRT-LLM and torch itself.
_COMMUNICATION = re.compile(
    r"(^|[ :])_?([nr]ccl|msccl|nvshmem|rocshmem)|deep_ep::|cross_device_reduce|"
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all",
    re.IGNORECASE,
)


@functools.cache
def call_kind(name: str) -> int:
    return next(
        (kind for pattern, kind in _CALLS if re.search(pattern, name)), tl.OTHER
    )


@functools.cache
def work_kind(name: str) -> int:
    if name.startswith(("Memcpy", "Copy")):
        return next(kind for pattern, kind in _COPIES if re.search(pattern, name))
    if name.startswith("Memset"):
        return tl.MEMSET
    return (
        tl.COLLECTIVE
        if _COMMUNICATION.search(name.partition("<")[0].partition("(int")[0][:200])
        else tl.KERNEL
    )


def phase_of(name: str) -> str | None:
    """Return the phase that one of torch's own range names announces."""
    if name.startswith("enumerate(DataLoader)"):
        return "data"
    return "optimizer" if name.startswith("Optimizer.step#") else None


def range_name(name: str) -> str:
    """Drop a range's running number, so that its repeats are one range."""
    name = re.sub(r"^## Call CompiledFxGraph \S+ ##$", "compiled graph", name)
    name = re.sub(r"^Torch-Compiled Region: (\S+)$", r"compiled region \1", name)
    return re.sub(r"#\d+$", "", name)[:200]
