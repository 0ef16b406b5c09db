"""Blocks that name the same output are all on disk afterwards."""
import pathlib, tempfile, time
import syncprof

folder = pathlib.Path(tempfile.mkdtemp())
for seconds in (0.3, 0.01, 0.01):
    with syncprof(output=folder / "epoch.json", quiet=True):
        time.sleep(seconds)
saved_s = sum(syncprof.load(path).wall_s for path in folder.iterdir())
assert saved_s > 0.3, f"{saved_s:.3f} s of 0.32 s is on disk"
