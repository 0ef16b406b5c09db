"""A merge says that one of its ranks ran out of GPU memory."""
import pathlib
import subprocess
import sys
import tempfile

from syncprof.profile import Function, Line, OutOfMemory, Place, Profile

folder = pathlib.Path(tempfile.mkdtemp())
for rank in (0, 1):
    function = Function("/job/train.py", "step", 1, 1, [Line(2, 1, 1.0, 1.0)], source="def step():\n    model(x)\n")
    profile = Profile(gpu_mode="kernels", wall_s=1.0, functions=[function], rank=rank, world_size=2)
    if rank == 1:
        profile.out_of_memory = OutOfMemory(Place("/job/train.py", 2), 1 << 33, [])
    profile.save(folder / f"p.rank{rank}.json")


def report(path):
    return subprocess.check_output([sys.executable, "-m", "syncprof", "report", path], text=True)


assert "Out of GPU memory" in report(folder / "p.rank1.json")
assert "Out of GPU memory" in report(folder), "the merge lost it"
