"""Saves a recording and a report of each case, in the present directory."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from support import CASES, TESTS, launcher

programs = [*sorted(CASES.glob("*.py")), TESTS / "hardware" / "branching_graph.py"]
if importlib.util.find_spec("transformers"):
    programs.append(TESTS / "programs" / "gpt2.py")

Path("profiles").mkdir()
failures = 0
for program in programs:
    print(f"\n{program.name}", flush=True)
    command = ["-m", "syncprof", "run", "-o", f"profiles/{program.stem}.json", program]
    environment = os.environ | {"SYNCPROF_RECORDING": f"recordings/{program.stem}"}
    failures += (
        subprocess.call([*launcher(), sys.executable, *command], env=environment) != 0
    )
sys.exit(failures)
