"""Epochs of training with evaluation and checkpoints, in one flat script."""

import json
import tempfile
import time
from statistics import median

import torch
from torch.utils.data import DataLoader, TensorDataset


def loader(batches):
    samples = TensorDataset(
        torch.zeros(batches * 2048, 16), torch.zeros(batches * 2048, 16)
    )
    indices = [slice(at, at + 2048) for at in range(0, len(samples), 2048)]
    return DataLoader(samples, sampler=indices, batch_size=None)


layers = [torch.nn.Linear(16, 2048), *(torch.nn.Linear(2048, 2048) for _ in range(3))]
model = torch.nn.Sequential(*layers, torch.nn.Linear(2048, 16)).cuda()
criterion = torch.nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
log = {"train": [], "evaluation": [], "checkpoint": []}
with tempfile.TemporaryDirectory() as folder:
    for epoch in range(3):
        model.train()
        start = time.perf_counter()
        for x, y in loader(10):
            loss = criterion(model(x.cuda()), y.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            log["train"].append(time.perf_counter() - start)
            start = time.perf_counter()

        model.eval()
        total = 0
        with torch.no_grad():
            for x, y in loader(20):
                total += criterion(model(x.cuda()), y.cuda()).item()
        log["evaluation"].append(time.perf_counter() - start)

        start = time.perf_counter()
        torch.save(model.state_dict(), f"{folder}/{epoch}.pt")
        log["checkpoint"].append(time.perf_counter() - start)
print(json.dumps({kind: median(times) for kind, times in log.items()}))
