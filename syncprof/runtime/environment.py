"""What a run ran on, and which rank it was."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from typing import Any, NamedTuple

from syncprof.ipc.messages import DeviceProperties
from syncprof.runtime import extensions, torch_internals
from syncprof.unpatched import read_bytes

# torchrun, srun, Open MPI, MPICH and Intel MPI, MVAPICH. A batch script has
# SLURM_NTASKS too, but is no rank.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
_CGROUP = "/sys/fs/cgroup"
_SETTINGS = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)


class ApparentRank(NamedTuple):
    number: int = 0
    world_size: int = 1
    is_from_torch: bool = False  # and not from variables, which a child inherits


_NO_RANK = ApparentRank()


def _from_variables() -> ApparentRank:
    for names in _RANK_VARIABLES:
        texts = [os.environ.get(name, "").strip() for name in names]
        if not all(text.isdecimal() for text in texts):
            continue
        number, size = map(int, texts)
        if number < size and 1 < size <= 2**20:
            return ApparentRank(number, size)
    return _NO_RANK


class Rank:
    """Remembers the rank as the run goes, since the process group is gone by the end."""

    def __init__(self, parents: tuple[int, int, bool] = _NO_RANK) -> None:
        self._parents = ApparentRank(*parents)
        self.apparent = _NO_RANK
        self.refresh()

    def _is_inherited(self) -> bool:
        own = self.apparent
        parents = self._parents
        if own.is_from_torch and not parents.is_from_torch:
            return False
        return own.number == parents.number and own.world_size == parents.world_size

    def refresh(self) -> None:
        is_initialized = torch_internals.find("torch.distributed", "is_initialized")
        if is_initialized and is_initialized():
            distributed = sys.modules["torch.distributed"]
            self.apparent = ApparentRank(
                distributed.get_rank(), distributed.get_world_size(), is_from_torch=True
            )
        elif not self.apparent.is_from_torch:
            self.apparent = _from_variables()
        rank = _NO_RANK if self._is_inherited() else self.apparent
        self.number = rank.number
        self.world_size = rank.world_size


def _platform() -> str:
    if not hasattr(os, "uname"):
        return sys.platform
    system = os.uname()
    return f"{system.sysname} {system.release} {system.machine}"


def _cpu_quota() -> float:
    """Return the cores that a container may use, by version 2 or 1 of cgroups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = b" ".join(read_bytes(f"{_CGROUP}/{name}") for name in names)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                return max(round(quota / period), 1)
    return float("inf")


def _cpu_count() -> int:
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    return int(min(count, _cpu_quota()))


def _describe_torch(torch: Any, *, is_final: bool) -> dict[str, str]:
    facts = {"torch": str(torch.__version__)}
    if is_final:  # asking fixes the number
        facts["torch threads"] = str(torch.get_num_threads())
    if torch.version.hip:
        facts["cuda"] = f"ROCm {torch.version.hip}"
    else:
        facts["cuda"] = torch.version.cuda or "not in this build"
    if torch_internals.cuda_is_started():
        devices = range(torch.cuda.device_count())
        names = Counter(map(torch.cuda.get_device_name, devices))
        facts["gpu"] = ", ".join(f"{count} x {name}" for name, count in names.items())
    return facts


def describe(is_final: bool = True) -> dict[str, str]:
    facts = {
        "syncprof": sys.modules["syncprof"].__version__,
        "recorder": "c" if extensions.load("tracing._recorder") else "python",
        "python": sys.version.split()[0],
        "platform": _platform(),
        "cpus": str(_cpu_count()),
    }
    torch = sys.modules.get("torch")
    if hasattr(torch, "cuda"):
        facts |= _describe_torch(torch, is_final=is_final)
    return facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def device_properties() -> DeviceProperties:
    """Describe the first GPU in use. An older torch gives no clock rates."""
    index = next(iter(torch_internals.devices_with_context()), 0)
    device = torch_internals.torch().cuda.get_device_properties(index)
    clock_khz = getattr(device, "clock_rate", 0)
    memory_khz = getattr(device, "memory_clock_rate", 0)
    bus_bits = getattr(device, "memory_bus_width", 0)
    return DeviceProperties(
        name=device.name,
        capability=(device.major, device.minor),
        processors=device.multi_processor_count,
        clock_hz=clock_khz * 1e3,
        bytes_per_s=2e3 * memory_khz * bus_bits / 8,  # two transfers a clock
    )
