"""Cost does not grow with the program: python tests/benchmarks/flat_cost.py.

It needs no torch.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import both_processes, measure, verdict


def leaf(n):
    return n + 1


def calls(count):
    for n in range(count):
        leaf(n)


def branch(bits, depth):
    if depth and bits & 1:
        branch(bits >> 1, depth - 1)
    elif depth:
        branch(bits >> 1, depth - 1)


def paths(count):
    for bits in range(count):
        branch(bits, 20)


def generated(count):
    for n in range(count):
        scope = {}
        exec(compile(f"def made():\n    return {n}\n", __file__, "exec"), scope)
        scope["made"]()


def functions(count):
    scope = {}
    exec(
        compile(
            "".join(f"def f{n}():\n    pass\n" for n in range(count)), __file__, "exec"
        ),
        scope,
    )
    for n in range(count):
        scope[f"f{n}"]()
    both_processes()  # lets the collector catch up
    start = time.perf_counter()
    calls(3_000_000)
    return time.perf_counter() - start


def whole_run_s(count):
    """Of one file with this many small functions, each called three times."""
    definitions = "".join(
        f"def f{n}(x):\n    y = x + {n}\n    return y\n" for n in range(count)
    )
    loop = f"for _ in range(3):\n    for n in range({count}):\n        globals()[f'f{{n}}'](1)\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(definitions + loop)
        time.sleep(1)  # or the file counts as edited during the run
        start = time.perf_counter()
        command = [sys.executable, "-m", "syncprof", "run", "job.py"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main():
    runs = [[whole_run_s(count) for count in (2000, 20_000)] for _ in range(3)]
    few, many = map(median, zip(*runs))
    yield verdict(
        "A whole run, ten times the functions",
        many / few,
        15,
        f"{many:.1f} s against {few:.1f} s",
    )
    for work, count in (("calls", 1_000_000), ("paths", 20_000), ("generated", 10_000)):
        few, many = (
            measure("flat_cost.py", work, n, under_run=True)["peak"]
            for n in (count, 10 * count)
        )
        yield verdict(
            f"Memory, ten times the {work}",
            many / few,
            1.25,
            f"{many:.0f} MB against {few:.0f} MB",
        )
    runs = [
        [
            measure("flat_cost.py", "functions", n, under_run=True)["seconds"]
            for n in (2000, 40_000)
        ]
        for _ in range(3)
    ]
    few, many = map(median, zip(*runs))
    # Equal, but for the noise between two runs.
    yield verdict(
        "A loop after 40,000 functions / after 2,000",
        many / few,
        1.05,
        f"{many:.2f} s against {few:.2f} s",
    )
    runs = [
        [measure("first_line.py", time.time_ns(), under_run=on) for on in (False, True)]
        for _ in range(7)
    ]
    bare, ours = map(median, zip(*runs))
    yield verdict(
        "Added start-up / 150 ms",
        (ours - bare) / 0.15,
        1,
        f"{ours * 1e3:.0f} ms against {bare * 1e3:.0f} ms",
    )


if sys.argv[1:]:
    print(
        json.dumps(
            {"seconds": globals()[sys.argv[1]](int(sys.argv[2]))} | both_processes()
        )
    )
else:
    sys.exit(not all(list(main())))
