"""The terminal report: the answer, then the evidence.

It reads well at 80 columns without colour.
"""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from syncprof.model.text import clean, counted, percent
from syncprof.profile import Advice, Profile, Sync
from syncprof.reports import children, sentences, tables
from syncprof.reports.listing import Style, listings
from syncprof.reports.notes import closing_notes
from syncprof.reports.view import View

SHOWN_ADVICE = 3
SHOWN_SYNCS = 3
_LESSER_COLUMNS = ("All calls", "Measured", "All GPU", "All backward", "GPU", "Limit")
MAX_PADDING = 44
MIN_WIDTH = 60
BAR_WIDTH = 20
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
    """Return the titles and each row as one line, with these columns."""
    titles = [column.title for column in table.columns]
    padded_columns = []
    for at in kept:
        cells = [row[at].strip() for row in (titles, *table.rows)]
        width = min(max(map(len, cells)), MAX_PADDING)
        pad = str.ljust if table.columns[at].is_text else str.rjust
        padded_columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*padded_columns)]


def _columns_that_fit(table: tables.Table, width: int) -> list[int]:
    titles = [column.title for column in table.columns]
    kept = list(range(len(titles)))
    for title in _LESSER_COLUMNS:
        if title in titles and max(map(len, _padded(table, kept))) > width:
            kept.remove(titles.index(title))
    return kept


def _row_lines(
    text: str, last_cell: str, width: int, style: str = ""
) -> Iterator[Text]:
    pieces = [text]
    last_cell = last_cell.strip()
    if len(text) > width and text.strip() != last_cell:
        pieces = [text.removesuffix(last_cell).rstrip(), " " * 8 + last_cell]
    for piece in filter(None, pieces):
        line = Text(piece, style)
        line.truncate(width, overflow="ellipsis")
        yield line


def draw_table(table: tables.Table, width: int) -> Iterator[Text]:
    """Draw a table.

    Source text is cut last: lesser columns go first, and then it gets a line of its
    own.
    """
    if not table.rows:
        return
    titles, *texts = _padded(table, _columns_that_fit(table, width))
    yield Text()
    yield Text(table.title, "bold")
    yield from _row_lines(titles, table.columns[-1].title, width, "dim")
    for at, (text, row) in enumerate(zip(texts, table.rows)):
        yield from _row_lines(text, row[-1], width)
        for note in table.notes.get(at, ()):
            yield from wrapped(note, width, "      ↳ ", "cyan")


def _worth_showing(view: View) -> list[Sync]:
    """Return the syncs for the short report.

    Cheap ones are shown only while there are few.
    """
    syncs = tables.in_the_loop(view, view.profile.syncs)
    if len(syncs) <= SHOWN_SYNCS:
        return syncs
    costly = [
        sync
        for sync in syncs
        if view.waited(sync) + (view.saving(sync) or 0) >= 0.01 * view.span_s
    ]
    # A rare one, such as a checkpoint's, has its advice.
    costly[1:] = [sync for sync in costly[1:] if sync.per_step != 0]
    return costly[:SHOWN_SYNCS] or syncs[:1]


def _short_tables(view: View) -> Iterator[tables.Table]:
    profile = view.profile
    yield tables.stragglers(view, max_rows=3)
    yield tables.ranks(view, max_rows=8)
    yield tables.top_lines(view, max_rows=5)
    yield from children.tables(view, max_rows=3, details=False)
    yield tables.spread(view, max_rows=3)
    yield tables.modules(view, max_rows=4, min_share=0.1)
    yield tables.syncs(view, _worth_showing(view), explained=1)
    outside = [
        sync
        for sync in tables.in_the_loop(view, profile.outside_syncs)
        if sync.per_step or view.waited(sync) >= 0.05 * view.span_s
    ]
    yield tables.syncs(view, outside[:3], explained=1, title=tables.OUTSIDE_SYNCS)
    yield tables.compiles(view, max_rows=3, only_repeated=True)
    yield tables.memory(view, max_rows=5)
    if view.budget.get("communication", 0) >= 0.05 * view.span_s:
        yield tables.communication(view, max_rows=3)
    long_ranges = [
        item
        for item in profile.ranges
        if max(item.wall_s, item.gpu_s or 0) >= 0.1 * view.span_s
    ]
    yield tables.ranges("Ranges", long_ranges[:3])


def _detailed_tables(view: View) -> Iterator[tables.Table]:
    profile = view.profile
    max_rows = 1000
    yield tables.stragglers(view, max_rows)
    yield tables.ranks(view, max_rows=2048)
    yield tables.top_lines(view, max_rows=30)
    yield from children.tables(view, max_rows=10, details=True)
    yield tables.spread(view, max_rows)
    yield tables.modules(view, max_rows=200, min_share=0.002)
    syncs = tables.in_the_loop(view, profile.syncs)
    syncs += [sync for sync in profile.syncs if sync.loop_count == 0]
    yield tables.syncs(view, syncs, explained=max_rows)
    yield tables.syncs(
        view,
        profile.outside_syncs[:max_rows],
        explained=max_rows,
        title=tables.OUTSIDE_SYNCS,
    )
    yield tables.compiles(view, max_rows)
    yield tables.memory(view, max_rows=30)
    yield tables.communication(view, max_rows)
    yield tables.ranges("Ranges", profile.ranges[:max_rows])
    yield tables.kernels(view, max_rows=30)
    yield tables.starving(view, max_rows=30)
    yield tables.ranges("Phases", profile.phases)
    yield tables.steps(view, max_rows=40)
    yield tables.environment(view)


