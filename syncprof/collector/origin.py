"""Finds out where and when a profile is made, which the collector's records do not
tell.
"""

from __future__ import annotations

import functools
import os
import socket
import subprocess

from syncprof.collector.ingest.result import Origin
from syncprof.ipc.settings import SessionSettings
from syncprof.model.clock import utc_now

GIT_TIMEOUT_S = 2


@functools.lru_cache(8)
def _commit_of(directory: str) -> str:
    command = ["git", "rev-parse", "--short", "HEAD"]
    try:
        done = subprocess.run(
            command,
            cwd=directory,
            capture_output=True,
            text=True,
            timeout=GIT_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def origin_of(settings: SessionSettings) -> Origin:
    """Describe where a profile comes from.

    The script and its commit tell two runs apart. Its arguments could hold secrets.
    """
    origin = Origin(time=utc_now(), host=socket.gethostname())
    is_saved = settings.files.paths and not settings.is_private
    if not is_saved or not os.path.isfile(settings.script):
        return origin
    directory, script = os.path.split(settings.script)
    return origin._replace(script=script, commit=_commit_of(directory))
