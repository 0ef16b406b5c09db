"""Finds a command as the shell would, and becomes it."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys

from syncprof.errors import SyncprofError
from syncprof.importing import import_ours
from syncprof.ipc import handoff, processes
from syncprof.runtime import console, job_spec


def find_on_path(name: str) -> str | None:
    """Find a command.

    Our own environment's commands come last, since it need not be activated.
    """
    directories = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return import_ours("shutil").which(name, path=os.pathsep.join(directories))


def _hand_over_report() -> None:
    """Let the collector print the report.

    No process of ours stays in front of the command, so the collector will print.
    """
    job = job_spec.announced()
    if not job or not job.collector or job.first_pid != os.getpid():
        return
    job_spec.announce(job._replace(is_command=True))
    has_stderr = sys.__stderr__ is not None
    with contextlib.suppress(OSError):
        handoff.send(job.collector, handoff.COMMAND, 2 if has_stderr else None)


def _undo_pythons_start() -> None:
    """Give the command the process that it would have had.

    Python ignores two signals, and in the C locale it sets a variable.
    """
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    inherited = processes.read("self", "environ").split(b"\0")
    values = [entry[9:] for entry in inherited if entry.startswith(b"LC_CTYPE=")]
    if values:
        os.environb[b"LC_CTYPE"] = values[0]
    elif any(inherited):
        os.environ.pop("LC_CTYPE", None)


def become(path: str, words: list[str]) -> int:
    """Replace this process, so that the command gets its signals and gives its status."""
    if not handoff.EXISTS:
        console.say("warning [children-unseen]: a command is profiled only on Linux")
    if os.name != "posix":
        return import_ours("subprocess").call([path, *words[1:]])
    _hand_over_report()
    _undo_pythons_start()
    try:
        os.execv(path, words)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise SyncprofError(f"cannot run {words[0]}: {error.strerror}") from None
    os.execv("/bin/sh", ["sh", path, *words[1:]])  # as a shell runs a file without #!
