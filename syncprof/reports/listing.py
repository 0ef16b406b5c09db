"""The annotated source in the terminal report."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from syncprof.model.text import clean, counted, duration, percent, shortened, size
from syncprof.profile import Function
from syncprof.reports import tables
from syncprof.reports.view import Statement, View

MAX_FUNCTIONS = 10
HOT_LINES = 3  # where nothing was chosen, those in the hottest function are shown with their neighbours
_KINDS = {"compiled": "compiled region, timed as a whole", "function": "whole function"}


def gpu_text(statement: Statement) -> str:
    """A bracket on an idle GPU gives only an upper bound."""
    gpu = statement.total("gpu_s")
    upper = sum(row.gpu_upper_s or row.gpu_s or 0 for row in statement.rows)
    return (
        f"≤{duration(upper)}"
        if gpu is not None and upper > 1.1 * gpu
        else duration(gpu)
    )


def _bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width)


def _columns(
    view: View, timed: list[Statement], details: bool
) -> dict[str, Callable[[Statement], str]]:
    columns: dict[str, Callable[[Statement], str]] = {"Hits": lambda s: str(s.hits)}
    if not view.has_gpu:
        columns["Per hit"] = lambda s: duration(s.amount("wall_s") / max(s.hits, 1))
        columns["Time"] = lambda s: duration(s.total("wall_s"))
        return columns
    columns["Measured"] = lambda s: duration(s.total("wall_s"))
    columns["Waited"] = lambda s: (
        duration(s.total("blocked_s")) if s.total("blocked_s") != 0 else ""
    )
    columns["GPU"] = lambda s: "" if gpu_text(s) == "0" else gpu_text(s)
    if details and any(statement.total("launches") for statement in timed):
        columns["Launches"] = lambda s: str(int(s.amount("launches")) or "")
    if any(statement.total("backward_s") for statement in timed):
        columns["Backward"] = lambda s: (
            duration(s.total("backward_s")) if s.total("backward_s") != 0 else ""
        )
    if any(statement.total("allocated_bytes") for statement in timed):
        columns["Kept"] = lambda s: (
            size(int(s.amount("allocated_bytes")))
            if s.amount("allocated_bytes")
            else ""
        )
    columns["Adjusted"] = lambda s: duration(s.total("adjusted_s"))
    return columns


def notes_for(view: View, statement: Statement, details: bool) -> Iterator[str]:
    matters = details or view.fraction(statement) >= 0.1
    for sync in (
        statement.syncs if details else tables.in_the_loop(view, statement.syncs)[:2]
    ):
        if (
            sync.kind != "full-queue"
            or details
            or sync.blocked_s >= 0.01 * view.total_s
        ):
            name = (
                "full queue"
                if sync.kind == "full-queue"
                else f"{clean(sync.kind)} sync"
            )
            yield f"{name}, {view.waited_for(sync)}"
            if site := view.library_site(sync):
                yield site
    if statement.kernels and (
        details or statement.amount("self_gpu_s") >= 0.1 * view.total_s
    ):
        shown = [
            row
            for row in statement.kernels[:3]
            if row[2] >= 0.05 * statement.amount("gpu_s")
        ]
        launches = f" ({counted(int(statement.amount('launches')), 'launch')})" * bool(
            statement.amount("launches")
        )
        yield (
            "kernels: "
            + ", ".join(
                f"{shortened(clean(name), 36)} {duration(seconds)}"
                for name, _, seconds in shown
            )
            + launches
        )
    operators = [operator for row in statement.rows for operator in row.operators]
    if (
        operators
        and (details or view.fraction(statement) >= 0.02)
        and (details or statement.line)
    ):
        yield "operators: " + ", ".join(
            clean(operator.name)[:48] for operator in operators[:4]
        )
    cores, cpus = statement.main_row.cores, view.profile.environment.get("cpus", "")
    is_cpu_work = (
        statement.amount("blocked_s") < 0.2 * statement.amount("wall_s")
        and not statement.is_import
    )
    # One core or none is what any Python line uses, and tells nothing.
    if cores is not None and is_cpu_work and matters and (details or cores >= 1.5):
        yield f"used {cores:.1f} {f'of {clean(cpus)} ' if cpus else ''}cores"
    if statement.amount("gc_s") >= max(
        0.2 * statement.amount("wall_s"), 0.02 * view.total_s
    ):
        yield f"garbage collection: {duration(statement.amount('gc_s'))}"
    if (across := statement.main_row.ranks) and (
        matters or across.most_s - across.least_s >= 0.05 * view.total_s
    ):
        least, middle, most = map(
            duration, (across.least_s, across.median_s, across.most_s)
        )
        yield f"ranks: least {least}, median {middle}, most {most} (rank {across.worst_rank})"


def _highlight(text: str) -> Text:
    from rich.syntax import Syntax

    highlighted = Syntax(
        text, "python", theme="ansi_dark", background_color="default"
    ).highlight(text)
    highlighted.rstrip()
    return highlighted


def _listing(
    view: View,
    function: Function,
    every: list[Statement],
    width: int,
    details: bool,
    colour: bool,
) -> Iterator[Text]:
    timed = [statement for statement in every if statement.rows]
    facts = [
        view.exact_place(function.file, function.first_line),
        counted(function.calls, "call"),
        _KINDS.get(function.kind),
    ]
    if function.is_followed:
        facts.append(
            "library"
            + (
                f", from {view.place(at.file, at.line)}"
                if (at := function.reached_from) and details
                else ""
            )
        )
    yield Text()
    title = Text.assemble(
        (clean(function.name), "bold"), ("   " + "   ".join(filter(None, facts)), "dim")
    )
    yield from title.wrap(Console(), width) if len(title) > width else [title]
    columns = _columns(view, timed, details)
    cells = [
        [str(s.line), *(read(s) if s.rows else "" for read in columns.values())]
        for s in every
    ]
    headers = ["Line", *columns]
    sizes = [max(map(len, column)) for column in zip(headers, *cells)]
    yield Text(
        " ".join(header.rjust(n) for header, n in zip(headers, sizes))
        + " Share"
        + " (times: whole run)" * bool(view.steps),
        "dim",
    )
    margin = min(
        (len(text := clean(s.texts[0])) - len(text.lstrip()) for s in every if s.texts),
        default=0,
    )
    pad = " " * (sizes[0] + 1)
    for statement, row in zip(every, cells):
        share = view.fraction(statement)
        line = Text(
            " ".join(cell.rjust(n) for cell, n in zip(row, sizes)),
            "bold" if share >= 0.2 else "",
        )
        line.append(f" {percent(share) if share >= 0.005 else '':>5} ")
        if width >= 100:
            line.append(_bar(share, 8) + " ", "red" if share >= 0.2 else "yellow")
        first = clean(statement.texts[0]) if statement.texts else ""
        source = (
            " "
            * (
                (len(first) - len(first.lstrip()) - margin)
                // (1 if width >= 100 else 2)
            )
            + statement.text
        )
        source = (
            source[: 2 * width] if statement.texts or function.kind != "lines" else ""
        )
        # The text of a line that matters is not cut for want of room beside its figures.
        lines = (
            [line, Text(pad)]
            if len(line) + len(source) > width and (share >= 0.02 or statement.syncs)
            else [line]
        )
        lines[-1].append(_highlight(source) if colour else source)
        for line in lines:
            line.truncate(width, overflow="ellipsis")
            line.rstrip()
            yield line
        for note in notes_for(view, statement, details) if statement.rows else ():
            yield from (
                Text(text, "cyan")
                for text in textwrap.wrap(
                    note, width, initial_indent=f"{pad}↳ ", subsequent_indent=f"{pad}  "
                )
            )


def _whole(function: Function, listing: list[Statement]) -> list[Statement]:
    timed = [statement for statement in listing if statement.rows]
    if function.kind != "lines":
        return timed
    return [
        s
        for s in listing
        if timed[0].line <= s.line <= timed[-1].line and (s.rows or s.text.strip())
    ]


def _around(hot: list[Statement], listing: list[Statement]) -> list[Statement]:
    positions = [
        n
        for n, statement in enumerate(listing)
        if any(statement is other for other in hot)
    ]
    near = [
        s
        for n, s in enumerate(listing)
        if any(abs(n - position) <= 1 for position in positions)
    ]
    return [
        statement for statement in near if statement.texts and not statement.is_import
    ]


def listings(view: View, width: int, details: bool, colour: bool) -> Iterator[Text]:
    """Functions that the user chose are listed whole. Of the others, only the hot lines."""

    def weight(listing: list[Statement]) -> float:
        return sum(max(s.weight_s, s.measured_s) for s in listing if not s.is_import)

    # An annotation or an operator has no source, and the tables have said all there is.
    every = [
        (f, _whole(f, listing))
        for f, listing in view.listings
        if f.lines and (f.first_line or details)
    ]
    every.sort(key=lambda pair: -weight(pair[1]))
    chosen = [pair for pair in every if pair[0].is_chosen or details]
    if not details and len(chosen) > MAX_FUNCTIONS:
        chosen = [
            pair
            for pair in chosen[:MAX_FUNCTIONS]
            if weight(pair[1]) >= 0.01 * view.total_s
        ]
    hot = [
        s
        for s in view.ranked[:HOT_LINES]
        if view.fraction(s) >= (0.25 if s.function.is_followed else 0.05)
        and s.texts
        and not (chosen and s.function.is_followed)
    ]
    hot = [statement for statement in hot if statement.function is hot[0].function]
    for function, listing in every:
        shown = (
            listing
            if any(function is other for other, _ in chosen)
            else _around(hot, listing)
        )
        if any(statement.rows for statement in shown):
            yield from _listing(view, function, shown, width, details, colour)
