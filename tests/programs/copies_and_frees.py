"""Waits that torch does not announce: a pageable non-blocking copy, and a free."""

import torch

pageable = torch.ones(1 << 20)
torch.ones(1, device="cuda").item()


@profile
def step():
    torch.cuda._sleep(15_000_000)
    on_device = pageable.to("cuda", non_blocking=True)
    scratch = torch.empty(64 << 20, device="cuda")
    torch.cuda._sleep(10_000_000)
    del scratch
    torch.cuda.empty_cache()
    return on_device


for _ in range(20):
    step()
