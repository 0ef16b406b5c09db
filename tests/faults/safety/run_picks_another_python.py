"""`syncprof run python` runs the Python that the shell would."""
import os, pathlib, subprocess, sys, tempfile, venv

folder = pathlib.Path(tempfile.mkdtemp())
venv.create(folder / "project_env", symlinks=True)
(folder / "train.py").write_text("import sys\nprint(sys.prefix)\n")
activated = os.environ | {"PATH": f"{folder / 'project_env/bin'}{os.pathsep}{os.environ['PATH']}"}
bare, profiled = (
    subprocess.check_output([*front, "python", "train.py"], cwd=folder, env=activated, text=True)
    for front in ([], [sys.executable, "-m", "syncprof", "run", "-q"])
)
assert profiled == bare, f"ran under {profiled.strip()}, not {bare.strip()}"
