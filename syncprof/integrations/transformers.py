"""`Trainer(callbacks=[SyncprofCallback()])` for Hugging Face Transformers."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from syncprof.integrations.trainer import TrainerWindow


def _step_code() -> list[object]:
    """A callback is not given its Trainer, whose methods are the user's step. It is on the stack, though."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "train" and isinstance(
            trainer := frame.f_locals.get("self"), Trainer
        ):
            return [
                trainer.training_step,
                trainer.compute_loss,
                *filter(None, [getattr(trainer, "compute_loss_func", None)]),
            ]
        frame = frame.f_back
    return []


class SyncprofCallback(TrainerWindow, TrainerCallback):
    """Profiles the training step and the model over `steps` steps, after `skip`. It takes the decorator's options."""

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        self._open(model, *_step_code())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()
