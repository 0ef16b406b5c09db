"""A script that starts itself again with exec gets its report and a complete profile."""
import pathlib
import subprocess
import sys
import tempfile
import time

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "train.py").write_text(
    "import os, sys, time\n"
    "if 'AGAIN' not in os.environ:\n"
    "    os.environ['AGAIN'] = '1'\n"
    "    os.execv(sys.executable, [sys.executable, *sys.argv])\n"
    "time.sleep(0.5)\n"
)
command = [sys.executable, "-m", "syncprof", "run", "-o", "p.json", "train.py"]
done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
was_there = (folder / "p.json").exists()
time.sleep(2)
is_marked = '"incomplete"' in (folder / "p.json").read_text()
print(f"status {done.returncode}, stderr {done.stderr!r}, saved by exit: {was_there}, incomplete: {is_marked}")
raise SystemExit(not (done.stderr and was_there and not is_marked))
