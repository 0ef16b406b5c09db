"""A run that asks only for the HTML report can be opened again."""
import pathlib, subprocess, sys, tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "train.py").write_text("import time\nfor _ in range(9):\n    time.sleep(0.01)\n")
command = [sys.executable, "-m", "syncprof"]
subprocess.run([*command, "run", "-o", "report.html", "train.py"], cwd=folder, check=True)
saved = [path for path in folder.iterdir() if path.suffix != ".py"]
statuses = {path.name: subprocess.run([*command, "report", "-q", path]).returncode for path in saved}
assert 0 in statuses.values(), f"nothing that was saved can be opened: {statuses}"
