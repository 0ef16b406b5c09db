"""Every mode beside kernprof, scored against the simulator's log: python
tests/benchmarks/accuracy.py
"""

import tempfile
from pathlib import Path

import common  # noqa: F401  (puts the tests' helpers on the path)

import savings
from support import CASES, LONG_RUN, PROGRAMS, run_on_gpu, run_with_truth

print(
    "| Program | kernprof | `kernels` | GPU time | `events` | GPU time | `sync`: GPU time |\n|---|--:|--:|--:|--:|--:|--:|"
)
for program in [*sorted(CASES.glob("*.py")), *sorted(PROGRAMS.glob("*.py")), LONG_RUN]:
    scores = {}
    for mode in ("auto", "events", "sync"):
        with tempfile.TemporaryDirectory() as folder:
            devices = "2" if "two" in program.stem else "1"
            scores[mode] = run_with_truth(
                Path(folder), program, "--gpu", mode, SIMGPU_DEVICES=devices
            ).score
    cells = [
        scores["auto"]["kernprof"],
        *(
            scores[mode][name]
            for mode in ("auto", "events")
            for name in ("adjusted", "gpu")
        ),
        scores["sync"]["gpu"],
    ]
    print(
        f"| `{program.stem}` | " + " | ".join(f"{cell:.1%}" for cell in cells) + " |",
        flush=True,
    )

print("\n| Program | Predicted saving | Measured saving |\n|---|--:|--:|")
for name, program in savings.PROGRAMS.items():
    with tempfile.TemporaryDirectory() as folder:
        run = run_on_gpu(Path(folder), program)
        sync = run.sync("# the sync")
        before = float(run.done.stdout)
        after = float(run_on_gpu(Path(folder), program, WITHOUT_SYNC="1").done.stdout)
    print(
        f"| `{name}` | {sync['saving_s'] / before:.1%} | {1 - after / before:.1%} |",
        flush=True,
    )
