"""One timed run: workloads.py WORK TOOL COUNT. Whole runs are timed, pauses included."""

import json
import sys
import time

from common import peak_megabytes


def tight_loop(count):
    total = 0
    for n in range(count):
        total += n
        total ^= 3


def callee(count):
    total = 0
    for n in range(count):
        total += helper(n)
    return total


def helper(n):
    return n & 3


def unprofiled_callees(count):
    for _ in range(count // 10_000):
        callee(10_000)


def training(width, batch):
    import torch

    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(batch, width, device="cuda")

    def step():
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(20):
        step()
    return step


def main(work, tool, count):
    if work in ("dispatch", "gpu"):
        function, calls, arguments = training(*((64, 32) if work == "dispatch" else (2048, 1024))), count, ()
    else:
        function, calls, arguments = globals()[work], 1, (count,)
    if tool == "line_profiler":
        from line_profiler import LineProfiler

        function = LineProfiler()(function)
    elif tool == "torch.profiler":
        import torch

        profiler = torch.profiler.profile()
        profiler.start()
    elif tool != "bare":
        import syncprof

        windows = {"before_window": {"skip": 10**9}, "after_window": {"steps": 5}}
        function = syncprof(function, **windows.get(tool, {"gpu": tool}))
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    end = time.perf_counter()
    if tool == "torch.profiler":
        profiler.stop()
        profiler.key_averages()
    elif tool not in ("bare", "line_profiler"):
        from syncprof import process

        process.finish_sessions()
    print(json.dumps({"run": end - start, "report": time.perf_counter() - end, "peak": peak_megabytes()}))


main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
