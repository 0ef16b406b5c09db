"""Slurm's variables for a batch script do not make a process a rank."""
import os, pathlib, subprocess, sys, tempfile

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "train.py").write_text("sum(range(100_000))\n")
batch = os.environ | {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
subprocess.run([sys.executable, "-m", "syncprof", "run", "-o", "p.json", "train.py"], cwd=folder, env=batch, check=True)
assert (folder / "p.json").exists(), os.listdir(folder)
