"""A library's model: the report follows the work into its lines and modules. Needs transformers.

syncprof run examples/library_model.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    num_hidden_layers=2, hidden_size=512, intermediate_size=2048, num_attention_heads=8, vocab_size=4096
)
model = LlamaForCausalLM(config).cuda()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(config.vocab_size, (8, 512), device="cuda")

for _ in range(20):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    last_loss = loss.item()
