"""Lightning's Trainer, with its sanity check, validation and checkpoints."""

import json
import tempfile
import time
from statistics import median

import lightning
import torch
from torch.utils.data import DataLoader

log = {"train": [], "evaluation": []}


class Model(lightning.LightningModule):
    ended = 0

    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(2048, 2048) for _ in range(3)]
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 2048), *layers)

    def training_step(self, batch):
        return self.net(batch).mean()

    def validation_step(self, batch):
        self.log("loss", self.net(batch).mean(), batch_size=len(batch))

    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        now = time.perf_counter()
        log["train"].append(now - self.ended)
        self.ended = now

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            torch.cuda.synchronize()
            log["evaluation"].append(time.perf_counter() - self.ended)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(batches):
    return DataLoader([torch.zeros(4096, 16)] * batches, batch_size=None)


with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        accelerator="cuda",
        max_epochs=3,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), loader(8), loader(16))
print(json.dumps({kind: median(times) for kind, times in log.items()}))
