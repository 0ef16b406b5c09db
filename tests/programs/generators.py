"""Work launched in generators, in lambdas, under recursion and just before an exception."""

import torch

x = torch.ones(16, device="cuda")


@profile
def batches():
    for _ in range(10):
        torch.cuda._sleep(8_000_000)
        yield x
        torch.cuda._sleep(4_000_000)


@profile
def fail():
    torch.cuda._sleep(12_000_000)
    raise ValueError


@profile
def descend(depth):
    torch.cuda._sleep(2_000_000)
    if depth:
        descend(depth - 1)
    x.sum().item()


@profile
def main():
    launches = (torch.cuda._sleep(6_000_000) for _ in range(10))
    for batch in batches():
        try:
            fail()
        except ValueError:
            next(launches)
        batch.sum().item()
        descend(3)
    torch.cuda.synchronize()


main()
