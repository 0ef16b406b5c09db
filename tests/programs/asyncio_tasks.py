"""One coroutine launches and another waits, so the waiter has next to no time of its own."""

import asyncio

import torch

a = torch.randn(4096, 4096, device="cuda")
(a @ a).sum().item()


@profile
async def produce(queue):
    for _ in range(30):
        await queue.put(a @ a)
    await queue.put(None)


@profile
async def consume(queue):
    while (product := await queue.get()) is not None:
        product.sum().item()


async def main():
    queue = asyncio.Queue(2)
    await asyncio.gather(produce(queue), consume(queue))


asyncio.run(main())
