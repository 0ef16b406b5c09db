"""Profiled code that runs on autograd's thread, and waits there."""

import torch
from torch.utils.checkpoint import checkpoint


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    @profile
    def backward(context, gradient):
        torch.cuda._sleep(12_000_000)
        gradient.sum().item()
        torch.cuda._sleep(6_000_000)
        return gradient


@profile
def block(x):
    torch.cuda._sleep(5_000_000)
    return x.sin().cos()


@profile
def step(x):
    loss = checkpoint(block, Slow.apply(x), use_reentrant=False).sum()
    loss.backward()
    return loss.item()


x = torch.ones(16, device="cuda", requires_grad=True)
checkpoint(torch.sin, x, use_reentrant=False)
for _ in range(20):
    step(x)
