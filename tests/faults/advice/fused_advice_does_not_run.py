"""fused=True is advised for an optimizer that has no such argument.

Run: simgpu syncprof run fused_advice_does_not_run.py [follow]
Right: offer fused=True only to an optimizer that takes it; otherwise only bfloat16.
"""
import sys

import torch

options = {"fused": True} if "follow" in sys.argv else {}
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, device="cuda") for _ in range(12)])
optimizer = torch.optim.RMSprop(model.parameters(), **options)
scaler = torch.amp.GradScaler()
x = torch.zeros(2048, 2048, device="cuda")
for step in range(80):
    with torch.autocast("cuda", torch.float16):
        loss = model(x).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
