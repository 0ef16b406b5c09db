"""Memory must not grow with the length of a run: python tests/benchmarks/long_run.py"""

import sys

from common import measure, verdict

results = []
for mode in ("auto", "events"):
    short, long = (measure("workloads.py", "dispatch", mode, steps, gpu=True)["peak"] for steps in (1200, 12_000))
    results.append(
        verdict(
            f"Peak memory, 12,000 / 1,200 steps, {mode}", long / short, 1.1, f"{long:.0f} MB against {short:.0f} MB"
        )
    )
sys.exit(not all(results))
