"""no_syncs() guards a function that it decorates. It needs a GPU."""
import torch

import syncprof

x = torch.ones(4, device="cuda")
try:

    @syncprof.no_syncs()
    def step():
        return x.sum().item()

    step()
except syncprof.SyncError:
    print("ok")
else:
    raise SystemExit("the guard let a sync through")
