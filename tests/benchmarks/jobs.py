"""The targets for children and standby: python tests/benchmarks/jobs.py [ROW...]."""

import json
import subprocess
import sys
import tempfile
import time
from statistics import median

from common import ROUNDS, both_processes, launcher, measure, verdict


def load(epochs, samples):
    """A sample is a few lines of numpy, about half a millisecond.

    Each epoch has eight new workers.
    """
    import numpy as np
    import torch

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return samples

        def __getitem__(self, index):
            image = np.random.default_rng(index).integers(
                0, 255, (3, 192, 192), np.uint8
            )
            image = image[:, 16:-16, :15:-1].astype(np.float32)
            image = (image - image.mean()) / image.std()
            return torch.from_numpy(image[:, ::4, ::4].copy())

    loader = torch.utils.data.DataLoader(Images(), 32, num_workers=8)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in loader:
            batch.sum()
    seconds = time.perf_counter() - start
    return {"run": seconds, **(both_processes() if "syncprof" in sys.modules else {})}


def train_when_told():
    """Times a stretch of dispatch-bound steps for each line of its input."""
    from workloads import GPU_WORK

    step = GPU_WORK["dispatch"]()
    print(flush=True)
    for order in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(order)):
            step()
        print(time.perf_counter() - start, flush=True)


def loader():
    runs = [
        [
            measure("jobs.py", "--load", 3, 6400, under_run=on)["run"]
            for on in (False, True)
        ]
        for _ in range(ROUNDS)
    ]
    bare, ours = map(median, zip(*runs))
    yield verdict(
        "A loader with 8 workers / bare",
        ours / bare,
        1.10,
        f"{ours:.2f} s against {bare:.2f} s",
    )


def epochs():
    few, many = (
        measure("jobs.py", "--load", count, 256, under_run=True)["peak"]
        for count in (5, 50)
    )
    yield verdict(
        "Memory, ten times the epochs",
        many / few,
        1.10,
        f"{many:.0f} MB against {few:.0f} MB",
    )


def standby():
    """The two jobs take turns, in segments that are short against the machine's changes
    of speed.
    """

    def stretch(job, steps):
        print(steps, file=job.stdin, flush=True)
        return float(job.stdout.readline())

    def ratio():
        pairs = [
            [stretch(job, 20) for job in (bare, ours)[:: 1 - turn % 2 * 2]][
                :: 1 - turn % 2 * 2
            ]
            for turn in range(60 * ROUNDS)
        ]
        return median(second / first for first, second in pairs)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = (
        [*launcher(), sys.executable, *run, __file__, "--train"]
        for run in ([], ["-m", "syncprof", "run", "--standby"])
    )
    with tempfile.TemporaryDirectory() as folder:
        bare, ours = (
            subprocess.Popen(command, cwd=folder, **pipes) for command in commands
        )
        with bare, ours:
            bare.stdout.readline()
            ours.stdout.readline()
            yield verdict(
                "Standby, before an attach / bare", ratio(), 1.01, "dispatch-bound"
            )
            attach = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "syncprof",
                    "attach",
                    "-q",
                    "--steps=100",
                    str(ours.pid),
                ]
            )
            while attach.poll() is None:
                stretch(ours, 20)
            assert attach.returncode == 0
            yield verdict(
                "Standby, after an attach / bare", ratio(), 1.01, "dispatch-bound"
            )


if sys.argv[1:2] == ["--load"]:
    print(json.dumps(load(*map(int, sys.argv[2:]))))
elif sys.argv[1:2] == ["--train"]:
    train_when_told()
else:
    rows = [
        row
        for row in (loader, epochs, standby)
        if row.__name__ in (sys.argv[1:] or [row.__name__])
    ]
    results = [is_met for row in rows for is_met in row()]
    sys.exit(not all(results))
