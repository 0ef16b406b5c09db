"""The tables that the terminal, Markdown and HTML reports share, as plain text cells."""

from __future__ import annotations

from typing import NamedTuple

from syncprof.model.text import DASH, clean, duration, percent, size
from syncprof.profile import Range, Sync
from syncprof.reports.view import View


class Table(NamedTuple):
    title: str
    headers: list[str]  # one that starts with a space is aligned left
    rows: list[list[str]]
    notes: dict[int, list[str]]  # under a row


def _table(title: str, headers: list[str], rows: list[list[str]], notes: dict[int, list[str]] | None = None) -> Table:
    """Without the columns in which nothing was measured."""
    kept = [n for n in range(len(headers)) if any(row[n] != DASH for row in rows)]
    return Table(title, [headers[n] for n in kept], [[row[n] for n in kept] for row in rows], notes or {})


def top_lines(view: View, most: int) -> Table:
    rows = []
    for statement in view.ranked[:most]:
        if statement.own_s >= 0.005 * view.total_s:
            measured = duration(statement.own_wall_s) if view.has_gpu else DASH
            share = percent(statement.own_s / view.total_s)
            text = statement.text if statement.line else ""
            rows.append([duration(statement.own_s), share, measured, view.where(statement), text])
    return _table("Top lines", ["Adjusted" if view.has_gpu else "Time", "Share", "Measured", " Where", " Source"], rows)


def sync_notes(view: View, sync: Sync, with_fix: bool) -> list[str]:
    from syncprof.reports.answer import sync_outlook

    fix = f"fix: {clean(sync.fix)}" if with_fix and sync.fix and not sync.allowed else None
    return [note for note in (view.library_site(sync), view.waited_for(sync), sync_outlook(view, sync), fix) if note]


def syncs(view: View, chosen: list[Sync], explained: int, title: str = "Syncs") -> Table:
    rows, notes = [], {}
    for number, sync in enumerate(chosen):
        per_step = DASH if sync.per_step is None else f"{sync.per_step:g}"
        kind = clean(sync.kind) + " (allowed)" * sync.allowed
        figures = [f"{sync.count:,}", per_step, duration(sync.blocked_s), duration(sync.saving_s)]
        rows.append([*figures, kind, view.place(sync.file, sync.line)])
        if number < explained:
            notes[number] = sync_notes(view, sync, True)
    return _table(title, ["Count", "A step", "Waited", "Saving", " Kind", " Where"], rows, notes)


def ranges(title: str, chosen: list[Range]) -> Table:
    rows = [
        [f"{r.count:,}", duration(r.wall_s), duration(r.blocked_s), duration(r.gpu_s), clean(r.name)] for r in chosen
    ]
    return _table(title, ["Count", "Host", "Waited", "GPU", " Name"], rows)


def steps(view: View, most: int) -> Table:
    every = view.profile.steps
    spread = every[most // 2 :: max((len(every) - most // 2) // (most // 2), 1)]
    rows = [
        [
            str(step.index),
            duration(step.wall_s),
            duration(step.blocked_s),
            duration(step.gpu_s),
            "warm-up" * step.warm_up,
        ]
        for step in (every if len(every) <= most else every[: most // 2] + spread)
    ]
    return _table(f"Steps (by {clean(view.profile.step_source or '')})", ["Step", "Host", "Waited", "GPU", " "], rows)


def starving(view: View, most: int) -> Table:
    chosen = sorted(view.ranked, key=lambda statement: -statement.amount("starving_s"))[:most]
    chosen = [statement for statement in chosen if statement.amount("starving_s") >= 0.03 * view.span_s]
    rows = [[duration(s.amount("starving_s")), view.where(s), s.text] for s in chosen]
    return _table("Lines that keep the GPU waiting", ["GPU idle", " Where", " Source"], rows)


def communication(view: View, most: int) -> Table:
    rows = []
    for s in sorted(view.ranked, key=lambda statement: -statement.amount("self_communication_s"))[:most]:
        if s.amount("self_communication_s"):
            whole, exposed = s.amount("communication_s"), s.amount("exposed_s")
            rows.append([duration(whole), duration(exposed), duration(whole - exposed), view.where(s)])
    return _table("Communication", ["NCCL", "Exposed", "Overlapped", " Where"], rows)


def memory(view: View, most: int) -> Table:
    chosen = sorted(view.timed, key=lambda statement: -statement.amount("allocated_bytes"))[:most]
    rows = [
        [
            size(int(s.amount("allocated_bytes"))),
            size(max(row.peak_bytes or 0 for row in s.rows)),
            view.where(s),
            s.text,
        ]
        for s in chosen
        if s.amount("allocated_bytes")
    ]
    return _table("GPU memory", ["Kept", "Peak", " Where", " Source"], rows)


def stragglers(view: View, most: int) -> Table:
    rows = []
    for straggler in view.profile.stragglers[:most]:
        statement = view.at.get((straggler.file, straggler.line))
        text = statement.text if statement and statement.line else ""
        rows.append(
            [str(straggler.rank), duration(straggler.seconds), view.place(straggler.file, straggler.line), text]
        )
    return _table("Stragglers", ["Rank", "Longer by", " Where", " Source"], rows)


def ranks(view: View, most: int) -> Table:
    every = view.profile.ranks
    # The rank that waits least for its peers is the one that they wait for.
    chosen = (
        every if len(every) <= most else sorted(every, key=lambda rank: (rank.peer_wait_s or 0, -rank.wall_s))[:most]
    )
    rows = [
        [str(r.rank), *map(duration, (r.wall_s, r.gpu_busy_s, r.transfer_s, r.peer_wait_s)), clean(r.host or DASH)]
        for r in chosen
    ]
    title = "Ranks" if chosen is every else f"Ranks ({most} of {len(every)})"
    return _table(title, ["Rank", "Time", "GPU busy", "Transfer", "Waiting for peers", " Host"], rows)


def spread(view: View, most: int) -> Table:
    rows = [
        [
            *map(duration, (across.least_s, across.median_s, across.most_s)),
            str(across.worst_rank),
            view.where(statement),
        ]
        for statement in view.ranked[:most]
        if (across := statement.main_row.ranks)
    ]
    return _table("Top lines across ranks", ["Least", "Median", "Most", "Worst rank", " Where"], rows)


def environment(view: View) -> Table:
    rows = [[clean(name), clean(value)] for name, value in view.profile.environment.items()]
    return Table("Environment", [" ", " "], rows, {})
