"""A teacher's pass without gradients in each step, which is no evaluation."""

import torch

teacher = torch.nn.Linear(2048, 2048).cuda().eval()
student = torch.nn.Linear(2048, 2048).cuda()
optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
x = torch.zeros(1024, 2048, device="cuda")
for _ in range(12):
    for _ in range(2):
        with torch.no_grad():
            target = teacher(x)
        (student(x) - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
