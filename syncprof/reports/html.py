"""The HTML report: one file that needs no network. Jinja2 escapes all text; the script only sets textContent."""

from __future__ import annotations

import functools
import html
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from pygments.lexers import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String

from syncprof.model.text import clean, counted, duration, percent, size
from syncprof.profile import Function, Profile
from syncprof.reports import children, sentences, speedscope, tables
from syncprof.reports.listing import gpu_text, notes_for
from syncprof.reports.view import Statement, View

_FOLDER = Path(__file__).with_name("page")
_TOKEN_CLASSES = (
    (Comment, "c"),
    (Keyword, "k"),
    (String, "s"),
    (Number, "n"),
    (Name.Function, "f"),
    (Name.Decorator, "f"),
)
OPEN_FUNCTIONS = 4
FOLDED_FROM, CONTEXT = (
    15,
    2,
)  # statements: in a longer function, only hot ones and their neighbours show at first


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(_FOLDER)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(duration=duration, percent=percent, clean=clean)
    return environment.get_template("report.html")


class _Page:
    def __init__(self, profile: Profile) -> None:
        self.view = View(profile)
        self._ids = {
            id(statement): f"L{number}"
            for number, statement in enumerate(self.view.timed)
        }
        self._lexer = PythonLexer(stripnl=False, ensurenl=False)

    def anchor(self, file: str, line: int) -> str:
        return self._ids.get(id(self.view.at.get((file, line))), "")

    def _tokens(self, statement: Statement, margin: int) -> list[tuple[str, str]]:
        if statement.function.kind != "lines" or not statement.line:
            return [("", statement.text)]
        text = "\n".join(
            clean(line)[margin:][:500]
            if clean(line)[:margin].isspace()
            else clean(line)[:500]
            for line in statement.texts
        )
        tokens = self._lexer.get_tokens(text)
        return [
            (next((name for kind, name in _TOKEN_CLASSES if token in kind), ""), value)
            for token, value in tokens
        ]

    def function(self, function: Function, listing: list[Statement]) -> dict[str, Any]:
        if function.kind == "lines":
            listing = [
                statement
                for statement in listing
                if statement.rows or any(statement.texts)
            ]
        else:
            listing = [statement for statement in listing if statement.rows]
        starts = [clean(statement.texts[0]) for statement in listing if statement.texts]
        margin = min((len(text) - len(text.lstrip()) for text in starts), default=0)
        hot = [
            n
            for n, s in enumerate(listing)
            if self.view.fraction(s) >= 0.01
            or any(sync.loop_count != 0 for sync in s.syncs)
        ]
        rows = [
            {
                "id": self._ids.get(id(s), ""),
                "statement": s,
                "gpu": gpu_text(s) if s.rows and gpu_text(s) != "0" else "",
                "shares": (
                    self.view.fraction(s),
                    min(s.measured_s / self.view.total_s, 1) * (not s.is_import),
                ),
                "is_cold": len(listing) > FOLDED_FROM
                and not any(abs(n - other) <= CONTEXT for other in hot),
                "tokens": self._tokens(s, margin),
            }
            for n, s in enumerate(listing)
        ]
        where = (
            self.view.exact_place(function.file, function.first_line)
            if function.first_line
            else ""
        )
        facts = [
            where,
            counted(function.calls, "call"),
            "compiled region" * (function.kind == "compiled"),
            "library" * function.is_followed,
        ]
        return {
            "name": clean(function.name),
            "facts": " · ".join(filter(None, facts)),
            "rows": rows,
            "total": sum(s.amount("adjusted_s") for s in listing),
            "is_hot": bool(hot),
        }

    def _line_data(self, statement: Statement) -> dict[str, Any]:
        view = self.view
        labels = {"wall_s": "Measured", "blocked_s": "Waited", "caused_s": "Caused waits", "adjusted_s": "Adjusted",
                  "backward_s": "Backward", "idle_s": "GPU idle", "halved_saving_s": "Saved if 2x faster"}  # fmt: skip
        figures = [
            (label, duration(value))
            for name, label in labels.items()
            if (value := statement.total(name))
        ]
        if kept := statement.amount("allocated_bytes"):
            figures.append(("Memory kept", size(int(kept))))
        figures += [
            (label, f"{value:,.4g}")
            for name, label in (
                ("launches", "Launches"),
                ("flops", "FLOP a hit"),
                ("bytes", "Bytes a hit"),
            )
            if (value := statement.total(name))
        ]
        causes: dict[str, float] = {}
        for sync in statement.syncs:
            for file, line, share in view.causes(sync):
                causes[self.anchor(file, line)] = (
                    causes.get(self.anchor(file, line), 0) + share * sync.blocked_s
                )
        notes = [
            note
            for note in notes_for(view, statement, True)
            if not note.startswith("kernels: ")
        ]
        notes += [
            note
            for sync in statement.syncs
            for note in (sentences.sync_outlook(view, sync), sync.fix)
            if note
        ]
        return {
            "where": view.where(statement),
            "figures": figures,
            "kernels": [
                (clean(name), f"{count:,}", duration(seconds))
                for name, count, seconds in statement.kernels
            ],
            "notes": notes,
            "causes": {
                anchor: duration(seconds)
                for anchor, seconds in causes.items()
                if anchor
            },
        }

    def data(self) -> dict[str, Any]:
        view, excerpt = self.view, self.view.profile.excerpt
        syncs = [
            {
                self.anchor(file, line): percent(share)
                for file, line, share in view.causes(sync)
            }
            for sync in view.profile.syncs
        ]
        timeline = msgspec.to_builtins(excerpt)
        if excerpt:
            timeline["places"] = [
                (self.anchor(at.file, at.line), view.place(at.file, at.line))
                for at in excerpt.places
            ]
        return {
            "lines": {
                self._ids[id(statement)]: self._line_data(statement)
                for statement in view.timed
            },
            "syncs": syncs,
            "flames": {
                name: [
                    (
                        f.parent,
                        clean(f.name)
                        + f":{f.line}" * (name == "stack" and bool(f.line)),
                        self.anchor(f.file, f.line),
                        f.seconds / (view.steps or 1),
                    )
                    for f in frames
                ]
                for name, frames in (
                    ("stack", speedscope.by_stack(view.profile)),
                    ("module", speedscope.by_module(view.profile)),
                )
            },
            "roofline": {
                "peaks": view.profile.peaks,
                "points": [
                    (
                        rate.flops_per_s / rate.bytes_per_s,
                        rate.flops_per_s,
                        view.fraction(s),
                        self._ids[id(s)],
                        view.where(s),
                    )
                    for s in view.ranked[:40]
                    if (rate := s.main_row.rate)
                    and rate.flops_per_s
                    and rate.bytes_per_s
                ],
            },
            "timeline": timeline,
            "steps": [
                (step.index, step.wall_s, step.blocked_s, step.gpu_s, step.warm_up)
                for step in view.profile.steps
            ],
        }