def _budget(view: View, width: int) -> Iterator[Text]:
    line = Text("  ")
    for key, share in sentences.budget_parts(view):
        bar = "█" * round(min(share, 1) * BAR_WIDTH)
        if share >= 0.5 / BAR_WIDTH:
            bar += " "
        colour = "green" if key == "compute" else "yellow"
        part = Text.assemble(f"{key} ", (bar, colour), percent(share))
        if len(line) + len(part) > width:
            yield line
            line = Text("  ")
        line += part + Text("   ")
    line.rstrip()
    yield line


def _advice_heading(
    view: View, items: list[Advice], position: int, width: int
) -> Iterator[Text]:
    item = items[position]
    heading = f"{position + 1}. Save {sentences.saving_text(view, item)}"
    if item.file:
        heading += f"   {view.place(item.file, item.line)}"
    is_quoted = any(
        (item.file, item.line) == (other.file, other.line) for other in items[:position]
    )
    source = f"   {clean(item.source)}" if item.source and not is_quoted else ""
    if len(heading) + len(source) <= width:
        yield Text.assemble((heading, "bold"), source)
        return
    yield Text.assemble((heading, "bold"))
    if source:
        yield Text(source if len(source) <= width else source[: width - 1] + "…")


def _advice(view: View, items: list[Advice], width: int) -> Iterator[Text]:
    no_advice = sentences.no_advice(view)
    if items or no_advice:
        yield Text()
    yield from wrapped(no_advice or "", width)
    for position, item in enumerate(items):
        yield from _advice_heading(view, items, position, width)
        yield from wrapped(clean(item.evidence), width, "   ", "dim")
        yield from wrapped(
            clean(item.change) + sentences.caveats(items, position), width, "   "
        )


def _answer(view: View, width: int) -> Iterator[Text]:
    verdict = sentences.verdict_sentence(view)
    for number, sentence in enumerate(sentences.sentences(view)):
        yield from wrapped(sentence, width, style="" if number else "bold")
        if view.budget and sentence == verdict:
            yield from _budget(view, width)
    for notice in view.profile.warnings:
        text = f"warning [{clean(notice.code)}]: {clean(notice.message)}"
        yield from wrapped(text, width, style="yellow")


def _what_details_adds(view: View) -> str:
    hidden = {
        "more change": len(view.profile.advice) - SHOWN_ADVICE,
        "more sync": len(view.profile.syncs) - len(_worth_showing(view)),
    }
    more = ", ".join(
        counted(count, noun) for noun, count in hidden.items() if count > 0
    )
    shown = f"{more} and every line" if more else "every line"
    return f"--details shows {shown}; -o FILE.html, a page."


def _lines(profile: Profile, style: Style) -> Iterator[Text]:
    view = View(profile)
    width = style.width
    advice = view.profile.advice
    yield Text()
    yield from _answer(view, width)
    yield from _advice(view, advice if style.details else advice[:SHOWN_ADVICE], width)
    for table in _detailed_tables(view) if style.details else _short_tables(view):
        yield from draw_table(table, width)
    yield Text()
    for note in closing_notes(view):
        yield from wrapped(note, width, style="dim")
    yield from listings(view, style)
    if style.details:
        for child in profile.children:
            yield Text()
            yield Text(f"{children.title_of(child)}, line by line", "bold")
            yield from listings(children.view_of(child, view), style)
    elif profile.functions:
        yield Text()
        yield from wrapped(_what_details_adds(view), width, style="dim")


def write(lines: Iterable[Text], console: Console) -> None:
    text = Text("\n").join(lines)
    if not console.encoding.startswith("utf"):
        encoded = text.plain.translate(_ASCII).encode(console.encoding, "replace")
        text.plain = encoded.decode(console.encoding)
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
    profile: Profile, file: TextIO, *, details: bool = False, colour: bool | None = None
) -> None:
    console = console_for(file, colour)
    has_colour = console.is_terminal and not console.no_color
    write(
        _lines(profile, Style(max(console.width, MIN_WIDTH), details, has_colour)),
        console,
    )


def plain(profile: Profile, details: bool = False, width: int = 80) -> str:
    buffer = io.StringIO()
    write(
        _lines(profile, Style(width, details, has_colour=False)),
        console_for(buffer, colour=False),
    )
    return buffer.getvalue().lstrip("\n")


def text_for(
    profile: Profile, details: bool, width: int, colour: bool, encoding: str
) -> str:
    """Return the report for a terminal in another process."""
    file = io.TextIOWrapper(io.BytesIO(), encoding, "replace", newline="")
    write(
        _lines(profile, Style(max(width, MIN_WIDTH), details, colour)),
        console_for(file, colour),
    )
    file.seek(0)
    return file.read()
