"""Some 400,000 records, so that `auto` has to scale from windows."""

import torch

x = torch.ones(16, device="cuda")


@profile
def step():
    torch.cuda._sleep(3_000_000)
    for _ in range(60):
        x.add_(1)
    torch.cuda._sleep(1_000_000)
    x.sum().item()


for _ in range(3000):
    step()
