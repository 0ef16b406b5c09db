"""Users' text, and numbers, as people read them."""

from __future__ import annotations

import re

DASH = "-"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    """Control characters are shown, not obeyed."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.expandtabs(4))


def clean_lines(text: str) -> str:
    return "\n".join(map(clean, text.split("\n")))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return DASH
    size = abs(seconds)
    if size >= 1:
        return (
            f"{seconds:.2f}s"
            if size < 10
            else f"{seconds:.1f}s"
            if size < 1000
            else f"{seconds:.0f}s"
        )
    if size >= 1e-4:
        return f"{seconds * 1e3:.{int(size < 0.01)}f}ms"
    return f"{seconds * 1e6:.0f}us" if size >= 5e-7 else "0"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def size(count: int | None) -> str:
    if count is None:
        return DASH
    unit, name = next(
        (
            pair
            for pair in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
            if count >= pair[0]
        ),
        (1, "B"),
    )
    return f"{count / unit:.{int(count < 10 * unit and unit > 1)}f}{name}"


def counted(count: float, noun: str) -> str:
    ending = (
        "ren" if noun.endswith("child") else "es" if noun.endswith(("s", "ch")) else "s"
    )
    return f"{count:,.10g} {noun}{'' if count == 1 else ending}"


def shortened(name: str, width: int) -> str:
    """A kernel's name is told by its two ends."""
    return (
        name
        if len(name) <= width
        else f"{name[: width * 2 // 3]}…{name[width * 2 // 3 + 1 - width :]}"
    )
