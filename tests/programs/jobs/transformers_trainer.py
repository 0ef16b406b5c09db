"""Transformers' Trainer, with evaluation and checkpoints."""

import json
import tempfile
import time
from statistics import median

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

log = {"train": [], "evaluation": []}


class Timing(TrainerCallback):
    ended = None

    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        now = time.perf_counter()
        log["train"].append(now - (self.ended or now))
        self.ended = now

    def on_evaluate(self, args, state, control, metrics, **_):
        log["evaluation"].append(metrics["eval_runtime"])


def samples(count):
    ids = torch.zeros(512, dtype=torch.long)
    return [{"input_ids": ids, "labels": ids}] * count


config = GPT2Config(
    n_layer=2,
    n_embd=1024,
    n_head=8,
    vocab_size=1024,
    n_positions=512,
    bos_token_id=0,
    eos_token_id=0,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=18,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        eval_strategy="steps",
        eval_steps=6,
        save_steps=6,
        save_only_model=True,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=samples(320),
        eval_dataset=samples(128),
        callbacks=[Timing()],
    )
    trainer.train()
print(json.dumps({kind: median(times) for kind, times in log.items()}))
