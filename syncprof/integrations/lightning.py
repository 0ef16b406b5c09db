"""`Trainer(callbacks=[SyncprofCallback()])` for PyTorch Lightning."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from syncprof.integrations.trainer import TrainerWindow

# The two packages' Callback classes are unrelated, so follow the one that the program
# uses.
if "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class SyncprofCallback(TrainerWindow, Callback):
    """Profiles the LightningModule over `steps` batches, after `skip`.

    It takes the decorator's options.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._open(module)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._end_step()

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(exception)
