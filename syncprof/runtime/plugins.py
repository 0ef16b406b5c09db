"""Lets integrations join in, once the program has imported their library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType

from syncprof.importing import import_ours
from syncprof.options import Options
from syncprof.runtime.import_hooks import after_import
from syncprof.runtime.instruments import Instruments
from syncprof.runtime.session import Session

_MODULES = {
    "ray": "syncprof.integrations.ray",
    "IPython": "syncprof.integrations.cells",
}


class PlugIn:
    def on_decorated(self, function: FunctionType, options: Options) -> None: ...

    def on_session(self, session: Session) -> None: ...

    def reports_here(self) -> bool:
        """Tell whether a child process records all the same."""
        return False


@cache
def _plug_in(library: str) -> PlugIn:
    return import_ours(_MODULES[library]).PlugIn()


def loaded() -> list[PlugIn]:
    return [_plug_in(library) for library in _MODULES if library in sys.modules]


def _tell_each(
    instruments: Instruments, action: Callable[[PlugIn], None]
) -> list[Callable[[], None]]:
    """Call it with each plug-in: now, or when its library is imported.

    Return what cancels that.
    """

    def tell(library: str) -> None:
        action(_plug_in(library))

    return [
        after_import(library, instruments.guard(partial(tell, library)))
        for library in _MODULES
    ]


def tell_of_session(instruments: Instruments, session: Session) -> None:
    session.undo += _tell_each(instruments, lambda plug_in: plug_in.on_session(session))


def tell_of_decoration(
    instruments: Instruments, functions: list[FunctionType], options: Options
) -> None:
    def tell(plug_in: PlugIn) -> None:
        for function in functions:
            plug_in.on_decorated(function, options)

    for cancel in _tell_each(instruments, tell):
        instruments.at_stop(cancel)
