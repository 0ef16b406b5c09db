"""One timed run: workloads.py WORK TOOL COUNT. Whole runs are timed, pauses included."""

import json
import os
import sys
import time

from common import both_processes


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

    layers = [
        layer
        for _ in range(8)
        for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())
    ]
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


def transformer():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=256, n_positions=32)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.zeros(2, 32, dtype=torch.long, device="cuda")

    def step():
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(5):
        step()
    return step


def launches():
    import torch

    def step():
        for _ in range(1000):
            torch.cuda._sleep(1)

    torch.zeros(1, device="cuda").item()
    return step


def encoding(kernel_cycles, *, trains):
    """A tight Python loop beside a kernel."""
    import torch

    text = "some text to encode " * 2500
    vocabulary = {letter: number for number, letter in enumerate(sorted(set(text)))}
    weight = torch.zeros(8, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step():
        torch.cuda._sleep(kernel_cycles)
        ids = []
        for letter in text:
            if letter in vocabulary:
                ids.append(vocabulary[letter])
        if trains:
            weight.sum().backward()
            optimizer.step()
        return weight.sum().item()

    return step


GPU_WORK = {
    "python_beside_gpu": lambda: encoding(8_000_000, trains=True),
    "python_heavy": lambda: encoding(100_000, trains=True),
    "python_without_training": lambda: encoding(100_000, trains=False),
    "dispatch": lambda: training(64, 32),
    "gpu": lambda: training(2048, 1024),
    "transformer": transformer,
    "launches": launches,
}


def main(work, tool, count):
    function, calls, arguments = (
        (GPU_WORK[work](), count, ())
        if work in GPU_WORK
        else (globals()[work], 1, (count,))
    )
    if tool == "line_profiler":
        from line_profiler import LineProfiler

        function = LineProfiler()(function)
    elif tool.startswith("torch.profiler"):
        import torch

        profiler = torch.profiler.profile(with_stack=tool.endswith("stacks"))
        profiler.start()
    elif tool not in ("bare", "run"):
        import syncprof

        windows = {"before_window": {"skip": 10**9}, "after_window": {"steps": 5}}
        function = syncprof(function, **windows.get(tool, {"gpu": tool}))
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    end = time.perf_counter()
    figures = {"run": end - start}
    if tool == "torch.profiler":
        profiler.stop()
        profiler.key_averages()
    elif "syncprof" in sys.modules:
        from syncprof.runtime.controller import controller

        figures |= both_processes()
        end = time.perf_counter()
        for session in controller.sessions:
            session.finish()
    print(json.dumps(figures | {"report": time.perf_counter() - end}), flush=True)
    os._exit(0)  # torch.profiler with stacks would take minutes to stop


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
