"""The terminal report: the answer, then the evidence. It reads well at 80 columns without colour."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from syncprof.model.text import clean, counted, duration
from syncprof.profile import Profile
from syncprof.reports import answer, tables
from syncprof.reports.listing import EXPLAINED_SYNCS, listings
from syncprof.reports.view import View

_ASCII = str.maketrans({"↳": ">", "…": "~", "≤": "<", "█": "#", "⋮": ":", **dict.fromkeys("▏▎▍▌▋▊▉", "|")})


def wrapped(text: str, width: int, first: str = "", style: str = "") -> Iterator[Text]:
    lines = textwrap.wrap(text, width, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False)
    return (Text(line, style) for line in lines)


def draw_table(table: tables.Table, width: int) -> Iterator[Text]:
    if not table.rows:
        return
    sizes = [max(len(cell.strip()) for cell in column) for column in zip(table.headers, *table.rows)]
    yield Text()
    yield Text(table.title, "bold")
    for number, cells in enumerate([table.headers, *table.rows], -1):
        padded = [
            cell.strip().ljust(min(size, 44)) if header.startswith(" ") else cell.rjust(size)
            for cell, size, header in zip(cells, sizes, table.headers)
        ]
        line = Text("  ".join(padded).rstrip(), "dim" if number < 0 else "")
        line.truncate(width, overflow="ellipsis")
        if line:
            yield line
        for note in table.notes.get(number, ()):
            yield from wrapped(note, width, "       ↳ ", "cyan")


def _tables(view: View, details: bool) -> Iterator[tables.Table]:
    profile, most = view.profile, 1000 if details else 5
    yield tables.stragglers(view, most)
    yield tables.ranks(view, 2048 if details else 8)
    yield tables.top_lines(view, 30 if details else 5)
    yield tables.spread(view, most)
    yield tables.syncs(
        view, profile.syncs[: None if details else 12], len(profile.syncs) if details else EXPLAINED_SYNCS
    )
    outside = [s for s in profile.outside_syncs if details or s.per_step or s.blocked_s >= 0.05 * view.span_s]
    yield tables.syncs(view, outside[:most], most if details else 1, "Syncs outside profiled code")
    if details or profile.verdict in ("input-bound", "host-bound", "sync-bound"):
        yield tables.starving(view, 30 if details else 3)
    yield tables.communication(view, most)
    yield tables.memory(view, 30 if details else 5)
    if details or len(profile.phases) > 1:
        yield tables.ranges("Phases", profile.phases)
    yield tables.ranges("Ranges", profile.ranges[:most])
    if details or any("look" in note for note in answer.step_notes(view)):
        yield tables.steps(view, 40 if details else 6)
    if details:
        yield tables.environment(view)


def _lines(profile: Profile, width: int, details: bool, colour: bool) -> Iterator[Text]:
    view = View(profile)
    yield Text()
    for number, sentence in enumerate(answer.sentences(view)):
        yield from wrapped(sentence, width, style="" if number else "bold")
    for notice in profile.warnings:
        yield from wrapped(f"warning [{clean(notice.code)}]: {clean(notice.message)}", width, style="yellow")
    if items := answer.advice(view)[: None if details else 3]:
        yield Text()
        yield Text("What to do, by saving", "bold")
        for number, item in enumerate(items, 1):
            where = f" at {view.place(item.file, item.line)}" if item.file else ""
            yield from wrapped(f"Save {answer.saving_text(view, item)}{where}: {item.text}", width, f"{number}. ")
    for table in _tables(view, details):
        yield from draw_table(table, width)
        if table.title == "Syncs" and len(table.rows) < len(profile.syncs):
            yield Text(f"{counted(len(profile.syncs) - len(table.rows), 'more sync')}: --details lists all", "dim")
    yield Text()
    outside = profile.outside
    notes = [*answer.step_notes(view), answer.method_note(view)]
    if max(outside.gpu_s or 0, outside.blocked_s or 0) >= 0.05 * view.span_s:
        notes.append(
            f"Outside profiled code: {duration(outside.gpu_s)} of GPU work, {duration(outside.blocked_s)} of waits."
        )
    if not profile.functions:
        notes.append("No profiled line ran.")
    for note in notes:
        yield from wrapped(note, width, style="dim")
    yield from listings(view, width, details, colour)


def write(lines: Iterator[Text], console: Console) -> None:
    text = Text("\n").join(lines)
    if not console.encoding.startswith("utf"):
        text.plain = text.plain.translate(_ASCII).encode(console.encoding, "replace").decode(console.encoding)
    console.print(text, soft_wrap=True)


def console_for(file: TextIO, colour: bool | None = None) -> Console:
    return Console(file=file, force_terminal=colour, force_jupyter=False, highlight=False, markup=False, emoji=False)


def show(profile: Profile, file: TextIO, details: bool = False, colour: bool | None = None) -> None:
    console = console_for(file, colour)
    write(_lines(profile, max(console.width, 60), details, console.is_terminal and not console.no_color), console)


def plain(profile: Profile, details: bool = False, width: int = 80) -> str:
    buffer = io.StringIO()
    write(_lines(profile, width, details, False), console_for(buffer, False))
    return buffer.getvalue().lstrip("\n")


def text_for(profile: Profile, details: bool, width: int, colour: bool, encoding: str) -> str:
    """For a terminal in another process."""
    file = io.TextIOWrapper(io.BytesIO(), encoding, "replace", newline="")
    write(_lines(profile, max(width, 60), details, colour), console_for(file, colour))
    file.seek(0)
    return file.read()
