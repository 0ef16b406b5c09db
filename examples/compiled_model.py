"""A compiled model: its kernels, forward and backward, go to the lines inside it.

syncprof run examples/compiled_model.py
"""

import torch


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(2048, 4096, bias=False)
        self.down = torch.nn.Linear(4096, 1024, bias=False)

    def forward(self, x):
        hidden = self.up(x)
        hidden = torch.relu(hidden)
        hidden = hidden * 2 + 1
        return self.down(hidden)


model = torch.compile(Block().cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(1024, 2048, device="cuda")

for _ in range(20):
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    last_loss = loss.item()
