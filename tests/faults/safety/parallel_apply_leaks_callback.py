"""DataParallel's new threads make torch print nothing. It needs two GPUs."""
import torch

replicas = [torch.nn.Linear(2048, 2048).to(device) for device in (0, 1)]
inputs = [(torch.randn(8192, 2048, device=device),) for device in (0, 1)]
optimizer = torch.optim.SGD([p for replica in replicas for p in replica.parameters()], lr=0.1)
for step in range(25):
    outputs = torch.nn.parallel.parallel_apply(replicas, inputs)
    loss = sum(output.mean().to(0) for output in outputs)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
