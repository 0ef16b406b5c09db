"""What the benchmarks share. Every figure is a ratio to a peer that is measured in the same run."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import launcher  # noqa: E402


def measure(script, *arguments, gpu=False, **environment):
    """Run a script in a process of its own. It prints one JSON value last."""
    command = [*(launcher() if gpu else []), sys.executable, str(HERE / script), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def peak_megabytes():
    # Not getrusage: its figure starts from that of the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def verdict(name, ratio, target, detail, at_least=False):
    is_met = ratio >= target if at_least else ratio <= target
    print(
        f"{name:<44} {ratio:6.3f}x  target {'>=' if at_least else '<='} {target}x  {'met' if is_met else 'MISSED'}  ({detail})",
        flush=True,
    )
    return is_met
