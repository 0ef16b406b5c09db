"""Run against an installed wheel: it has the extensions that its system can have, and
profiles a program.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import syncprof

EXTENSIONS = {
    "linux": ["tracing._recorder", "_signals", "gpu._relay", "gpu._cupti"],
    "darwin": ["tracing._recorder", "_signals"],
}

assert not Path(syncprof.__file__).is_relative_to(Path(__file__).parents[1]), (
    "this is the checkout, not a wheel"
)
for name in EXTENSIONS.get(sys.platform, ()):
    importlib.import_module(f"syncprof.runtime.{name}")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "naps.py").write_text(
        "import time\nfor _ in range(5):\n    time.sleep(0.02)\n"
    )
    subprocess.run(
        [
            sys.executable,
            "-m",
            "syncprof",
            "run",
            "-o",
            "p.json",
            "-o",
            "p.html",
            "naps.py",
        ],
        cwd=folder,
        check=True,
    )
    profile = syncprof.load(os.path.join(folder, "p.json"))
slowest = max((line for _, line in profile.all_lines()), key=lambda line: line.wall_s)
assert (slowest.line, slowest.hits, profile.warnings) == (3, 5, []), profile
