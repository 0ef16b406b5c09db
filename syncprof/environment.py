"""What a run ran on, and which rank it was."""

from __future__ import annotations

import os
import platform
import sys

from syncprof.device import torch_private

# torchrun, Slurm, Open MPI, MPICH and Intel MPI, MVAPICH.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
_SETTINGS = ("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS")


class Rank:
    """Remembered as the run goes, since the process group is gone by the end."""

    def __init__(self) -> None:
        self.number, self.world_size = 0, 1
        self._is_certain = False
        self.refresh()

    def refresh(self) -> None:
        is_initialized = torch_private.find("torch.distributed", "is_initialized")
        if is_initialized and is_initialized():
            distributed = sys.modules["torch.distributed"]
            self.number, self.world_size = distributed.get_rank(), distributed.get_world_size()
            self._is_certain = True
        if self._is_certain:
            return
        self.number, self.world_size = 0, 1
        for names in _RANK_VARIABLES:
            rank, size = (os.environ.get(name, "").strip() for name in names)
            if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= 2**20 and int(size) > 1:
                self.number, self.world_size = int(rank), int(size)
                return


def describe() -> dict[str, str]:
    from syncprof import __version__
    from syncprof.lines import recorder_name

    facts = {
        "syncprof": __version__,
        "recorder": recorder_name(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpus": str(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()),
    }
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda"):
        facts["torch"] = str(torch.__version__)
        facts["torch threads"] = str(torch.get_num_threads())
        facts["cuda"] = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda or "not in this build"
        if torch_private.cuda_is_started():
            names = [torch.cuda.get_device_name(device) for device in range(torch.cuda.device_count())]
            facts["gpu"] = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ}
