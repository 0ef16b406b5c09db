"""More children live at once than the collector may open files. All are counted."""
import json
import pathlib
import resource
import subprocess
import sys
import tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "job.py").write_text(
    "import multiprocessing, os, time\n"
    "def work():\n    time.sleep(3)\n"
    "for _ in range(60):\n"
    "    if not os.fork():\n        work()\n        os._exit(0)\n"
    "for _ in range(60):\n    os.wait()\n"
)
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
subprocess.run([sys.executable, "-m", "syncprof", "run", "-q", "-o", "p.json", "job.py"], cwd=folder)
profile = json.loads((folder / "p.json").read_text())
count = sum(child["count"] for child in profile["children"])
print(count, "of 60 children; warnings:", profile["warnings"])
raise SystemExit(count != 60 or bool(profile["warnings"]))
