"""Users' text, and numbers, as people read them."""

from __future__ import annotations

import re

DASH = "-"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    """Escape control characters, so that they are shown and not obeyed."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.expandtabs(4))


def clean_lines(text: str) -> str:
    return "\n".join(map(clean, text.split("\n")))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return DASH
    size = abs(seconds)
    if size >= 1000:
        return f"{seconds:.0f} s"
    if size >= 10:
        return f"{seconds:.1f} s"
    if size >= 0.9995:
        return f"{seconds:.2f} s"
    if size >= 0.00995:
        return f"{seconds * 1e3:.0f} ms"
    if size >= 1e-4:
        return f"{seconds * 1e3:.1f} ms"
    if size >= 5e-7:
        return f"{seconds * 1e6:.0f} us"
    return "0"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def size(count: int | None) -> str:
    if count is None:
        return DASH
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= 10 * unit:
            return f"{count / unit:.0f}{name}"
        if count >= unit:
            return f"{count / unit:.1f}{name}"
    return f"{count:.0f}B"


def _plural(noun: str) -> str:
    if noun.endswith("child"):
        return f"{noun}ren"
    if noun.endswith(("s", "ch")):
        return f"{noun}es"
    return f"{noun}s"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun if count == 1 else _plural(noun)}"


def shortened(name: str, width: int) -> str:
    """Cut out the middle, since a kernel's name is told by its two ends."""
    if len(name) <= width:
        return name
    head = width * 2 // 3
    tail = width - head - 1
    return f"{name[:head]}…{name[-tail:]}"
