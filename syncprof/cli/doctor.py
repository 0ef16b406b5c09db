"""`syncprof doctor`: the environment, and a self-test on this GPU, fit to paste into a
bug report.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from importlib import metadata
from typing import Any, NamedTuple

from syncprof.cli.arguments import Parser, Start
from syncprof.errors import describe_error
from syncprof.files import check_writable, write_atomically
from syncprof.model.text import DASH, clean
from syncprof.runtime import environment


class _Check(NamedTuple):
    gpu: str  # the option's value
    max_error: float | None  # the share of time on the wrong line


CHECKS = {
    "cupti": _Check("kernels", 0.05),
    "kineto": _Check("kernels", 0.05),
    "events": _Check("events", 0.08),
    "sync": _Check("sync", 0.08),
    "off": _Check("off", None),
}
TIMEOUT_S = 180


def _why_no_gpu() -> str | None:
    try:
        import torch
    except Exception as error:
        return f"torch does not import ({describe_error(error)})"
    if not torch.backends.cuda.is_built():
        return "this is a CPU build of torch"
    if not torch.cuda.is_available():
        return "torch finds no GPU or no driver"
    torch.cuda.init()
    return None


def _test(source: str) -> dict[str, Any]:
    """Test a backend in a process of its own.

    CUPTI can leave a process slower, and a crash should cost only one row.
    """
    mode = CHECKS[source].gpu
    forced = {
        "SYNCPROF": "1",
        "SYNCPROF_GPU_SOURCE": source if mode == "kernels" else "",
    }
    command = [sys.executable, "-m", "syncprof.cli.selftest", mode]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            env=os.environ | forced,
        )
        return json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return {"failure": f"no answer in {TIMEOUT_S} s"}
    except (IndexError, ValueError):
        return {
            "failure": "".join(done.stderr.strip().splitlines()[-1:])
            or f"status {done.returncode}"
        }


def _is_good(source: str, result: dict[str, Any]) -> bool:
    limit = CHECKS[source].max_error
    return "failure" not in result and (
        limit is None or result["adjusted_error"] <= limit
    )


def _outcome(source: str, result: dict[str, Any]) -> str:
    limit = CHECKS[source].max_error
    if limit is None:
        outcome = "kernprof's view"
    elif _is_good(source, result):
        outcome = "ok"
    else:
        outcome = f"OVER {limit:.0%}"
    if result["used"] != source:
        outcome += f", but ran as {result['used']}"
    return outcome


def _row(source: str, result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"{source:<8} FAILED: {clean(result['failure'])}"
    gpu_error = DASH if result["gpu_error"] is None else f"{result['gpu_error']:.1%}"
    gpu_bound, dispatch_bound = result["slowdowns"]
    errors = f"{result['adjusted_error']:>10.1%} {gpu_error:>9}"
    slowdowns = f"{gpu_bound:>9.2f}x {dispatch_bound:>13.2f}x"
    return f"{source:<8} {errors} {slowdowns}  {_outcome(source, result)}"


def _self_test() -> dict[str, dict[str, Any]]:
    print(
        "\nSelf-test: two kernels of known length, then .item(). Overhead is on the mean step.\n"
    )
    print("         Time on the  Error in  Overhead:    Overhead:")
    print("Source    wrong line  GPU time  GPU-bound  dispatch-bound", flush=True)
    results = {}
    for source in CHECKS:
        results[source] = _test(source)
        print(_row(source, results[source]), flush=True)
    for source, result in results.items():
        for warning in result.get("warnings", ()):
            print(clean(f"{source}: {warning}"))
    return results


def doctor(output: str | None = None) -> int:
    reason = _why_no_gpu()
    facts = environment.describe()
    facts["recorder"] = (
        "C"
        if facts["recorder"] == "c"
        else "Python (slower; the C one needs a compiler at install)"
    )
    for package in ("line-profiler", "numpy", "rich"):
        facts[package] = next(
            (found.version for found in metadata.distributions(name=package)), "missing"
        )
    print("syncprof doctor\n")
    for name, value in facts.items():
        print(f"{name:<15} {clean(value)}")
    if reason:
        print(
            f"\nNo self-test: {reason}. syncprof works as a plain line profiler here."
        )
    results = {} if reason else _self_test()
    if output:
        everything = {"environment": facts, "no_self_test": reason, "sources": results}
        write_atomically(output, json.dumps(everything, indent=1).encode())
        print(f"\nSaved {clean(output)}, to attach to a bug report.")
    return int(not all(_is_good(source, result) for source, result in results.items()))


def prepare(arguments: list[str]) -> Start:
    parser = Parser(
        "doctor",
        "Print the environment, and test each source of GPU records on work of known length.",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also save everything as one JSON file"
    )
    output = parser.parse_args(arguments).output
    if output:
        check_writable(output)
    return lambda: doctor(output)
