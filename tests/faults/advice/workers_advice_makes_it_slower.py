"""Workers are advised for a loader whose whole epoch is shorter than their start-up.

Run: simgpu syncprof run workers_advice_makes_it_slower.py; time it with and without [follow]
Right: add persistent_workers=True, and promise nothing where an epoch is shorter than the workers' start.
"""
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

workers = 2 if "follow" in sys.argv else 0
loader = DataLoader(TensorDataset(torch.zeros(1024, 16)), batch_size=256, num_workers=workers)
model = torch.nn.Linear(16, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(41):
    if epoch == 1:
        start = time.perf_counter()
    for (batch,) in loader:
        model(batch.cuda()).sum().backward()
        optimizer.step()
print(f"{(time.perf_counter() - start) / 160 * 1e3:.1f} ms a step")
