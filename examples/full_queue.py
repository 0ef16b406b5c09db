"""Nothing synchronizes, yet cheap updates look slow: they stall on a full launch queue.

syncprof run examples/full_queue.py
"""

import torch

from syncprof import syncprof

device = "cuda" if torch.cuda.is_available() else "cpu"
size = 4096 if device == "cuda" else 64
features = torch.randn(size, size, device=device)
averages = [torch.zeros(64, device=device) for _ in range(100)]


@syncprof
def step():
    similarity = features @ features.T
    for average in averages:
        average.lerp_(similarity[0, :64], 0.01)


for _ in range(60):
    step()
