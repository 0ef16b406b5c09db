"""The annotated source in the terminal report."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterator

from rich.text import Text

from syncprof.model.text import clean, counted, duration, percent, size
from syncprof.profile import Function
from syncprof.reports.view import Statement, View

MOST_FUNCTIONS = 10
EXPLAINED_SYNCS = 2  # in the table above the listing
LONG_FUNCTION = 40  # statements; in a longer one the cold stretches are left out
_KINDS = {"compiled": "compiled region, timed as a whole", "function": "whole function"}


def gpu_text(statement: Statement) -> str:
    """A bracket on an idle GPU gives only an upper bound."""
    gpu = statement.total("gpu_s")
    upper = sum(row.gpu_upper_s or row.gpu_s or 0 for row in statement.rows)
    return f"≤{duration(upper)}" if gpu is not None and upper > 1.1 * gpu else duration(gpu)


def _bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width)


def _columns(view: View, timed: list[Statement]) -> dict[str, Callable[[Statement], str]]:
    columns: dict[str, Callable[[Statement], str]] = {"Hits": lambda s: str(s.hits)}
    if not view.has_gpu:
        columns["Per hit"] = lambda s: duration(s.amount("wall_s") / max(s.hits, 1))
        columns["Time"] = lambda s: duration(s.total("wall_s"))
        return columns
    columns["Measured"] = lambda s: duration(s.total("wall_s"))
    columns["Waited"] = lambda s: duration(s.total("blocked_s")) if s.total("blocked_s") != 0 else ""
    columns["GPU"] = lambda s: "" if gpu_text(s) == "0" else gpu_text(s)
    if any(statement.total("backward_s") for statement in timed):
        columns["Backward"] = lambda s: duration(s.total("backward_s")) if s.total("backward_s") != 0 else ""
    if any(statement.total("allocated_bytes") for statement in timed):
        columns["Kept"] = lambda s: size(int(s.amount("allocated_bytes"))) if s.amount("allocated_bytes") else ""
    columns["Adjusted"] = lambda s: duration(s.total("adjusted_s"))
    return columns


def notes_for(view: View, statement: Statement, details: bool) -> Iterator[str]:
    matters = details or statement.own_s >= 0.1 * view.total_s
    for sync in statement.syncs:
        if sync.kind != "full-queue" or details or sync.blocked_s >= 0.01 * view.total_s:
            name = "full queue" if sync.kind == "full-queue" else f"{clean(sync.kind)} sync"
            yield f"{name}, {view.waited_for(sync)}"
            if site := view.library_site(sync):
                yield site
            if sync.fix and not (details or sync.allowed or sync in view.profile.syncs[:EXPLAINED_SYNCS]):
                yield f"fix: {clean(sync.fix)}"
    if statement.kernels and (details or statement.amount("self_gpu_s") >= 0.1 * view.total_s):
        shown = [row for row in statement.kernels[:3] if row[2] >= 0.05 * statement.amount("gpu_s")]
        yield "kernels: " + ", ".join(f"{clean(name)[:48]} {duration(seconds)}" for name, _, seconds in shown)
    operators = [operator for row in statement.rows for operator in row.operators]
    if operators and (details or statement.own_s >= 0.02 * view.total_s):
        yield "operators: " + ", ".join(clean(operator.name)[:48] for operator in operators[:4])
    cores, cpus = statement.main_row.cores, view.profile.environment.get("cpus", "")
    is_cpu_work = statement.amount("blocked_s") < 0.2 * statement.amount("wall_s") and not statement.is_import
    if cores is not None and is_cpu_work and matters and (details or statement.own_wall_s >= 0.1 * view.total_s):
        yield f"used {cores:.1f} {f'of {clean(cpus)} ' if cpus else ''}cores" + ": mostly asleep or in I/O" * (
            cores < 0.3
        )
    if (across := statement.main_row.ranks) and (matters or across.most_s - across.least_s >= 0.05 * view.total_s):
        least, middle, most = map(duration, (across.least_s, across.median_s, across.most_s))
        yield f"ranks: least {least}, median {middle}, most {most} (rank {across.worst_rank})"


def _highlight(text: str) -> Text:
    from rich.syntax import Syntax

    highlighted = Syntax(text, "python", theme="ansi_dark", background_color="default").highlight(text)
    highlighted.rstrip()
    return highlighted


def _listing(
    view: View, function: Function, every: list[Statement], width: int, details: bool, colour: bool
) -> Iterator[Text]:
    timed = [statement for statement in every if statement.rows]
    total = sum(statement.amount("adjusted_s") for statement in timed) or 1e-9
    label = f"   {_KINDS[function.kind]}" if function.kind in _KINDS else ""
    where = f"   {view.file_name(function.file)}:{function.first_line}   {counted(function.calls, 'call')}{label}"
    yield Text()
    yield Text.assemble((clean(function.name), "bold"), (where, "dim"))
    if function.kind != "lines":
        every = timed
    elif len(every) > LONG_FUNCTION and not details:
        every = [s for s in timed if s.syncs or max(s.amount("adjusted_s"), s.amount("wall_s")) >= 0.005 * total]
    else:
        every = [s for s in every if timed[0].line <= s.line <= timed[-1].line and (s.rows or s.text.strip())]
    columns = _columns(view, timed)
    cells = [[str(s.line), *(read(s) if s.rows else "" for read in columns.values())] for s in every]
    headers = ["Line", *columns]
    sizes = [max(map(len, column)) for column in zip(headers, *cells)]
    bar_width = 8 if width >= 100 else 3
    yield Text(" ".join(header.rjust(n) for header, n in zip(headers, sizes)), "dim")
    margin = len(os.path.commonprefix([clean(s.texts[0]) for s in every if s.texts] + [" " * 200]))
    for statement, row in zip(every, cells):
        share = statement.amount("adjusted_s") / total
        line = Text(" ".join(cell.rjust(n) for cell, n in zip(row, sizes)), "bold" if share >= 0.2 else "")
        line.append(f" {percent(share) if share >= 0.005 else '':>4} ")
        line.append(_bar(share, bar_width) + " ", "red" if share >= 0.2 else "yellow")
        first = clean(statement.texts[0]) if statement.texts else ""
        source = " " * ((len(first) - len(first.lstrip()) - margin) // (1 if width >= 100 else 2)) + statement.text
        source = source[: 2 * width] if statement.texts or function.kind != "lines" else ""
        line.append(_highlight(source) if colour else source)
        line.truncate(width, overflow="ellipsis")
        line.rstrip()
        yield line
        for note in notes_for(view, statement, details) if statement.rows else ():
            pad = " " * (sizes[0] + 1)
            lines = textwrap.wrap(note, width, initial_indent=f"{pad}↳ ", subsequent_indent=f"{pad}  ")
            yield from (Text(text, "cyan") for text in lines)


def listings(view: View, width: int, details: bool, colour: bool) -> Iterator[Text]:
    def weight(listing: list[Statement]) -> float:
        return sum(max(s.own_s, s.own_wall_s) for s in listing if not s.is_import)

    # An annotation or an operator has no source, and the tables have said all there is.
    every = [pair for pair in view.listings if pair[0].lines and (pair[0].first_line or details)]
    every.sort(key=lambda pair: -weight(pair[1]))
    shown = every
    if not details and len(every) > MOST_FUNCTIONS:
        shown = [pair for pair in every[:MOST_FUNCTIONS] if weight(pair[1]) >= 0.01 * view.total_s]
    for function, listing in shown:
        yield from _listing(view, function, listing, width, details, colour)
    if len(shown) < len(every):
        yield Text()
        yield Text(f"{counted(len(every) - len(shown), 'cheaper function')} not shown: --details lists all", "dim")
