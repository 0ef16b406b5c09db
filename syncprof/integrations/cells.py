"""Under IPython, a decorated function reports after the cell that ran it, and a
notebook shows reports as pages.

Many libraries import IPython, so this is loaded in scripts too. It imports nothing, and
does nothing without a shell.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

from syncprof.importing import import_ours
from syncprof.ipc import layout
from syncprof.ipc.settings import Role
from syncprof.options import Options
from syncprof.runtime import plugins
from syncprof.runtime.controller import controller
from syncprof.runtime.decorator import open_session
from syncprof.runtime.session import Session
from syncprof.runtime.torch_internals import find
from syncprof.runtime.tracing.sources import cell_number

if TYPE_CHECKING:
    from syncprof.profile import Profile


class _Report:
    """A notebook shows the page, and a terminal the text."""

    def __init__(self, profile: Profile, details: bool) -> None:
        self._profile = profile
        self._details = details

    def __repr__(self) -> str:
        return import_ours("syncprof.reports.terminal").plain(
            self._profile, self._details
        )

    def _repr_html_(self) -> str:
        return self._profile._repr_html_()


def display(session: Session) -> None:
    if session.profile:
        sys.stdout.flush()
        import_ours("IPython.display").display(
            _Report(session.profile, session.options.details)
        )


def running_cell() -> int | None:
    """Return the number of the cell that is being run."""
    frame = sys._getframe()
    while frame.f_back:
        if frame.f_back.f_code.co_name == "run_code":
            number = cell_number(frame.f_code.co_filename)
            if number is not None:
                return number
        frame = frame.f_back
    return None


def _shell() -> Any:
    return find("IPython.core.interactiveshell", "InteractiveShell", "_instance")


def _hits() -> int:
    if not controller.instruments:
        return 0
    counters = memoryview(controller.instruments.client.shared.counters()).cast("q")
    return sum(counters[layout.HITS :: layout.NODE_WORDS])


class PlugIn(plugins.PlugIn):
    """While functions are decorated, each cell is a block."""

    def __init__(self) -> None:
        self._options: Options | None = None
        self._cell: Session | None = None
        self._hits_before = 0
        self._has_own_report = False  # this cell, from a block or a magic

    def on_decorated(self, function: FunctionType, options: Options) -> None:
        if running_cell() is None or options.has_window or options.quiet:
            # A window reports when it ends.
            return
        if self._options is None:
            _shell().events.register("pre_run_cell", self._before_cell)
            _shell().events.register("post_run_cell", self._after_cell)
        self._options = options._replace(output=(), quiet=True)
        if self._cell:
            self._cell.options = self._options
        else:
            self._open()

    def on_session(self, session: Session) -> None:
        if session is self._cell or session.role is Role.GATE or session.role.is_child:
            return
        is_at_exit = session.role is Role.DECORATORS and not session.options.has_window
        if not is_at_exit:
            # Until then, no cell's end resets it.
            self._has_own_report = self._options is not None
        if hasattr(_shell(), "kernel") and not is_at_exit and not session.options.quiet:
            session.is_printed = False
            session.after_finish.append(display)

    def _open(self) -> None:
        assert self._options
        self._cell = Session(self._options)
        self._hits_before = _hits()
        self._cell.is_private = True
        open_session(self._cell)

    def _before_cell(self, info: object = None) -> None:
        if controller.instruments and not self._cell:
            self._open()
        elif self._cell and (self._has_own_report or _hits() == self._hits_before):
            # The time since the last cell is nobody's.
            controller.reconfigure(self._cell, discards=True)
            self._hits_before = _hits()
        self._has_own_report = False

    def _after_cell(self, result: object = None) -> None:
        # Closing waits for the GPU, so a cell that has nothing to report leaves it open
        # for the next.
        if self._cell and not self._has_own_report and _hits() != self._hits_before:
            cell = self._cell
            self._cell = None
            cell.finish()
            if cell.profile and cell.profile.functions:
                display(cell)
