"""Under Transformers' Trainer, a checkpoint's copies are given the fix for logging.

Run: simgpu syncprof run --details checkpoint_sync_blamed_on_logging.py
Right: both are the checkpoint's, and the switch is save_steps.
"""
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=20, save_steps=5, logging_strategy="no", report_to="none")
    Trainer(Model(2048, 2048), args, train_dataset=[{"x": torch.zeros(2048)}] * 160).train()
