"""What a statement's text tells of its GPU work, where `events` mode has nothing better
to go by.
"""

from __future__ import annotations

import re

_QUICK_CALLS = set(
    "to cpu cuda numpy detach float half long view squeeze unsqueeze append items".split()
)
_THREADING_CALLS = set(
    "start join get put wait set notify acquire release result submit sleep range".split()
)
_OPERATOR = re.compile(r"[-+*/@]")


def _calls(text: str) -> set[str]:
    return set(re.findall(r"(\w+)\(", text))


def may_copy_from_pageable(statement: str) -> bool:
    return bool(re.search(r"non_blocking\s*=\s*(?!False)", statement))


def launches_nothing(statement: str) -> bool:
    """Tell whether it is one of the statements on which threads hand over to one
    another.
    """
    code = statement.partition("#")[0].replace("-1", "")
    return (
        bool(code) and _calls(code) <= _THREADING_CALLS and not _OPERATOR.search(code)
    )


def ends_in_upload(statement: str, expression: str) -> bool:
    """Tell whether `expression` is an upload, and only more copies or quick calls
    follow it in its statement.

    A download does not count: its time may be mostly the host's page faults.
    """
    around, found, after = " ".join(statement.split()).partition(expression or "\n")
    if not found or not re.search(
        r"\.(cuda|to)\((?![^)]*cpu)[^()]*(\([^()]*\))?[^()]*\)$", expression
    ):
        return False
    while (unclosed := re.sub(r"\([^()]*\)", "", around)) != around:
        around = unclosed
    after = after.partition("#")[0].replace("-1", "")
    return _calls(f"{around} {after}") <= _QUICK_CALLS and not _OPERATOR.search(after)
