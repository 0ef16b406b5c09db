"""Rollouts in a slow environment, each followed by updates."""

import json
import time
from statistics import median

import torch

actor = torch.nn.Sequential(
    torch.nn.Linear(64, 2048), torch.nn.Linear(2048, 2048)
).cuda()
critic = torch.nn.Linear(64, 1).cuda()
optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.1)
states = torch.zeros(4096, 64, device="cuda")
log = {"train": [], "rollout": []}
for _ in range(6):
    start = time.perf_counter()
    for at in range(32):
        with torch.no_grad():
            action = actor(states[at : at + 4]).argmax(-1).cpu()
            value = critic(states[at : at + 4])
        time.sleep(0.003)
    log["rollout"].append(time.perf_counter() - start)
    for _ in range(6):
        start = time.perf_counter()
        loss = actor(states).mean() + critic(states).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        log["train"].append(time.perf_counter() - start)
print(json.dumps({kind: median(times[1:]) for kind, times in log.items()}))
