"""What the benchmarks share.

Every figure is a ratio to a peer that is measured in the same run.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = int(os.environ.get("ROUNDS", 3))
HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import launcher  # noqa: E402

if "syncprof" not in sys.modules:
    # Pip compiles an installed copy, but not an editable one.
    compileall.compile_dir(HERE.parents[1] / "syncprof", quiet=2)


def measure(script, *arguments, gpu=False, under_run=False, **environment):
    """Run a script in a process of its own. It prints one JSON value last."""
    run = ["-m", "syncprof", "run", "-q"] if under_run else []
    command = [
        *(launcher() if gpu else []),
        sys.executable,
        *run,
        str(HERE / script),
        *map(str, arguments),
    ]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def peak_megabytes(process="self"):
    # Not getrusage: its figure starts from that of the parent process.
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def both_processes():
    """From inside a profiled program: the peak memory of it and its collector, and the
    collector's CPU seconds.
    """
    from syncprof.ipc import layout
    from syncprof.runtime.controller import controller

    if not controller.instruments:
        return {}
    shared = controller.instruments.client.shared
    while (
        not shared.header[layout.COLLECTOR_PID]
        or shared.lines.backlog + shared.device.backlog > 1 << 18
    ):
        time.sleep(0.05)
    # Every run makes a profile once, however short it is.
    controller.snapshot(controller.sessions[0])
    time.sleep(0.5)
    collector = shared.header[layout.COLLECTOR_PID]
    ticks = (
        Path(f"/proc/{collector}/stat").read_text().rpartition(")")[2].split()[11:13]
    )
    seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return {
        "peak": peak_megabytes() + peak_megabytes(collector),
        "collector": peak_megabytes(collector),
        "cpu": seconds,
    }


def verdict(name, ratio, target, detail, at_least=False):
    is_met = ratio >= target if at_least else ratio <= target
    print(
        f"{name:<44} {ratio:6.3f}x  target {'>=' if at_least else '<='} {target}x  {'met' if is_met else 'MISSED'}  ({detail})",
        flush=True,
    )
    return is_met
