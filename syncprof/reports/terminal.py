"""The terminal report: the answer, then the evidence. It reads well at 80 columns without colour."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from syncprof.model.text import clean, counted, percent
from syncprof.profile import Profile, Sync
from syncprof.reports import children, sentences, tables
from syncprof.reports.listing import listings
from syncprof.reports.view import View

SHOWN_ADVICE = SHOWN_SYNCS = 3
_LESSER_COLUMNS = ("All calls", "Measured", "All GPU", "All backward", "GPU", " Limit")
_ASCII = str.maketrans(
    {
        "·": ".",
        "↳": ">",
        "…": "~",
        "≤": "<",
        "█": "#",
        "⋮": ":",
        **dict.fromkeys("▏▎▍▌▋▊▉", "|"),
    }
)


def wrapped(text: str, width: int, first: str = "", style: str = "") -> Iterator[Text]:
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )
    return (Text(line, style) for line in lines)


def _padded(table: tables.Table, kept: list[int]) -> list[str]:
    every = [[cells[n].strip() for n in kept] for cells in (table.headers, *table.rows)]
    sizes, is_left = (
        [min(max(map(len, column)), 44) for column in zip(*every)],
        [table.headers[n].startswith(" ") for n in kept],
    )
    return [
        "  ".join(
            cell.ljust(size) if left else cell.rjust(size)
            for cell, size, left in zip(cells, sizes, is_left)
        ).rstrip()
        for cells in every
    ]


def draw_table(table: tables.Table, width: int) -> Iterator[Text]:
    """Source text is the last thing to be cut: lesser columns go first, and then it gets a line of its own."""
    if not table.rows:
        return
    kept = list(range(len(table.headers)))
    for header in _LESSER_COLUMNS:
        if header in table.headers and max(map(len, _padded(table, kept))) > width:
            kept.remove(table.headers.index(header))
    yield Text()
    yield Text(table.title, "bold")
    for number, (text, cells) in enumerate(
        zip(_padded(table, kept), (table.headers, *table.rows)), -1
    ):
        last = cells[-1].strip()
        pieces = (
            [text.removesuffix(last).rstrip(), f"{'':8}{last}"]
            if len(text) > width and len(kept) > 1
            else [text]
        )
        for piece in filter(None, pieces):
            line = Text(piece, "dim" if number < 0 else "")
            line.truncate(width, overflow="ellipsis")
            yield line
        for note in table.notes.get(number, ()):
            yield from wrapped(note, width, "      ↳ ", "cyan")


def _worth_showing(view: View) -> list[Sync]:
    """Those that cost next to nothing are shown only while they are few."""
    syncs = tables.in_the_loop(view, view.profile.syncs)
    costly = [
        sync
        for sync in syncs
        if view.waited(sync) + (view.saving(sync) or 0) >= 0.01 * view.span_s
    ]
    costly = [
        sync for sync in costly if sync.per_step != 0 or sync is costly[0]
    ]  # a checkpoint's has its advice
    return syncs if len(syncs) <= SHOWN_SYNCS else costly[:SHOWN_SYNCS] or syncs[:1]


def _tables(view: View, details: bool) -> Iterator[tables.Table]:
    profile, most = view.profile, 1000 if details else 3
    yield tables.stragglers(view, most)
    yield tables.ranks(view, 2048 if details else 8)
    yield tables.top_lines(view, 30 if details else 5)
    yield from children.tables(view, 10 if details else 3, details)
    yield tables.spread(view, most)
    yield tables.modules(view, 200 if details else 4, 0.002 if details else 0.1)
    in_loop, outside = (
        tables.in_the_loop(view, syncs)
        for syncs in (profile.syncs, profile.outside_syncs)
    )
    others = [sync for sync in profile.syncs if sync.loop_count == 0]
    yield tables.syncs(
        view,
        in_loop + others if details else _worth_showing(view),
        most if details else 1,
    )
    outside = (
        profile.outside_syncs
        if details
        else [s for s in outside if s.per_step or view.waited(s) >= 0.05 * view.span_s]
    )
    yield tables.syncs(
        view, outside[:most], most if details else 1, "Syncs outside profiled code"
    )
    yield tables.compiles(view, most)
    yield tables.memory(view, 30 if details else 5)
    if details or view.budget.get("communication", 0) >= 0.05 * view.span_s:
        yield tables.communication(view, most)
    yield tables.ranges(
        "Ranges",
        [
            r
            for r in profile.ranges
            if details or max(r.wall_s, r.gpu_s or 0) >= 0.1 * view.span_s
        ][:most],
    )
    if details:
        yield from (
            tables.kernels(view, 30),
            tables.starving(view, 30),
            tables.ranges("Phases", profile.phases),
        )
        yield from (tables.steps(view, 40), tables.environment(view))


def _budget(view: View, width: int) -> Iterator[Text]:
    line = Text("  ")
    for key, share in sentences.budget_parts(view):
        part = Text.assemble(
            f"{key} ",
            (
                "█" * round(min(share, 1) * 20) + " " * (share >= 0.025),
                "green" if key == "compute" else "yellow",
            ),
            percent(share),
        )
        if len(line) + len(part) > width:
            yield line
            line = Text("  ")
        line += part + Text("   ")
    line.rstrip()
    yield line


def _advice(view: View, width: int, details: bool) -> Iterator[Text]:
    items = sentences.advice(view)[: None if details else SHOWN_ADVICE]
    if items or sentences.no_advice(view):
        yield Text()
    yield from wrapped(sentences.no_advice(view) or "", width)
    for position, item in enumerate(items):
        head = (
            f"{position + 1}. Save {sentences.saving_text(view, item)}  "
            f" {view.place(item.file, item.line) if item.file else ''}"
        ).rstrip()
        source = clean(item.source) * all(
            (item.file, item.line) != (other.file, other.line)
            for other in items[:position]
        )
        is_beside = len(head) + len(source) + 3 <= width
        yield Text.assemble(
            (head, "bold"), f"   {source}" * (is_beside and bool(source))
        )
        if source and not is_beside:
            yield Text(
                f"   {source if len(source) <= width - 3 else source[: width - 4] + '…'}"
            )
        yield from wrapped(clean(item.evidence), width, "   ", "dim")
        yield from wrapped(
            clean(item.change) + sentences.caveats(items, position), width, "   "
        )


def _lines(profile: Profile, width: int, details: bool, colour: bool) -> Iterator[Text]:
    view = View(profile)
    yield Text()
    for number, sentence in enumerate(sentences.sentences(view)):
        yield from wrapped(sentence, width, style="" if number else "bold")
        if view.budget and sentence == sentences.verdict_sentence(view):
            yield from _budget(view, width)
    for notice in profile.warnings:
        yield from wrapped(
            f"warning [{clean(notice.code)}]: {clean(notice.message)}",
            width,
            style="yellow",
        )
    yield from _advice(view, width, details)
    for table in _tables(view, details):
        yield from draw_table(table, width)
    yield Text()
    for note in sentences.notes(view):
        yield from wrapped(note, width, style="dim")
    yield from listings(view, width, details, colour)
    for child in profile.children if details else ():
        yield Text()
        yield Text(f"{children.title_of(child)}, line by line", "bold")
        yield from listings(children.view_of(child, view), width, details, colour)
    if not details and profile.functions:
        counts = (
            len(sentences.advice(view)) - SHOWN_ADVICE,
            len(profile.syncs) - len(_worth_showing(view)),
        )
        more = [
            counted(count, f"more {noun}")
            for count, noun in zip(counts, ("change", "sync"))
            if count > 0
        ]
        yield Text()
        yield from wrapped(
            f"--details shows {', '.join(more) + ' and ' * bool(more)}every line; -o FILE.html, a page.",
            width,
            style="dim",
        )


def write(lines: Iterator[Text], console: Console) -> None:
    text = Text("\n").join(lines)
    if not console.encoding.startswith("utf"):
        text.plain = (
            text.plain.translate(_ASCII)
            .encode(console.encoding, "replace")
            .decode(console.encoding)
        )
    console.print(text, soft_wrap=True)


def console_for(file: TextIO, colour: bool | None = None) -> Console:
    return Console(
        file=file,
        force_terminal=colour,
        force_jupyter=False,
        highlight=False,
        markup=False,
        emoji=False,
    )


def show(
    profile: Profile, file: TextIO, details: bool = False, colour: bool | None = None
) -> None:
    console = console_for(file, colour)
    write(
        _lines(
            profile,
            max(console.width, 60),
            details,
            console.is_terminal and not console.no_color,
        ),
        console,
    )


def plain(profile: Profile, details: bool = False, width: int = 80) -> str:
    buffer = io.StringIO()
    write(_lines(profile, width, details, False), console_for(buffer, False))
    return buffer.getvalue().lstrip("\n")


def text_for(
    profile: Profile, details: bool, width: int, colour: bool, encoding: str
) -> str:
    """For a terminal in another process."""
    file = io.TextIOWrapper(io.BytesIO(), encoding, "replace", newline="")
    write(_lines(profile, max(width, 60), details, colour), console_for(file, colour))
    file.seek(0)
    return file.read()
