"""Merging 1,024 ranks against 128: python tests/benchmarks/merge_ranks.py"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from common import measure, peak_megabytes, verdict

from made_up import profile_of
from syncprof.cli.report import load_all
from syncprof.profile import Kernel, Step


def generate(folder, count):
    generator = random.Random(0)
    for rank in range(count):
        rows = [
            (
                f"x = layer_{n}(x)",
                generator.uniform(0.010, 0.011) + (rank == 77 and n == 5),
            )
            for n in range(400)
        ]
        profile = profile_of(
            rows, steps=200, waits=[(9, 0.1, 7)], rank=rank, world_size=count
        )
        profile.steps = [Step(n, 0.02, 0.01, 0.015) for n in range(200)]
        profile.collectives_s = [generator.uniform(0.001, 0.002) for _ in range(1000)]
        for _, line in profile.all_lines():
            line.kernels = [Kernel("gemm", 200, 0.005)]
        profile.save(Path(folder, f"p.rank{rank}.json"))


def one(folder):
    start = time.perf_counter()
    assert load_all([folder]).stragglers[0].rank == 77
    print(
        json.dumps({"seconds": time.perf_counter() - start, "peak": peak_megabytes()})
    )


def main():
    runs = []
    for count in (128, 1024):
        with tempfile.TemporaryDirectory() as folder:
            generate(folder, count)
            runs.append(measure("merge_ranks.py", folder))
    few, many = runs
    is_linear = verdict(
        "Time a rank, 1,024 / 128",
        many["seconds"] / few["seconds"] / 8,
        1.25,
        f"{many['seconds']:.1f} s against {few['seconds']:.2f} s",
    )
    is_small = verdict(
        "Peak memory, 1,024 / 128",
        many["peak"] / few["peak"],
        2,
        f"{many['peak']:.0f} MB against {few['peak']:.0f} MB",
    )
    return not (is_linear and is_small)


sys.exit(one(sys.argv[1]) if sys.argv[1:] else main())
