"""Overlapping tasks that enter one profiler each get their own profile."""
import asyncio

import syncprof

profiler = syncprof(quiet=True)


async def handle(seconds):
    with profiler as session:
        await asyncio.sleep(seconds)
    return session.profile and session.profile.wall_s


async def main():
    return await asyncio.gather(handle(0.1), handle(1.0))


short, long = asyncio.run(main())
print("recorded:", short, long)
raise SystemExit(not (short and long and long > 0.6))
