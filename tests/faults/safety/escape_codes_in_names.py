"""An escape code in a script's name or text reaches no message and no CSV file."""
import pathlib
import subprocess
import sys
import tempfile

folder = pathlib.Path(tempfile.mkdtemp())
name = "job\x1b[31m.py"
(folder / name).write_text("colour = '\x1b[31m'\n")


def run(*flags):
    return subprocess.run([sys.executable, "-m", "syncprof", "run", *flags, name], cwd=folder, capture_output=True).stderr


outputs = {"saved line": run(), "warning": run("-q", "-p", "x" + name), "csv": run("-q", "-o", "p.csv")}
outputs["csv"] = (folder / "p.csv").read_bytes()
raw = [where for where, content in outputs.items() if b"\x1b" in content]
print("raw ESC in:", raw)
raise SystemExit(bool(raw))
