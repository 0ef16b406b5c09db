"""No line of this step reads a tensor, but GradScaler does, inside `scaler.step`.

syncprof run --ops examples/hidden_sync.py        (needs a GPU)
"""

import torch
from torch import nn

from syncprof import syncprof

model = nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()


@syncprof
def train_step(batch):
    with torch.autocast("cuda"):
        loss = model(batch).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


for _ in range(20):
    train_step(torch.randn(1024, 2048, device="cuda"))
