"""No output holds the text of lines that cost nothing. The tokens are made up."""
import pathlib, subprocess, sys, tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "local_settings.py").write_text('API_KEY = "SECRET_IN_SETTINGS"\n# old key: SECRET_IN_COMMENT\nRATE = 0.1\n')
(folder / "train.py").write_text("""import time
from local_settings import RATE
def upload():
    return "SECRET_NEVER_RUN"
def step():
    time.sleep(0.01)
for _ in range(20):
    step()
""")
outputs = ["p.json", "p.html", "p.md", "p.csv", "p.speedscope.json"]
flags = [word for name in outputs for word in ("-o", name)]
subprocess.run([sys.executable, "-m", "syncprof", "run", "-q", *flags, "train.py"], cwd=folder, check=True)
words = "SECRET_IN_SETTINGS", "SECRET_IN_COMMENT", "SECRET_NEVER_RUN"
found = {name: [word for word in words if word in (folder / name).read_text()] for name in outputs}
print(*found.items(), sep="\n")
assert not any(found.values())
