"""`syncprof doctor`: the environment, and a self-test on this GPU, fit to paste into a bug report."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from importlib import metadata

from syncprof.cli.arguments import Parser, Start
from syncprof.errors import describe_error
from syncprof.model.text import DASH, clean
from syncprof.recording import environment

LIMITS = {"kernels": 0.05, "events": 0.08, "sync": 0.08, "off": None}  # of time on the wrong line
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


def _test(mode: str) -> tuple[str, list[str], bool]:
    """In a process of its own, since CUPTI can leave a process slower and a crash should cost one row."""
    command = [sys.executable, "-m", "syncprof.cli.selftest", mode]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=TIMEOUT_S, env={**os.environ, "SYNCPROF": "1"}
        )
        result = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return f"{mode:<8} FAILED", [f"{mode}: no answer in {TIMEOUT_S} s"], False
    except (IndexError, ValueError):
        return (
            f"{mode:<8} FAILED",
            [f"{mode}: {''.join(done.stderr.strip().splitlines()[-1:]) or done.returncode}"],
            False,
        )
    limit, gpu_error = LIMITS[mode], DASH if result["gpu_error"] is None else f"{result['gpu_error']:.1%}"
    is_good = limit is None or result["adjusted_error"] <= limit
    outcome = "kernprof's view" if limit is None else "ok" if is_good else f"OVER {limit:.0%}"
    if result["used"] != mode:
        outcome += f", but ran as {result['used']}"
    slow, quick = result["slowdowns"]
    row = f"{mode:<8} {result['adjusted_error']:>10.1%} {gpu_error:>9} {slow:>9.2f}x {quick:>13.2f}x  {outcome}"
    return row, [f"{mode}: {warning}" for warning in result["warnings"]], is_good


def doctor() -> int:
    reason, facts = _why_no_gpu(), environment.describe()
    facts["recorder"] = "C" if facts["recorder"] == "c" else "Python (slower; the C one needs a compiler at install)"
    for package in ("line-profiler", "numpy", "rich"):
        facts[package] = next((found.version for found in metadata.distributions(name=package)), "missing")
    print("syncprof doctor\n")
    for name, value in facts.items():
        print(f"{name:<15} {clean(value)}")
    if reason:
        print(f"\nNo self-test: {reason}. syncprof works as a plain line profiler here.")
        return 0
    print("\nSelf-test: two kernels of known length, then .item(). Overhead is on the median")
    print("step, so it leaves out the pauses in which records are read.\n")
    print("         Time on the  Error in  Overhead:    Overhead:")
    print("Mode      wrong line  GPU time  GPU-bound  dispatch-bound", flush=True)
    notes: list[str] = []
    status = 0
    for mode in LIMITS:
        row, warnings, is_good = _test(mode)
        print(row, flush=True)
        notes, status = notes + warnings, status or int(not is_good)
    for note in notes:
        print(clean(note))
    return status


def prepare(arguments: list[str]) -> Start:
    Parser("doctor", "Print the environment, and test each GPU mode on work of known length.").parse_args(arguments)
    return doctor
