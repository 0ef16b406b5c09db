"""A leftover @profile discards no run, and a report of one part says what is outside it."""
import pathlib, subprocess, sys, tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "util.py").write_text("""try:
    profile
except NameError:
    def profile(function):
        return function
@profile
def tokenize(x):
    return x + 1
""")
loop = "import time\nfor step in range(20):\n    time.sleep(0.02)\n"
programs = {"early": f"import util\n{loop}    util.tokenize(1)\n", "late": f"{loop}import util\n"}
reports = {}
for name, text in programs.items():
    (folder / "train.py").write_text(text)
    command = [sys.executable, "-m", "syncprof", "run", "train.py"]
    reports[name] = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    print(reports[name])
assert "time.sleep" in reports["late"], "the run was discarded"
assert "outside profiled code. Only tokenize" in " ".join(reports["early"].split())
