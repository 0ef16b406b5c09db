"""Files of two runs in one directory are not merged."""
import os, pathlib, subprocess, sys, tempfile
import syncprof

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "train.py").write_text("""import sys, time
def step():
    time.sleep(float(sys.argv[1]))
for _ in range(10):
    step()
""")
command = [sys.executable, "-m", "syncprof"]
for job, (size, seconds) in enumerate(((4, "0.05"), (2, "0.01"))):
    for rank in range(size):
        slurm = {"SLURM_JOB_ID": str(job), "SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size)}
        run = [*command, "run", "-q", "-o", "profiles/p.json", "train.py", seconds]
        subprocess.run(run, cwd=folder, env=os.environ | slurm, check=True)
subprocess.run([*command, "report", "profiles", "-o", "merged.json"], cwd=folder, check=True)
merged = syncprof.load(folder / "merged.json")
assert len(merged.ranks) == 2, f"{len(merged.ranks)} ranks, {merged.step_s:.3f} s a step, {merged.warnings}"
