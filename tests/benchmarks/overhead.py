"""The step time that a profile reports, against the unprofiled program's own clock.

Usage: overhead.py [MODE ...]. Unprofiled and profiled runs alternate, and medians are
compared.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import HERE, ROUNDS, launcher

from syncprof import load

MODES = "kernels", "events", "off"
# The bottleneck of each when it is not profiled.
JOBS = {
    "gpu_bound": "gpu-bound",
    "python_beside_gpu": "gpu-bound",
    "python_heavy": "host-bound",
    "launch_bound": "host-bound",
}
TOLERANCE = 0.1


def run(job, *profiler):
    """Return the step time that the job prints, and its profile if it has one."""
    command = [*launcher(), sys.executable, *profiler, HERE / "paced_jobs.py", job]
    with tempfile.TemporaryDirectory() as directory:
        done = subprocess.run(command, cwd=directory, capture_output=True, check=True)
        saved = Path(directory, "p.json")
        return float(done.stdout), saved.exists() and load(saved)


def reported_step(profile):
    return profile.loop.unprofiled_s / profile.loop.steps


def measure(job, modes):
    unprofiled = []
    profiled = {mode: [] for mode in modes}
    for _ in range(ROUNDS):
        unprofiled.append(run(job)[0])
        for mode in modes:
            flags = "-q", "-o", "p.json", "--gpu", mode
            profiled[mode].append(run(job, "-m", "syncprof", "run", *flags))
    return median(unprofiled), profiled


def main(modes):
    print("| Job | Mode | Unprofiled | On the clock | Reported | Bottleneck | |")
    print("|---|---|--:|--:|--:|---|---|")
    all_met = True
    for job, bottleneck in JOBS.items():
        step_s, profiled = measure(job, modes)
        for mode, runs in profiled.items():
            clock = median(seconds for seconds, _ in runs) / step_s
            reported = median(reported_step(profile) for _, profile in runs) / step_s
            found = {str(profile.verdict) for _, profile in runs}
            is_met = abs(reported - 1) <= TOLERANCE
            is_met &= mode == "off" or found == {bottleneck}
            all_met &= is_met
            print(
                f"| {job} | {mode} | {step_s * 1e3:.1f} ms | {clock:.2f}x "
                f"| {reported:.2f}x | {', '.join(sorted(found))} "
                f"| {'met' if is_met else 'MISSED'} |",
                flush=True,
            )
    return all_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or MODES))
