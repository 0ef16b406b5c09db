"""The speed targets: python tests/benchmarks/speed.py. Rows that need torch are left out without it."""

import importlib.util
import os
import sys
from statistics import median

from common import measure, verdict

ROUNDS = int(os.environ.get("ROUNDS", 5))


def compare(work, count, *tools, figure="run", rounds=ROUNDS):
    """The median of whole runs, taken in turns so that a slow minute hits every tool."""
    runs = [
        [measure("workloads.py", work, tool, count, gpu=work in ("dispatch", "gpu"))[figure] for tool in tools]
        for _ in range(rounds)
    ]
    return [median(times) for times in zip(*runs)]


def main():
    print(f"Python {sys.version.split()[0]}, median of {ROUNDS} runs")
    lines = 9_000_000
    bare, theirs, ours = compare("tight_loop", lines // 3, "bare", "line_profiler", "auto")
    detail = f"{(ours - bare) / lines * 1e9:.0f} ns against {(theirs - bare) / lines * 1e9:.0f} ns"
    results = [verdict("Added time per line / line_profiler's", (ours - bare) / (theirs - bare), 0.5, detail)]

    bare, theirs, ours = compare("unprofiled_callees", 10_000_000, "bare", "line_profiler", "auto")
    if sys.version_info >= (3, 12):
        results.append(verdict("Unprofiled callees / bare", ours / bare, 1.05, f"line_profiler {theirs / bare:.1f}x"))
    else:
        print(
            f"Unprofiled callees / bare: {ours / bare:.1f}x, line_profiler {theirs / bare:.1f}x (no target before 3.12)"
        )

    if importlib.util.find_spec("torch"):
        bare, theirs, ours, events = compare("dispatch", 6000, "bare", "line_profiler", "auto", "events")
        detail = (
            f"6,000 steps: bare {bare:.1f} s, line_profiler {theirs:.1f} s, ours {ours:.1f} s, events {events:.1f} s"
        )
        results.append(verdict("Dispatch-bound step / line_profiler", ours / theirs, 1.15, detail))
        bare, theirs, ours = compare("dispatch", 300, "bare", "line_profiler", "auto")
        detail = f"300 steps, most of them recorded: bare {bare:.2f} s, line_profiler {theirs:.2f} s, ours {ours:.2f} s"
        results.append(verdict("Short dispatch-bound run / line_profiler", ours / theirs, 1.15, detail))
        bare, before, after = compare("dispatch", 3000, "bare", "before_window", "after_window", rounds=3)
        print(f"Dispatch-bound step / bare: {before / bare:.2f}x before a window, {after / bare:.2f}x after it")
        bare, ours, events = compare("gpu", 400, "bare", "auto", "events", rounds=3)
        results.append(
            verdict("GPU-bound step / bare", ours / bare, 1.02, f"400 steps, {bare:.1f} s; events {events / bare:.3f}x")
        )
        bare, ours = compare("gpu", 5500, "bare", "auto", rounds=1)  # long enough to pay for reading the first window
        results.append(verdict("Long GPU-bound run / bare", ours / bare, 1.02, f"5,500 steps, {bare:.0f} s"))
        theirs, ours = compare("dispatch", 300, "torch.profiler", "auto", figure="report", rounds=3)
        results.append(
            verdict(
                "End of run to report / torch.profiler",
                ours / theirs,
                0.1,
                f"300 steps: {ours:.2f} s against {theirs:.1f} s",
            )
        )

    import syncprof

    os.environ["SYNCPROF"] = "0"
    results.append(syncprof(main) is main)
    print(f"SYNCPROF=0 returns the same function object: {results[-1]}")
    return not all(results)


sys.exit(main())
