"""paced_jobs.py JOB runs a job, and prints its seconds per step."""

import sys
import time

import torch

import syncprof

WARM_UP = 10
STEPS = 100
TEXT = "some text to encode " * 2500
VOCABULARY = {letter: number for number, letter in enumerate(sorted(set(TEXT)))}


def encode(text):
    ids = []
    for letter in text:
        if letter in VOCABULARY:
            ids.append(VOCABULARY[letter])
    return ids


def training(width, batch):
    layers = [torch.nn.Linear(width, width) for _ in range(16)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(batch, width, device="cuda")

    def step():
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def encoding(kernel_cycles):
    x = torch.zeros(8, device="cuda")

    def step():
        torch.cuda._sleep(kernel_cycles)
        encode(TEXT)
        return x.sum().item()

    return step


JOBS = {
    "gpu_bound": lambda: training(1024, 2048),
    "python_beside_gpu": lambda: encoding(8_000_000),
    "python_heavy": lambda: encoding(100_000),
    "launch_bound": lambda: training(16, 16),
}
step = JOBS[sys.argv[1]]()
for _ in range(WARM_UP):
    step()
syncprof.step()
start = time.perf_counter()
for _ in range(STEPS):
    step()
    syncprof.step()
print((time.perf_counter() - start) / STEPS)
