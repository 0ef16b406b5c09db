"""After from_torch_profiler, the program can still export its trace."""
import pathlib, tempfile
import torch
import syncprof

with torch.profiler.profile(with_stack=True) as prof:
    torch.ones(64, 64) @ torch.ones(64, 64)
syncprof.from_torch_profiler(prof, quiet=True)
path = pathlib.Path(tempfile.mkdtemp(), "trace.json")
prof.export_chrome_trace(str(path))
assert "aten::mm" in path.read_text()
