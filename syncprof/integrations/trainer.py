"""What the trainers' callbacks share: a window of the framework's own steps."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from syncprof.errors import describe_error
from syncprof.model.steps import TRAINER
from syncprof.options import Options
from syncprof.runtime import console, decorator
from syncprof.runtime.session import Session
from syncprof.runtime.tracing.selection import Wanted
from syncprof.runtime.tracing.targets import functions_of, is_users_file

if TYPE_CHECKING:
    from syncprof.profile import Profile


def _is_torchs(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    return f"{os.sep}torch{os.sep}" in file and not is_users_file(file)


def model_code(model: Any) -> list[FunctionType]:
    """Find the user's own methods, and the `forward` of every module that is no
    building block.
    """
    functions = functions_of(model)
    for owner in dict.fromkeys(type(module) for module in model.modules()):
        is_building_block = owner.__module__.startswith(
            ("torch.", "lightning.", "pytorch_lightning.")
        )
        if not is_building_block and hasattr(owner, "forward"):
            functions += functions_of(owner.forward)
    return [function for function in functions if not _is_torchs(function)]


class TrainerWindow:
    """`profile` is the result, once the window or the training has ended."""

    def __init__(
        self,
        skip: int = 2,
        steps: int | None = 10,
        targets: Iterable[object] = (),
        **options: Any,
    ) -> None:
        window = {} if options.get("schedule") else {"skip": skip, "steps": steps}
        self._options = Options.checked(**window, **options)
        self._targets = list(targets)
        self._session: Session | None = None

    @property
    def session(self) -> Session | None:
        return self._session

    @property
    def profile(self) -> Profile | None:
        return self._session.profile if self._session else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}  # launchers pickle their callbacks

    def _open(self, model: Any, *targets: object) -> None:
        self._close()
        self._session = Session(self._options, step_sources=["trainer"])
        self._session.lists_outside_syncs = True
        try:
            functions = decorator.named_code(
                [*model_code(model), *targets, *self._targets]
            )
            self._session.wanted = Wanted(functions=functions, libraries=True)
            decorator.open_session(self._session)
        except Exception as error:
            console.say(
                f"warning [internal-error]: syncprof did not start: {describe_error(error)}"
            )

    def _end_step(self) -> None:
        if self._session and self._session.is_open:
            decorator.step(TRAINER)

    def _close(self, error: BaseException | None = None) -> None:
        if self._session and self._session.is_open:
            self._session.note_ending(error)
            self._session.finish()
