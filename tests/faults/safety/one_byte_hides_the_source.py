"""A Latin-1 letter in a comment does not hide a file's text."""
import pathlib
import subprocess
import sys
import tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "data.py").write_bytes("import time\n\n# café\ndef work():\n    time.sleep(0.05)\n".encode("latin-1"))
(folder / "train.py").write_text("import data\ndata.work()\n")
done = subprocess.run([sys.executable, "-m", "syncprof", "run", "train.py"], cwd=folder, capture_output=True, text=True)
print(done.stderr)
raise SystemExit(done.returncode or "time.sleep(0.05)" not in done.stderr)
