"""A real model that never syncs, so that its launches stall inside unprofiled callees."""

import torch

layer = torch.nn.TransformerEncoderLayer(1024, 8, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())
x = torch.randn(32, 128, 1024, device="cuda")


@profile
def train():
    for _ in range(20):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


train()
