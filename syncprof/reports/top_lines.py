"""The table of the lines that cost most."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.model.text import DASH, duration, percent
from syncprof.reports.statements import Statement
from syncprof.reports.tables import Table, limit_of, source_of, table_of, time_title
from syncprof.reports.view import MIN_SHARE, View

# A ceiling is shown if it differs from the cost by this much of it, and of the loop.
CEILING_GAP = 0.25
MIN_CEILING_GAP = 0.05
MIN_HIDDEN_SHARE = 0.2


def _ceiling(view: View, statement: Statement) -> str:
    ceiling_s = view.ceiling_s(statement)
    if ceiling_s is None:
        return DASH
    least_gap_s = max(CEILING_GAP * statement.weight_s, MIN_CEILING_GAP * view.total_s)
    if abs(ceiling_s - statement.weight_s) < least_gap_s:
        return DASH
    return view.time(ceiling_s)


def _row(view: View, statement: Statement) -> list[str]:
    cpu = gpu = limit = DASH
    if view.has_gpu:
        cpu = view.time(statement.total("loop_cpu_s"))
        gpu = view.time(statement.total("loop_gpu_s"))
    if statement.amount("loop_gpu_s") > statement.weight_s / 2:
        limit = limit_of(statement.main_row.rate)
    source = source_of(statement)
    if statement.main_row.is_fused:
        source += "  (fused)"
    cost = view.time(statement.weight_s)
    figures = [cost, view.share(statement), cpu, gpu, _ceiling(view, statement)]
    return [*figures, limit, view.where(statement), source]


def _hidden_cpu_work(view: View) -> Iterator[str]:
    def hidden_s(statement: Statement) -> float:
        return statement.amount("loop_cpu_s") - statement.weight_s

    statement = max(view.ranked, key=hidden_s)
    if hidden_s(statement) >= MIN_HIDDEN_SHARE * view.total_s:
        hidden = view.time(hidden_s(statement))
        yield f"GPU work hides {hidden} of CPU time at {view.where(statement)}"


def _callers(view: View, chosen: list[Statement]) -> Iterator[str]:
    callers = (
        each.function.reached_from for each in chosen if each.function.is_followed
    )
    places = list(dict.fromkeys(view.place(at.file, at.line) for at in callers if at))
    if places:
        yield f"library lines are reached from {', '.join(places[:3])}"


def _legend(view: View, table: Table) -> str:
    if not view.has_path:
        return ""
    text = "Cost is time on the critical path"
    if any(statement.amount("backward_s") for statement in view.ranked):
        text += ", with backward counted on its forward line"
    text += "."
    titles = {column.title for column in table.columns}
    if "Ceiling" in titles:
        text += " Ceiling is what removing the line would save."
    return text


def _title(view: View) -> str:
    if view.main and not view.steps:
        return f"Top lines in the whole loop ({duration(view.span_s)})"
    return f"Top lines{view.unit}"


def top_lines(view: View, max_rows: int) -> Table:
    chosen = [
        statement
        for statement in view.ranked[:max_rows]
        if view.fraction(statement) >= MIN_SHARE
    ]
    rows = [_row(view, statement) for statement in chosen]
    outside_s = view.outside_s if view.total_s == view.span_s else 0
    if rows and outside_s >= 0.1 * view.total_s:
        figures = [view.time(outside_s), percent(outside_s / view.total_s)]
        rows.append([*figures, DASH, DASH, DASH, DASH, "outside profiled code", ""])
    notes = {}
    if rows:
        notes[len(rows) - 1] = [*_hidden_cpu_work(view), *_callers(view, chosen)]
    table = table_of(
        _title(view),
        [time_title(view), "Share", "CPU time", "GPU time", "Ceiling"],
        ["Limit", "Where", "Source"],
        rows,
        notes,
    )
    return table._replace(legend=_legend(view, table))
