"""The loader advice names the line that made another DataLoader.

Run: simgpu syncprof run wrong_loader_named.py
Right: the line of train_loader, whose samples are the ones that the advice measured.
"""
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.zeros(16)


train_loader = DataLoader(Slow(), batch_size=4)
val_loader = DataLoader(torch.zeros(8, 16), batch_size=4)
model = torch.nn.Linear(16, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    for batch in train_loader:
        torch.cuda._sleep(4_000_000)
        model(batch.cuda()).sum().backward()
        optimizer.step()
    with torch.no_grad():
        for batch in val_loader:
            model(batch.cuda())
