"""Measures what is so far only read or inferred about CUDA and CUPTI. It judges
nothing.
"""

import json
import time
from statistics import median

import torch

import syncprof

CYCLES = 4_000_000
x = torch.ones((), device="cuda")
streams = torch.cuda.Stream(), torch.cuda.Stream()


def seconds(function, rounds=9):
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return median(times)


def two_streams():
    for _ in range(4):
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(CYCLES)
            stream.record_event()
    torch.cuda.synchronize()


def hundred_launches():
    for _ in range(100):
        torch.cuda._sleep(1)


def queue_depth():
    """Count the launches behind a long kernel until one blocks."""
    torch.cuda._sleep(100 * CYCLES)
    for count in range(20_000):
        start = time.perf_counter()
        torch.cuda._sleep(1)
        if time.perf_counter() - start > 0.05:
            return count
    return None


def largest_upload_that_does_not_block():
    largest = 0
    for size in (2**10, 2**14, 2**16, 2**18, 2**20, 2**22, 2**24):
        data = torch.zeros(size, dtype=torch.uint8)

        def upload(data=data):
            torch.cuda._sleep(5 * CYCLES)
            data.cuda(non_blocking=True)

        if seconds(upload, 3) < kernel_s * 4:
            largest = size
    return largest


def measurements():
    return {
        "two streams, in kernels (4 if they overlap)": seconds(two_streams) / kernel_s,
        "a launch, us": seconds(hundred_launches) * 1e4,
        "an event record, us": seconds(streams[0].record_event, 99) * 1e6,
        "an idle .item(), us": seconds(x.item, 99) * 1e6,
    }


kernel_s = seconds(lambda: (torch.cuda._sleep(CYCLES), torch.cuda.synchronize()))
answers = {
    "queue depth": queue_depth(),
    "largest pageable upload that does not block": largest_upload_that_does_not_block(),
    "before CUPTI": measurements(),
}
with syncprof(gpu="cupti", quiet=True) as session:
    answers["under CUPTI"] = measurements()
    queue_depth()
answers["after CUPTI"] = measurements()
answers["kinds of sync seen"] = sorted({sync.kind for sync in session.profile.syncs})
answers["warnings"] = [notice.message for notice in session.profile.warnings]
print(json.dumps(answers, indent=1))
