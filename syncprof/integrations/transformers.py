"""`Trainer(callbacks=[SyncprofCallback()])` for Hugging Face Transformers."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from syncprof.integrations.trainer import TrainerWindow


def _running_trainer() -> Any:
    """Find the Trainer.

    A callback is not given its Trainer, but that is on the stack.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "train":
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer):
                return owner
        frame = frame.f_back
    return None


def _step_code() -> list[object]:
    trainer = _running_trainer()
    names = "training_step", "compute_loss", "compute_loss_func"
    methods = (getattr(trainer, name, None) for name in names)
    return [method for method in methods if method]


class SyncprofCallback(TrainerWindow, TrainerCallback):
    """Profiles the training step and the model over `steps` steps, after `skip`.

    It takes the decorator's options.
    """

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        self._open(model, *_step_code())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()
