"""A compact summary, fit for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable

from syncprof.model.text import clean, percent
from syncprof.profile import Profile
from syncprof.reports import children, sentences, tables
from syncprof.reports.activities import activities
from syncprof.reports.notes import closing_notes
from syncprof.reports.top_lines import top_lines
from syncprof.reports.view import View

MAX_CELL = 90
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def escape(text: str) -> str:
    """Make text inert in Markdown.

    This also keeps GitHub from turning @names and #numbers into links.
    """
    text = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", clean(text))
    text = re.sub(r"[<>&]", lambda match: _ENTITIES[match[0]], text)
    return re.sub(r"([@#]|www|:(?=//))", r"\1&#8203;", text)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table(table: tables.Table) -> list[str]:
    if not table.rows:
        return []
    alignments = ("---" if column.is_text else "--:" for column in table.columns)
    lines = ["", f"**{escape(table.title)}**", ""]
    lines.append(_row(column.title for column in table.columns))
    lines.append(f"|{'|'.join(alignments)}|")
    for at, row in enumerate(table.rows):
        cells = [
            escape(cell if len(cell) <= MAX_CELL else cell[: MAX_CELL - 1] + "…")
            for cell in row
        ]
        cells[-1] = "; ".join([cells[-1], *map(escape, table.notes.get(at, ()))])
        lines.append(_row(cells))
    if table.legend:
        lines += ["", escape(table.legend)]
    return lines


def _advice(view: View) -> list[str]:
    no_advice = sentences.no_advice(view)
    lines = [escape(no_advice)] if no_advice else []
    groups = sentences.with_alternatives(view.profile.advice)[:3]
    for number, (item, *alternatives) in enumerate(groups, 1):
        where = f" at {view.place(item.file, item.line)}" if item.file else ""
        parts = [
            f"Save {sentences.saving_text(view, item)}{where}: {item.evidence}",
            sentences.change_text(item),
            *(sentences.alternative_text(view, other) for other in alternatives),
        ]
        lines.append(f"{number}. {escape(' '.join(parts))}")
    return ["", *lines] if lines else []


def summary(profile: Profile) -> str:
    view = View(profile)
    first, *rest = map(escape, sentences.sentences(view))
    lines = ["### syncprof", "", " ".join([f"**{first}**", *rest])]
    if view.budget:
        parts = (
            f"{escape(key)} {percent(share)}"
            for key, share in sentences.budget_parts(view)
        )
        lines += ["", " · ".join(parts)]
    lines += _advice(view)
    lines += _table(tables.stragglers(view, max_rows=3))
    lines += _table(activities(view, details=False))
    lines += _table(top_lines(view, max_rows=5))
    for table in children.tables(view, max_rows=3, details=False):
        lines += _table(table)
    syncs = tables.in_the_loop(view, profile.syncs)[:5]
    lines += _table(tables.syncs(view, syncs, explained=3))
    for notice in profile.warnings:
        lines += ["", f"> Warning ({escape(notice.code)}): {escape(notice.message)}"]
    lines += ["", escape(" ".join(closing_notes(view))), ""]
    return "\n".join(lines)
