"""An output that never takes the write holds up neither the exit nor the JSON."""
import os
import pathlib
import subprocess
import sys
import tempfile

folder = pathlib.Path(tempfile.mkdtemp())
os.mkfifo(folder / "stuck.html")
command = [sys.executable, "-m", "syncprof", "run", "-q", "-o", "stuck.html", "-o", "p.json", "-c", "pass"]
job = subprocess.Popen(command, cwd=folder)
try:
    job.wait(30)
except subprocess.TimeoutExpired:
    is_saved = (folder / "p.json").exists()
    (folder / "stuck.html").read_bytes()  # lets it go
    job.wait()
    raise SystemExit(f"still waiting after 30 s; p.json saved: {is_saved}") from None
assert (folder / "p.json").exists()
