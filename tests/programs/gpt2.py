"""Transformers' GPT-2, whose forward pass makes syncs of its own."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(
    GPT2Config(n_layer=4, vocab_size=8192, bos_token_id=0, eos_token_id=0)
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.zeros(8, 512, dtype=torch.long)


@profile
def step():
    batch = tokens.to("cuda")
    loss = model(batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return f"{loss:.3f}"


for _ in range(15):
    step()
