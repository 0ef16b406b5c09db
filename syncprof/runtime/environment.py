"""What a run ran on, and which rank it was."""

from __future__ import annotations

import os
import sys

from syncprof.ipc.messages import DeviceProperties
from syncprof.runtime import extensions, torch_internals

# torchrun, srun, Open MPI, MPICH and Intel MPI, MVAPICH. A batch script has SLURM_NTASKS too, but is no rank.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
_NO_RANK = 0, 1, False
_SETTINGS = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)


def _from_variables() -> tuple[int, int, bool]:
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if (
            rank.isdecimal()
            and size.isdecimal()
            and int(rank) < int(size) <= 2**20
            and int(size) > 1
        ):
            return int(rank), int(size), False
    return _NO_RANK


class Rank:
    """Remembered as the run goes, since the process group is gone by the end."""

    def __init__(self, parents: tuple[int, int, bool] = _NO_RANK) -> None:
        self._parents = parents
        self.apparent = _NO_RANK  # its number, the world's size, and whether torch.distributed says so
        self.refresh()

    def refresh(self) -> None:
        is_initialized = torch_internals.find("torch.distributed", "is_initialized")
        if is_initialized and is_initialized():
            distributed = sys.modules["torch.distributed"]
            self.apparent = distributed.get_rank(), distributed.get_world_size(), True
        elif not self.apparent[2]:
            self.apparent = _from_variables()
        is_inherited = (
            self.apparent[:2] == self._parents[:2]
            and self.apparent[2] <= self._parents[2]
        )
        self.number, self.world_size, _ = _NO_RANK if is_inherited else self.apparent


def describe(is_final: bool = True) -> dict[str, str]:
    system = os.uname() if hasattr(os, "uname") else None
    facts = {
        "syncprof": sys.modules["syncprof"].__version__,
        "recorder": "c" if extensions.load("tracing._recorder") else "python",
        "python": sys.version.split()[0],
        "platform": f"{system.sysname} {system.release} {system.machine}"
        if system
        else sys.platform,
        "cpus": str(
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count()
        ),
    }
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda"):
        facts["torch"] = str(torch.__version__)
        if is_final:  # asking fixes the number
            facts["torch threads"] = str(torch.get_num_threads())
        facts["cuda"] = (
            f"ROCm {torch.version.hip}"
            if torch.version.hip
            else torch.version.cuda or "not in this build"
        )
        if torch_internals.cuda_is_started():
            names = [
                torch.cuda.get_device_name(device)
                for device in range(torch.cuda.device_count())
            ]
            facts["gpu"] = ", ".join(
                f"{names.count(name)} x {name}" for name in dict.fromkeys(names)
            )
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
