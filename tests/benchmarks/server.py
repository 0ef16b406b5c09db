"""server.py COUNT serves that many requests under `syncprof run`, and prints its
memory.
"""

import asyncio
import json
import sys

from common import both_processes


async def handle(number):
    return sum(range(number % 200))


async def serve(count):
    for number in range(count):
        await asyncio.sleep(0)
        await handle(number)


asyncio.run(serve(int(sys.argv[1])))
print(json.dumps(both_processes()))
