"""Work of known length, profiled with one GPU backend.

`syncprof doctor` runs this in a process for each.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from syncprof.analysis.kernel_names import family_of
from syncprof.cli.selftest_cases import Cycles, make_cases
from syncprof.options import Options
from syncprof.profile import Profile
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


def _profile(backend: str, functions: list[Any], job: Callable[[], object]) -> Profile:
    wanted = Wanted(functions=named_code(functions))
    session = Session(Options(gpu=backend, quiet=True), wanted=wanted)
    session.is_private = True
    open_session(session)
    job()
    session.finish()
    assert session.profile
    return session.profile


def _backend_used(profile: Profile) -> str:
    return profile.environment.get("gpu source", "off")


def _case_error(profile: Profile) -> float:
    """Return the share of the time that is not on the line that causes it."""
    (function,) = profile.functions
    texts = enumerate(function.source.split("\n"), function.first_line)
    (cause,) = [number for number, text in texts if text.endswith("# cause")]
    on_cause_s = sum(line.adjusted_s for line in function.lines if line.line == cause)
    return max(1 - on_cause_s / function.adjusted_s, 0)


def _unknown_kernel(profile: Profile) -> str | None:
    """Return the longest kernel's name, unless it is recognised as a matmul's."""
    name = profile.kernels[0].name if profile.kernels else None
    return None if not name or family_of(name) == "matmul" else name


def _cases(backend: str, cycles: Cycles) -> dict[str, Any]:
    results = {}
    for name, case in make_cases(cycles).items():
        case()
        profile = _profile(backend, [case], case)
        results[name] = {
            "used": _backend_used(profile),
            "error": _case_error(profile),
            "unknown_kernel": _unknown_kernel(profile) if name == "matmul" else None,
            "warnings": _warnings(profile),
        }
    return results


def _warnings(profile: Profile) -> list[str]:
    return [f"{notice.code}: {notice.message}" for notice in profile.warnings]


def measure(backend: str) -> dict[str, Any]:
    x = torch.ones((), device="cuda")
    per_cycle = median(_kernel_seconds(10_000_000) for _ in range(5)) / 10_000_000
    cycles = [int(seconds / per_cycle) for seconds in (LONG_S, SHORT_S)]
    true = [
        ROUNDS * median(_kernel_seconds(count) for _ in range(3)) for count in cycles
    ] + [0.0]
    workloads: list[Any] = [(known_work, ROUNDS, x, *cycles), (small_launches, 300, x)]
    bare = [min(_timed(*workload) for _ in range(2)) for workload in workloads]

    profiled: list[float] = []
    profile = _profile(
        backend,
        [known_work, small_launches],
        lambda: profiled.extend(_timed(*workload) for workload in workloads),
    )
    lines = next(
        function.lines
        for function in profile.functions
        if function.name == "known_work"
    )
    gpu_error = sum(
        abs((line.gpu_s or 0) - right) for line, right in zip(lines, true)
    ) / sum(true)
    return {
        "used": _backend_used(profile),
        "kernel_names": [kernel.name for kernel in profile.kernels],
        "adjusted_error": sum(
            abs(line.adjusted_s - right) for line, right in zip(lines, true)
        )
        / 2
        / sum(true),
        "gpu_error": None if backend == "off" else gpu_error,
        "slowdowns": [after / before for before, after in zip(bare, profiled)],
        "warnings": _warnings(profile),
        "cases": {}
        if backend == "off"
        else _cases(backend, lambda seconds: int(seconds / per_cycle)),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
