"""Rank 1 reads from a slow disk, and every rank looks slow in backward().

torchrun --nproc-per-node 2 -m syncprof run examples/straggler.py [ddp|fsdp] [delay in seconds]
syncprof report straggler.syncprof.rank*.json
"""

import os
import sys
import time

import torch
import torch.distributed as dist

wrapper = sys.argv[1] if len(sys.argv) > 1 else "ddp"
delay = float(sys.argv[2]) if len(sys.argv) > 2 else 0.02
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1)).to(device)
if wrapper == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(30):
    if delay and dist.get_rank() == 1:
        time.sleep(delay)
    loss = model(torch.randn(64, 256, device=device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
