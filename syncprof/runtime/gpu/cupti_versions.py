"""What is decided for each version of CUPTI, and why.

The numbers are CUPTI_API_VERSION: 18 is CUDA 11.8 and 12.1, 22 is 12.4, 26 is 12.8, 27
and 28 are 12.9, and from 13.0 on they read as the release does.
"""

from __future__ import annotations

from typing import NamedTuple


class Policy(NamedTuple):
    """native/cupti_module.c takes these in this order."""

    records_syncs: bool = True
    records_events: bool = True
    may_refuse_buffers: bool = True
    flushes_in_background: bool = True


class _Exception(NamedTuple):
    versions: range
    turned_off: str  # a field of Policy
    reason: str


# Those whose records' layouts are known: CUDA 12.1 to 12.9, and 13.0 to 13.5.
_KNOWN = range(18, 29), range(130000, 130600)
_EXCEPTIONS = [
    _Exception(
        range(18, 27),
        "may_refuse_buffers",
        "before 12.9, CUPTI crashes if it is given no buffer",
    ),
    _Exception(
        range(26, 29),
        "records_events",
        "12.8 and 12.9 time each event on the device, which can serialise streams",
    ),
    _Exception(
        range(26, 27),
        "records_syncs",
        "in 12.8, the records of syncs turn those of events on",
    ),
    _Exception(
        range(130000, 130001),
        "flushes_in_background",
        "13.0.0 can crash in a flush",
    ),
]


def policy_for(version: int) -> Policy | None:
    """Return None for a version that is not known."""
    if not any(version in known for known in _KNOWN):
        return None
    return Policy(
        **{each.turned_off: False for each in _EXCEPTIONS if version in each.versions}
    )


def reasons_for(version: int) -> list[str]:
    return [each.reason for each in _EXCEPTIONS if version in each.versions]
