"""The longest time between two launches of a steady loop, past its first second: pauses.py TOOL."""

import json
import sys
import time
from array import array

import torch


def loop(seconds):
    times, end = array("d"), time.perf_counter() + seconds
    while (now := time.perf_counter()) < end:
        times.append(now)
        torch.cuda._sleep(1)
        while time.perf_counter() < now + 30e-6:
            sum(range(200))
    return times


torch.zeros(1, device="cuda").item()
if sys.argv[1] != "bare":
    import syncprof

    syncprof(loop, gpu=sys.argv[1], quiet=True)
loop(1)
times = loop(12)
gaps = sorted(b - a for a, b in zip(times, times[1:]))
print(json.dumps({"longest": gaps[-1], "rare": gaps[int(len(gaps) * 0.999)]}))
