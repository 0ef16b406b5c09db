"""A compact summary, fit for a pull request."""

from __future__ import annotations

import re

from syncprof.model.text import clean, percent
from syncprof.profile import Profile
from syncprof.reports import children, sentences, tables
from syncprof.reports.view import View

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def escape(text: str) -> str:
    """Also keeps GitHub from turning @names and #numbers into links."""
    text = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", clean(text))
    text = re.sub(r"[<>&]", lambda match: _ENTITIES[match[0]], text)
    return re.sub(r"([@#]|www|:(?=//))", r"\1&#8203;", text)


def _table(table: tables.Table) -> list[str]:
    if not table.rows:
        return []
    lines = [
        "",
        f"**{escape(table.title)}**",
        "",
        "| " + " | ".join(header.strip() for header in table.headers) + " |",
    ]
    lines.append(
        "|"
        + "|".join(
            "---" if header.startswith(" ") else "--:" for header in table.headers
        )
        + "|"
    )
    for number, row in enumerate(table.rows):
        cells = [escape(cell if len(cell) <= 90 else cell[:89] + "…") for cell in row]
        cells[-1] = "; ".join([cells[-1], *map(escape, table.notes.get(number, ()))])
        lines.append("| " + " | ".join(cells) + " |")
    return lines


def summary(profile: Profile) -> str:
    view = View(profile)
    first, *rest = map(escape, sentences.sentences(view))
    lines = ["### syncprof", "", " ".join([f"**{first}**", *rest])]
    if view.budget:
        lines += [
            "",
            " · ".join(
                f"{escape(key)} {percent(share)}"
                for key, share in sentences.budget_parts(view)
            ),
        ]
    items = sentences.advice(view)[:3]
    lines += (
        ["", escape(note)]
        if (note := sentences.no_advice(view))
        else [""] * bool(items)
    )
    for position, item in enumerate(items):
        where = f" at {view.place(item.file, item.line)}" if item.file else ""
        text = (
            f"Save {sentences.saving_text(view, item)}{where}: "
            f"{item.evidence} {item.change}{sentences.caveats(items, position)}"
        )
        lines.append(f"{position + 1}. {escape(text)}")
    for table in (
        tables.stragglers(view, 3),
        tables.top_lines(view, 5),
        *children.tables(view, 3, False),
        tables.syncs(view, tables.in_the_loop(view, profile.syncs)[:5], 3),
    ):
        lines += _table(table)
    for notice in profile.warnings:
        lines += ["", f"> Warning ({escape(notice.code)}): {escape(notice.message)}"]
    return "\n".join([*lines, "", escape(" ".join(sentences.notes(view))), ""])
