"""Reading the loss keeps the host from preparing the next batch while the GPU works.

syncprof run examples/removable_sync.py
ACCUMULATE=1 syncprof run -o after.json examples/removable_sync.py
syncprof diff removable_sync.syncprof.json after.json
"""

import os
import time

import torch

from syncprof import syncprof

device = "cuda" if torch.cuda.is_available() else "cpu"
size = 4096 if device == "cuda" else 64
weights = torch.randn(size, size, device=device)


@syncprof
def step(total):
    time.sleep(0.012)  # stands for tokenizing the next batch
    loss = (weights @ weights).mean()
    if os.environ.get("ACCUMULATE"):
        return total + loss
    return total + loss.item()


total = 0.0
for _ in range(40):
    total = step(total)
print(f"mean loss {total / 40:.3f}")
