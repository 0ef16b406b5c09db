"""The command line, one file a command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable

from syncprof.errors import SyncprofError, describe_error
from syncprof.importing import import_ours

# The module of each. Only the one that is needed is imported, so that a program starts
# soon.
COMMANDS = {
    "run": "run",
    "attach": "attach",
    "report": "report",
    "import": "import_",
    "diff": "diff",
    "check": "check",
    "doctor": "doctor",
}
USAGE = """\
usage: syncprof COMMAND ...     (syncprof COMMAND --help lists its options)

  run [options] script.py|-m module [args]   profile a program
  attach PID [--steps N | --seconds S]       profile a job that is already running
  report PROFILE... [--watch]                show, convert or merge saved profiles
  import TRACE...                            analyse a torch.profiler or Nsight Systems trace
  diff [BEFORE AFTER] [--fail-over 10%]      compare two profiles, or the latest two runs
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
        print(f"syncprof {sys.modules['syncprof'].__version__}")
        return 0
    try:
        if first in COMMANDS:
            command = import_ours(f"syncprof.cli.{COMMANDS[first]}")
            arguments = arguments[1:]
        elif first.startswith("-"):
            command = import_ours("syncprof.cli.kernprof")
        else:
            hint = f"\n\n{USAGE}"
            if first.endswith(".py"):
                hint = f"; to profile it, use `syncprof run {first}`"
            raise SyncprofError(f"there is no command {first!r}{hint}")
        start = command.prepare(arguments)
        if first in COMMANDS and first != "run":
            return _as_a_tool(start)
    except Exception as error:
        return _refuse(error)
    except KeyboardInterrupt:
        return 130
    return start()  # the program's own errors are not ours to catch


def _refuse(error: Exception) -> int:
    if isinstance(error, SyncprofError):
        message = str(error)
    elif isinstance(error, OSError):
        message = ": ".join(
            str(part) for part in (error.filename, error.strerror or error) if part
        )
    else:
        message = f"syncprof failed: {describe_error(error)}"
    import_ours("syncprof.runtime.console").say(f"error: {message}")
    return 2


class _Stdout(io.TextIOBase):
    """Lets a command run to its verdict when nobody reads its output, as under `|
    head`.
    """

    def __init__(self) -> None:
        self.real = sys.stdout

    encoding = property(lambda self: getattr(self.real, "encoding", None) or "utf-8")

    def isatty(self) -> bool:
        return bool(self.real and self.real.isatty())

    def write(self, text: str) -> int:
        if self.real is None:
            raise SyncprofError("cannot write to stdout: it is closed")
        try:
            self.real.write(text.encode(self.encoding, "replace").decode(self.encoding))
            self.real.flush()
        except OSError as error:
            # Or Python fails again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.real.fileno())
            if not isinstance(error, BrokenPipeError):
                raise SyncprofError(
                    f"cannot write to stdout: {error.strerror}"
                ) from None
        return len(text)


def _as_a_tool(start: Callable[[], int]) -> int:
    stdout = _Stdout()
    sys.stdout = stdout
    try:
        return start()
    finally:
        sys.stdout = stdout.real
