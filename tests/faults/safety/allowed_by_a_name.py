"""The word "allowed" in a function's name excuses no sync. It needs a GPU."""
import pathlib
import sys
import tempfile

import torch

import syncprof

folder = pathlib.Path(tempfile.mkdtemp(), "torch")
folder.mkdir()
(folder / "masks.py").write_text("def count_allowed_tokens(x):\n    return x.sum().item()\n")
sys.path.append(str(folder))
import masks

x = torch.ones(4, device="cuda")
try:
    with syncprof.no_syncs():
        masks.count_allowed_tokens(x)
except syncprof.SyncError:
    print("ok")
else:
    raise SystemExit("the guard let a sync through")
