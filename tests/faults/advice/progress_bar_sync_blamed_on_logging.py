"""Lightning's sync for prog_bar=True is not traced to prog_bar=True.

Run: simgpu syncprof run progress_bar_sync_blamed_on_logging.py [follow] [nobar]
Right: "Log with prog_bar=False", at the self.log line.
"""
import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        torch.cuda._sleep(5_000_000)
        loss = self.layer(batch).sum()
        if index % 10 == 0 or "follow" not in sys.argv:
            self.log("loss", loss, prog_bar="nobar" not in sys.argv, on_epoch=False)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(200, 8), pin_memory=True))
