"""One callback profiles the Trainer's step and the model's own forward methods.

python examples/transformers_callback.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from syncprof.integrations.transformers import SyncprofCallback

model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=1024, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1024, (80, 128))]
arguments = TrainingArguments("out", num_train_epochs=1, save_strategy="no", report_to=[])
callback = SyncprofCallback(skip=2, steps=5, output="transformers.json")
Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
