"""Logs the headline figures, the lines, the HTML report and the trace to Weights & Biases.

WANDB_MODE=offline python examples/wandb_logging.py
"""

import torch
import wandb

from syncprof import syncprof
from syncprof.integrations.wandb import log

weights = torch.randn(1024, 1024, device="cuda" if torch.cuda.is_available() else "cpu")

with wandb.init(project="syncprof-example"):
    with syncprof() as session:
        for _ in range(20):
            product = weights @ weights
            wandb.log({"norm": product.norm().item()})
            syncprof.step()
    log(session)
