"""The command line, one file a command."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

from syncprof import __version__
from syncprof.errors import SyncprofError

COMMANDS = {"run": "run", "report": "report", "import": "import_", "diff": "diff", "check": "check", "doctor": "doctor"}
USAGE = """\
usage: syncprof COMMAND ...     (syncprof COMMAND --help lists its options)

  run [options] script.py|-m module [args]   profile a program
  report PROFILE...                          show, convert or merge saved profiles
  import TRACE...                            analyse a torch.profiler or Nsight Systems trace
  diff BEFORE AFTER [--fail-over 10%]        compare two profiles per step
  check PROFILE [--max-syncs N]              fail if a step has too many syncs
  doctor                                     the environment, and a self-test on this GPU
  -l -v script.py                            kernprof's command line
"""


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    first = arguments[0] if arguments else ""
    if first in ("", "-h", "--help", "help"):
        print(USAGE, end="", file=sys.stdout if first else sys.stderr)
        return 0 if first else 2
    if first in ("-V", "--version"):
        print(f"syncprof {__version__}")
        return 0
    try:
        if first in COMMANDS:
            command, arguments = importlib.import_module(f"syncprof.cli.{COMMANDS[first]}"), arguments[1:]
        elif first.startswith("-"):
            command = importlib.import_module("syncprof.cli.kernprof")
        else:
            hint = f"; to profile it, use `syncprof run {first}`" if first.endswith(".py") else f"\n\n{USAGE}"
            raise SyncprofError(f"there is no command {first!r}{hint}")
        start = command.prepare(arguments)
        if first in COMMANDS and first != "run":
            return _as_a_tool(start)
    except SyncprofError as error:
        from syncprof.reports.view import clean

        print("syncprof: error:", "\n".join(map(clean, str(error).split("\n"))), file=sys.stderr)
        return 2
    return start()  # the program's own errors are not ours to catch


def _as_a_tool(start: Callable[[], int]) -> int:
    try:
        status = start()
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
