"""A worker that takes requests from a queue."""

import json
import queue
import threading
import time
from statistics import median

import torch

model = torch.nn.Linear(4096, 4096).cuda()
x = torch.zeros(4096, 4096, device="cuda")
requests = queue.Queue()
latencies = []


def work():
    while requests.get():
        start = time.perf_counter()
        with torch.no_grad():
            model(x).sum().item()
        latencies.append(time.perf_counter() - start)


worker = threading.Thread(target=work)
worker.start()
for _ in range(20):
    time.sleep(0.04)
    requests.put(True)
requests.put(False)
worker.join()
print(json.dumps({"request": median(latencies[1:])}))
