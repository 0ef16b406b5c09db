"""A job script that builds on PYTHONPATH runs as it does unprofiled."""
import os
import pathlib
import subprocess
import sys
import tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "tools").mkdir()
(folder / "model.py").write_text("")
(folder / "tools/train.py").write_text("import model\n")
environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
failed = False
for value in ("$PYTHONPATH:src", "${PYTHONPATH:-.}"):
    (folder / "job.sh").write_text(f"export PYTHONPATH={value}\n{sys.executable} tools/train.py\n")
    alone, profiled = (
        subprocess.run([*front, "bash", "job.sh"], cwd=folder, env=environment, capture_output=True, text=True)
        for front in ([], [sys.executable, "-m", "syncprof", "run", "-q"])
    )
    print(value, "alone:", alone.returncode, "profiled:", profiled.returncode)
    failed |= alone.returncode != profiled.returncode
raise SystemExit(failed)
