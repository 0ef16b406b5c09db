"""An explicit gc.collect() in the loop is told to tune the collector.

Run on a GPU or the simulated device: syncprof run explicit_gc.py
Right: say that this line calls gc.collect() on every step, and advise deleting it or calling it every N steps.
"""
import gc

import torch

model = torch.nn.Linear(4096, 4096).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
batch = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
for _ in range(12):
    model(batch).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
