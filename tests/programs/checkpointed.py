"""Activation checkpointing and mixed precision, with a large blocking upload in every step."""

import torch
from torch.utils.checkpoint import checkpoint

layers = [
    torch.nn.TransformerEncoderLayer(512, 8, batch_first=True).cuda() for _ in range(3)
]
optimizer = torch.optim.AdamW(torch.nn.ModuleList(layers).parameters())
scaler = torch.amp.GradScaler()
batch = torch.randn(64, 256, 512)


@profile
def step():
    x = batch.to("cuda")
    with torch.autocast("cuda"):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
    scaler.scale(x.mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


for _ in range(12):
    step()
