"""Which run this process is part of, and how it has ended."""

from __future__ import annotations

import os
import sys
import zlib

from syncprof.model.clock import utc_now
from syncprof.unpatched import system

# What launchers give to all the ranks of a job, and to no other job if they can.
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "PBS_JOBID",
    "LSB_JOBID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "TORCHELASTIC_RUN_ID",
    "MASTER_PORT",
)


RUN_ID = system.urandom(6).hex()
STARTED = utc_now()


def id_of_ranks(world_size: int) -> str:
    """Return the id that every rank of this job works out, without talking to the
    others.
    """
    facts = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        # torchrun makes a new directory each time, but another one on each machine.
        facts.append(
            os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
        )
    return f"{world_size}x{zlib.crc32(ascii(facts).encode()):08x}"


def ending_for(error: BaseException | None) -> str:
    """Return how a program or a block has ended, given the exception that left it."""
    if error is None or isinstance(error, GeneratorExit):
        return "ok"
    if isinstance(error, KeyboardInterrupt):
        return "signal"
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return "ok"
    return "error"


def uncaught_error() -> BaseException | None:
    """Return the exception whose traceback Python has printed, for an exit handler."""
    is_interactive = hasattr(sys, "ps1")  # where the program went on after it
    return None if is_interactive else getattr(sys, "last_value", None)
