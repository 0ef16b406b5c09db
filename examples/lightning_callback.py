"""One callback profiles a window of Lightning's steps, and finds the syncs that Lightning makes itself.

python examples/lightning_callback.py
"""

import lightning
import torch

from syncprof.integrations.lightning import SyncprofCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10))

    def training_step(self, batch):
        inputs, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layers(inputs), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = torch.utils.data.TensorDataset(torch.randn(2048, 512), torch.randint(10, (2048,)))
trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    logger=False,
    enable_checkpointing=False,
    callbacks=[SyncprofCallback(output="lightning.json")],
)
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=128))
