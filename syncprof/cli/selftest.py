"""Work of known length, profiled in one GPU mode.

`syncprof doctor` runs this in a process for each mode.
"""

from __future__ import annotations

import json
import sys
import time
from statistics import median
from typing import Any

import torch

from syncprof.options import Options
from syncprof.runtime.decorator import named_code, open_session
from syncprof.runtime.session import Session
from syncprof.runtime.tracing.selection import Wanted

ROUNDS = 15
LONG_S = 0.012
SHORT_S = 0.004


def _kernel_seconds(cycles: int) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(cycles)  # so that the first event does not wait for the host
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def known_work(x: Any, long: int, short: int) -> None:
    torch.cuda._sleep(long)
    torch.cuda._sleep(short)
    x.item()


def small_launches(x: Any) -> None:
    for _ in range(20):
        y = torch.relu(x * 2 + 1)
        y = torch.tanh(y - x) / 3
    y.item()


def _timed(function: Any, rounds: int, *arguments: Any) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        function(*arguments)
    return time.perf_counter() - start


def measure(mode: str) -> dict[str, Any]:
    x = torch.ones((), device="cuda")
    per_cycle = median(_kernel_seconds(10_000_000) for _ in range(5)) / 10_000_000
    cycles = [int(seconds / per_cycle) for seconds in (LONG_S, SHORT_S)]
    true = [
        ROUNDS * median(_kernel_seconds(count) for _ in range(3)) for count in cycles
    ] + [0.0]
    workloads: list[Any] = [(known_work, ROUNDS, x, *cycles), (small_launches, 300, x)]
    bare = [min(_timed(*workload) for _ in range(2)) for workload in workloads]

    wanted = Wanted(functions=named_code([known_work, small_launches]))
    session = Session(Options(gpu=mode, quiet=True), wanted=wanted)
    session.is_private = True
    open_session(session)
    profiled = [_timed(*workload) for workload in workloads]
    session.finish()
    assert session.profile
    lines = next(
        function.lines
        for function in session.profile.functions
        if function.name == "known_work"
    )
    gpu_error = sum(
        abs((line.gpu_s or 0) - right) for line, right in zip(lines, true)
    ) / sum(true)
    return {
        "used": session.profile.environment.get("gpu source")
        if mode == "kernels"
        else session.profile.gpu_mode,
        "kernel_names": [kernel.name for kernel in session.profile.kernels],
        "adjusted_error": sum(
            abs(line.adjusted_s - right) for line, right in zip(lines, true)
        )
        / 2
        / sum(true),
        "gpu_error": None if mode == "off" else gpu_error,
        "slowdowns": [after / before for before, after in zip(bare, profiled)],
        "warnings": [
            f"{notice.code}: {notice.message}" for notice in session.profile.warnings
        ],
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
