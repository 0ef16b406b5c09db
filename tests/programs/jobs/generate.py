"""Transformers' generate(), timed by a streamer as a user would see it."""

import contextlib
import itertools
import json
import time
from statistics import median

import torch
from transformers import GPT2Config, GPT2LMHeadModel


class Streamer:
    def __init__(self):
        self.times = []

    def put(self, ids):
        self.times.append(time.perf_counter())
        # The simulated device computes no values, so no stopping criterion is ever met.
        if len(self.times) > 10:
            raise InterruptedError

    def end(self):
        pass


config = GPT2Config(
    n_layer=2,
    n_embd=1024,
    n_head=8,
    vocab_size=512,
    n_positions=256,
    bos_token_id=None,
    eos_token_id=None,
)
with torch.device("cuda"):
    model = GPT2LMHeadModel(config).eval()
prompts = torch.zeros(32, 128, dtype=torch.long, device="cuda")
log = {"prefill": [], "decode": []}
for _ in range(4):
    streamer = Streamer()
    start = time.perf_counter()
    with contextlib.suppress(InterruptedError):
        model.generate(prompts, max_new_tokens=10, streamer=streamer, pad_token_id=1)
    _, *tokens = streamer.times
    log["prefill"].append(tokens[0] - start)
    log["decode"] += [later - earlier for earlier, later in itertools.pairwise(tokens)]
print(json.dumps({kind: median(times[1:]) for kind, times in log.items()}))
