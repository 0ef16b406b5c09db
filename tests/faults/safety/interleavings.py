"""Runs seeded scripts of blocks side by side, and checks every profile against a model.

Usage: interleavings.py DRIVER FIRST_SEED LAST_SEED

Each actor enters and leaves blocks, calls a decorated function, takes snapshots, forks
and raises. What a block must hold follows from its own actor's script alone, however
the actors are interleaved.
"""

import sys

DRIVER = sys.argv[1]
if DRIVER == "greenlets":
    from gevent import monkey

    monkey.patch_all()

import asyncio
import os
import random
import threading
import traceback

import syncprof

ACTORS = 3
MAX_DEPTH = 3
SHARED_PROFILER = syncprof(quiet=True)
checked = []
failures = []


class Raised(Exception):
    pass


@syncprof(quiet=True)
def work():
    return 1


def calls_in(profile):
    functions = [function for function in profile.functions if function.name == "work"]
    hits = sum(line.hits for function in functions for line in function.lines)
    assert hits == sum(function.calls for function in functions)
    return hits


def check(profile, calls, ending):
    found = calls_in(profile), profile.run.ending, profile.warnings
    assert found == (calls, ending, []), f"{found}, not {calls} calls and {ending}"
    checked.append(profile)


def fork_with_block():
    child = os.fork()
    if not child:
        try:
            with syncprof(quiet=True) as session:
                work()
            check(session.profile, 1, "ok")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def script(chance, blocks):
    """Yields between its steps. `blocks` holds each open session and its calls so far."""
    for _ in range(chance.randint(2, 4)):
        yield
        (step,) = chance.choices(
            ["work", "block", "snapshot", "fork", "raise"], [8, 8, 3, 1, 2]
        )
        if step == "work":
            for _ in range(chance.randint(1, 5)):
                work()
                for entry in blocks:
                    entry["calls"] += 1
        elif step == "block" and len(blocks) < MAX_DEPTH:
            yield from block(chance, blocks)
        elif step == "snapshot" and blocks:
            entry = chance.choice(blocks)
            check(entry["session"].snapshot(), entry["calls"], "running")
        elif step == "fork":
            fork_with_block()
        elif step == "raise" and blocks:
            raise Raised


def block(chance, outer):
    profiler = chance.choice([SHARED_PROFILER, syncprof(quiet=True)])
    entry = {"calls": 0}
    ending = "ok"
    try:
        with profiler as entry["session"]:
            yield from script(chance, [*outer, entry])
    except Raised:
        ending = "error"
    profile = entry["session"].profile
    check(profile, entry["calls"], ending)
    assert "block" in [function.name for function in profile.functions]


def actor(seed):
    chance = random.Random(seed)
    try:
        yield from block(chance, [])
        yield from script(chance, [])
    except BaseException:
        failures.append(f"seed {seed}: {traceback.format_exc()}")


def run_threads(target, arguments):
    threads = [threading.Thread(target=target, args=[each]) for each in arguments]
    for thread in threads:
        thread.start()
    return threads


def racing_threads(actors, chance):
    sys.setswitchinterval(1e-5)
    for thread in run_threads(list, actors):
        thread.join()


def threads_in_turn(actors, chance):
    turns = {steps: threading.Semaphore(0) for steps in actors}
    step_done = threading.Semaphore(0)

    def take_turns(steps):
        turns[steps].acquire()
        for _ in steps:
            step_done.release()
            turns[steps].acquire()
        del turns[steps]
        step_done.release()

    threads = run_threads(take_turns, actors)
    while turns:
        chance.choice(list(turns.values())).release()
        step_done.acquire()
    for thread in threads:
        thread.join()


def tasks(actors, chance):
    async def take_turns(steps):
        for _ in steps:
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*map(take_turns, actors))

    asyncio.run(main())


def greenlets(actors, chance):
    import gevent

    def take_turns(steps):
        for _ in steps:
            for _ in range(chance.randrange(4)):
                gevent.sleep(0)

    gevent.joinall([gevent.spawn(take_turns, steps) for steps in actors])


for seed in range(int(sys.argv[2]), int(sys.argv[3]) + 1):
    actors = [actor(f"{seed}.{number}") for number in range(ACTORS)]
    globals()[DRIVER](actors, random.Random(seed))
print(len(checked))
sys.exit("\n".join(failures) or None)
