"""The upload at the top of a step waits for the whole backward pass of the step before it.

syncprof run examples/blocking_upload.py
"""

import torch
from torch import nn

from syncprof import syncprof

device = "cuda" if torch.cuda.is_available() else "cpu"
width = 4096 if device == "cuda" else 64
model = nn.Sequential(nn.Linear(256, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters())


@syncprof
def train_step(inputs, labels):
    inputs = inputs.to(device)
    labels = labels.to(device)
    loss = nn.functional.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


batch = torch.randn(2048, 256), torch.randint(10, (2048,))
for _ in range(30):
    train_step(*batch)