def page(profile: Profile) -> str:
    built = _Page(profile)
    view = built.view
    listings = sorted(
        view.listings,
        key=lambda pair: -sum(s.weight_s for s in pair[1] if not s.is_import),
    )
    first = [
        tables.stragglers(view, 10),
        tables.ranks(view, 16),
        tables.spread(view, 10),
    ]
    more = [
        tables.modules(view, 30, 0.01),
        tables.kernels(view, 15),
        tables.compiles(view, 20),
        tables.starving(view, 5),
        tables.communication(view, 10),
        tables.memory(view, 10),
        tables.ranges("Phases", profile.phases),
        tables.ranges("Ranges", profile.ranges[:20]),
        tables.syncs(
            view, profile.outside_syncs[:20], 0, "Syncs outside profiled code"
        ),
        tables.environment(view),
    ]
    return _template().render(
        profile=profile,
        view=view,
        top_lines=tables.top_lines(view, 6),
        site_of=tables.site_of,
        answer=sentences,
        anchor=built.anchor,
        sync_notes=tables.sync_notes,
        functions=[built.function(*pair) for pair in listings if pair[0].lines],
        open_functions=OPEN_FUNCTIONS,
        child_tables=[table for table in children.tables(view, 8, True) if table.rows],
        first_tables=[table for table in first if table.rows],
        more_tables=[table for table in more if table.rows],
        data=built.data(),
    )


def framed(profile: Profile) -> str:
    """For a notebook: in a frame, so that neither's styles reach the other."""
    style = "width:100%;height:720px;border:0;resize:vertical"
    content = html.escape(page(profile))
    return f'<iframe title="syncprof" sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'
