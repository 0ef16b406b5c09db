"""Errors that the user can act on, and the shape of warnings."""

from collections.abc import Callable

# Takes a stable code, which docs/warnings.md explains, and a message.
Warn = Callable[[str, str], None]


class SyncprofError(ValueError):
    """Bad input or usage. The command line prints the message alone and exits with status 2."""


class SyncError(AssertionError):
    """A `no_syncs()` block made the host wait for the GPU."""
