"""The longest time between two launches of a steady loop, past its first second:
pauses.py TOOL.
"""

import json
import sys
import time
from array import array

import torch


def loop(seconds):
    times = array("d")
    worked = array("d")
    end = time.perf_counter() + seconds
    while (now := time.perf_counter()) < end:
        times.append(now)
        worked.append(time.thread_time())
        torch.cuda._sleep(1)
        while time.perf_counter() < now + 30e-6:
            sum(range(200))
    return times, worked


torch.zeros(1, device="cuda").item()
if sys.argv[1] != "bare":
    import syncprof

    syncprof(loop, gpu=sys.argv[1], quiet=True)
loop(1)
gaps, working = (sorted(b - a for a, b in zip(times, times[1:])) for times in loop(12))
print(
    json.dumps(
        {
            "longest": gaps[-1],
            "rare": gaps[int(len(gaps) * 0.999)],
            "working": working[-1],
            "over": sum(gap > 0.002 for gap in gaps),
        }
    )
)
