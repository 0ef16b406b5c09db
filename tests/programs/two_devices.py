"""Each wait goes to its own device's work, and through a copy to the other's."""

import torch

a, b = torch.ones(1024, device="cuda:0"), torch.ones(1024, device="cuda:1")


@profile
def step():
    with torch.cuda.device(1):
        torch.cuda._sleep(25_000_000)
    torch.cuda._sleep(10_000_000)
    a.sum().item()
    moved = b.to("cuda:0")
    torch.cuda._sleep(5_000_000)
    moved.sum().item()
    with torch.cuda.device(1):
        torch.cuda._sleep(8_000_000)
    torch.cuda.synchronize(1)


for _ in range(15):
    step()
