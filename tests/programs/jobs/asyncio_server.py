"""A server whose handler awaits a store, and misses its cache in one request of ten."""

import asyncio
import json
import time
from statistics import median

import torch

model = torch.nn.Linear(4096, 4096).cuda()
x = torch.zeros(4096, 4096, device="cuda")
latencies = []


async def handle(reader, writer):
    start = time.perf_counter()
    number = int(await reader.readline())
    await asyncio.sleep(0.004)
    if number % 10 == 5:
        time.sleep(0.03)
    with torch.no_grad():
        answer = model(x).sum().item()
    writer.write(f"{answer}\n".encode())
    writer.close()
    latencies.append(time.perf_counter() - start)


async def main():
    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        for number in range(40):
            await asyncio.sleep(0.03)
            reader, writer = await asyncio.open_connection(
                *server.sockets[0].getsockname()
            )
            writer.write(f"{number}\n".encode())
            await reader.read()
            writer.close()


asyncio.run(main())
print(json.dumps({"request": median(latencies[1:])}))
