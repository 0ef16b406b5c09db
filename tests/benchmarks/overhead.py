"""The step time that a profile reports, against the unprofiled program's own clock.

Usage: overhead.py [JOB ...] [MODE ...]
"""

import sys
import tempfile
from statistics import median

from turns import SETS, Ratio, Worker, take_turns

MODES = "kernels", "events", "off"
# The bottleneck of each when it is not profiled.
JOBS = {
    "gpu": "gpu-bound",
    "python_beside_gpu": "gpu-bound",
    "python_heavy": "host-bound",
    "python_without_training": "host-bound",
    "dispatch": "host-bound",
}
TOLERANCE = 0.1
VERDICT_RUN_S = 2


def bottleneck(job, mode, step_s):
    """Return the verdict on a run without turns, whose waits would count in it."""
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(job, f"run:{mode}", folder)
        worker.step_s(round(VERDICT_RUN_S / step_s))
        return worker.finish().verdict


def row(job, mode, sets):
    tool = f"run:{mode}"
    bare_s = [median(each["bare"].step_s) for each in sets]
    clock = Ratio.of([median(each[tool].step_s) / s for each, s in zip(sets, bare_s)])
    # The waits between turns are a few long steps, which the median leaves out.
    steps = [each[tool].profile.activities[0] for each in sets]
    reported = Ratio.of([step.median_s / s for step, s in zip(steps, bare_s)])
    verdict = bottleneck(job, mode, median(bare_s))
    is_met = abs(reported.value - 1) <= TOLERANCE and verdict == JOBS[job]
    print(
        f"| {job} | {mode} | {median(bare_s) * 1e3:.1f} ms | {clock.value:.2f}x "
        f"| {reported.value:.2f}x ± {reported.margin:.2f} | {verdict} "
        f"| {'met' if is_met else 'MISSED'} |",
        flush=True,
    )
    return is_met


def main(chosen):
    print("| Job | Mode | Unprofiled | On the clock | Reported | Bottleneck | |")
    print("|---|---|--:|--:|--:|---|---|")
    modes = [mode for mode in MODES if mode in chosen] or MODES
    results = []
    for job in [job for job in JOBS if job in chosen] or JOBS:
        tools = ["bare", *(f"run:{mode}" for mode in modes)]
        sets = [take_turns(job, tools) for _ in range(SETS)]
        results += [row(job, mode, sets) for mode in modes]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
