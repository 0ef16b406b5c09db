"""`.item()` looks like the hotspot, but it only waits for the attention scores.

syncprof run examples/misleading_item.py
"""

import torch

from syncprof import syncprof

device = "cuda" if torch.cuda.is_available() else "cpu"
width = 2048 if device == "cuda" else 128


@syncprof
def attend(keys, query, weights):
    energy = torch.matmul(keys, weights)
    scores = torch.tanh(energy + query).sum(-1)
    attention = torch.softmax(scores, dim=-1)
    sharpness = attention.max().item()
    return attention, sharpness


keys = torch.randn(128, 128, width, device=device)
query = torch.randn(128, 1, width, device=device)
weights = torch.randn(width, width, device=device)
for _ in range(60):
    attend(keys, query, weights)
