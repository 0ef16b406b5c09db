"""The GPU sits idle while the main process decodes samples.

syncprof run examples/slow_loader.py
"""

import time

import torch

from syncprof import syncprof

device = "cuda" if torch.cuda.is_available() else "cpu"


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        time.sleep(0.001)  # stands for reading and decoding a file
        return torch.rand(1024)


@syncprof
def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images in loader:
        loss = model(images.to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


train(torch.nn.Linear(1024, 4096).to(device), torch.utils.data.DataLoader(Images(), batch_size=32))
