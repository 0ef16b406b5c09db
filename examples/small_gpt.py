"""A small GPT with common faults. docs/worked-example.md mends them one by one.

syncprof run examples/small_gpt.py [--autocast] [--workers N] [--sdpa]
"""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--sdpa", action="store_true")
fixes = parser.parse_args()
VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 4096, 768, 12, 1024, 16


class Text(torch.utils.data.Dataset):
    def __len__(self):
        return 24 * BATCH

    def __getitem__(self, index):
        time.sleep(0.004)  # stands for reading from a slow disk
        return torch.randint(VOCABULARY, (LENGTH + 1,))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if fixes.sdpa:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            scores = (q @ k.transpose(-1, -2) / 8).softmax(-1)
            mixed = scores @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for tokens in torch.utils.data.DataLoader(Text(), BATCH, num_workers=fixes.workers, pin_memory=True):
    tokens = tokens.to("cuda", non_blocking=True)
    with torch.autocast("cuda", torch.bfloat16, enabled=fixes.autocast):
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    last_loss = loss.item()
