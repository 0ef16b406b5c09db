"""A run that dies of a mistyped flag leaves the earlier profile on disk."""
import pathlib, subprocess, sys, tempfile
import syncprof

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "train.py").write_text("""import argparse, time
argparse.ArgumentParser().parse_args()
def step():
    time.sleep(0.01)
for _ in range(30):
    step()
""")
run = [sys.executable, "-m", "syncprof", "run", "-q", "train.py"]
subprocess.run(run, cwd=folder, check=True)
assert subprocess.run([*run, "--typo"], cwd=folder, capture_output=True).returncode == 2
saved = [syncprof.load(path) for path in folder.rglob("*.json")]
print([(profile.step_count, profile.warnings) for profile in saved])
assert any(profile.step_count == 30 for profile in saved), "the good profile is gone"
