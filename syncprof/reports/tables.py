"""The tables that the terminal, Markdown and HTML reports share, as plain text cells."""

from __future__ import annotations

from typing import NamedTuple

from syncprof.model.text import DASH, clean, duration, percent, shortened, size
from syncprof.profile import Range, Rate, Step, Sync
from syncprof.reports.modules import folded
from syncprof.reports.sentences import sync_outlook
from syncprof.reports.view import View


class Table(NamedTuple):
    title: str
    headers: list[str]  # one that starts with a space is aligned left
    rows: list[list[str]]
    notes: dict[int, list[str]]  # under a row


def _table(
    title: str,
    headers: list[str],
    rows: list[list[str]],
    notes: dict[int, list[str]] | None = None,
) -> Table:
    """Without the columns in which nothing was measured."""
    kept = [n for n in range(len(headers)) if any(row[n] != DASH for row in rows)]
    return Table(
        title,
        [headers[n] for n in kept],
        [[row[n] for n in kept] for row in rows],
        notes or {},
    )


def _per_step(view: View) -> str:
    return ", a step" if view.steps else ""


def _limit(rate: Rate | None) -> str:
    if rate is None:
        return ""
    share = {"arithmetic": rate.of_arithmetic, "memory": rate.of_memory}.get(
        rate.bound or ""
    )
    if share is not None:
        return f"{rate.bound} {'over peak?' if rate.is_impossible else percent(share)}"
    return rate.bound or (
        f"{rate.flops_per_s / 1e12:.3g} TFLOP/s"
        if rate.flops_per_s
        else f"{rate.bytes_per_s / 1e9:.0f} GB/s"
    )


def top_lines(view: View, most: int) -> Table:
    rows, notes = [], {}
    chosen = [
        statement
        for statement in view.ranked[:most]
        if view.fraction(statement) >= 0.005
    ]
    for statement in chosen:
        gpu = view.time(statement.total("loop_gpu_s")) if view.has_gpu else DASH
        measured = view.time(statement.measured_s) if view.has_gpu else DASH
        limit = (
            _limit(statement.main_row.rate)
            if statement.amount("loop_gpu_s") > statement.weight_s / 2
            else ""
        )
        text = (
            statement.text if statement.line else ""
        ) + "  (fused)" * statement.main_row.is_fused
        rows.append(
            [
                view.time(statement.weight_s),
                view.share(statement),
                measured,
                gpu,
                limit or DASH,
                view.where(statement),
                text,
            ]
        )
    reached = [s.function.reached_from for s in chosen if s.function.is_followed]
    if ways := list(
        dict.fromkeys(view.place(at.file, at.line) for at in reached if at)
    ):
        notes[len(rows) - 1] = [f"library lines are reached from {', '.join(ways[:3])}"]
    outside = (
        view.profile.loop.outside_s
        if view.profile.loop and view.total_s == view.span_s
        else 0
    )
    if chosen and outside >= 0.1 * view.total_s:
        rows.append(
            [
                view.time(outside),
                percent(outside / view.total_s),
                DASH,
                DASH,
                DASH,
                "outside profiled code",
                "",
            ]
        )
    headers = [
        "Adjusted" if view.has_gpu else "Time",
        "Share",
        "Measured",
        "GPU",
        " Limit",
        " Where",
        " Source",
    ]
    return _table("Top lines" + _per_step(view), headers, rows, notes)


def modules(view: View, most: int, least: float) -> Table:
    every = folded(view.profile, least * view.total_s)
    kept = set(map(id, sorted(every, key=lambda row: -row.weight_s)[:most]))
    rows = []
    for row in (
        row for row in every if id(row) in kept and len(view.profile.modules) > 1
    ):
        kind, count = row.members[0].type, len(row.members)
        name = (
            f"{row.name} ({f'{count} x ' * (count > 1)}{kind})"
            if row.name
            else row.root
        )
        figures = [
            view.time(row.weight_s),
            percent(min(row.weight_s / view.total_s, 1)),
            f"{int(row.total('calls') or 0):,}",
        ]
        whole = [duration(row.total(figure)) for figure in ("gpu_s", "backward_s")]
        rows.append(
            [
                *figures,
                *whole,
                _limit(row.members[0].rate) or DASH,
                "·" * row.depth + " " * bool(row.depth) + clean(name),
            ]
        )
    headers = [
        "Adjusted" if view.has_gpu else "Time",
        "Share",
        "All calls",
        "All GPU",
        "All backward",
        " Limit",
        " Module",
    ]
    return _table("Modules" + _per_step(view), headers, rows if len(rows) > 1 else [])


def kernels(view: View, most: int) -> Table:
    rows = [
        [
            view.time(kernel.gpu_s),
            f"{kernel.count / (view.steps or 1):,.4g}",
            "".join(view.place(at.file, at.line) for at in kernel.lines[:1]),
            shortened(clean(kernel.name), 60),
        ]
        for kernel in view.profile.kernels[:most]
    ]
    return _table(
        "Kernels" + _per_step(view), ["GPU", "Count", " Mostly from", " Kernel"], rows
    )


def compiles(view: View, most: int) -> Table:
    profile = view.profile
    rows = [
        [
            str(c.count),
            duration(c.seconds),
            view.place(c.file, c.line),
            "compiled: " + clean(c.reason),
        ]
        for c in profile.compiles
        if c.count > 1 or most > 5
    ]
    rows += [
        [
            str(b.count),
            "",
            view.place(b.file, b.line),
            "graph break: " + clean(b.reason),
        ]
        for b in profile.graph_breaks
    ]
    return _table("torch.compile", ["Count", "Time", " Where", " Reason"], rows[:most])


def site_of(view: View, sync: Sync) -> str:
    has_site = sync.site and sync.site.file and sync.site.line
    return (
        view.place(sync.site.file, sync.site.line)
        if has_site and sync.site
        else view.place(sync.file, sync.line)
    )


def sync_notes(view: View, sync: Sync, with_fix: bool) -> list[str]:
    is_elsewhere = site_of(view, sync) != view.place(sync.file, sync.line)
    under = f"under {view.place(sync.file, sync.line)}, " if is_elsewhere else ""
    waited = "; ".join(
        filter(None, (under + view.waited_for(sync), sync_outlook(view, sync)))
    )
    return [
        waited,
        *[f"fix: {clean(sync.fix or '')}"]
        * bool(with_fix and sync.fix and not sync.allowed),
    ]


def in_the_loop(view: View, syncs: list[Sync]) -> list[Sync]:
    return sorted(
        (sync for sync in syncs if sync.loop_count != 0),
        key=lambda sync: -view.waited(sync) - (view.saving(sync) or 0),
    )


def syncs(
    view: View, chosen: list[Sync], explained: int, title: str = "Syncs"
) -> Table:
    """By their real sites."""
    rows, notes = [], {}
    advised = {item.change for item in view.profile.advice[:3]}
    for number, sync in enumerate(chosen):
        count = f"{sync.loop_count or sync.count:,}"
        if view.steps and sync.per_step is not None:  # which is of a typical step
            count = (
                "rare"
                if sync.loop_count and not sync.per_step
                else f"{sync.per_step:g}"
            )
        figures = [count, view.time(view.waited(sync)), view.time(view.saving(sync))]
        if sync.loop_count == 0:
            figures = [
                f"{sync.count:,} in all",
                f"{duration(sync.blocked_s)} in all",
                DASH,
            ]
        statement = view.at.get((sync.file, sync.line))
        expression = (
            clean(sync.site.expression)
            if sync.site and sync.site.expression
            else statement.text
            if statement and statement.line
            else ""
        )
        rows.append(
            [
                *figures,
                clean(sync.kind) + " (allowed)" * sync.allowed,
                site_of(view, sync),
                expression,
            ]
        )
        if number < explained:
            notes[number] = sync_notes(view, sync, sync.fix not in advised)
    return _table(
        title + _per_step(view),
        ["Count", "Waited", "Saving", " Kind", " Where", " Source"],
        rows,
        notes,
    )


def ranges(title: str, chosen: list[Range]) -> Table:
    rows = [
        [
            f"{r.count:,}",
            duration(r.wall_s),
            duration(r.blocked_s),
            duration(r.gpu_s),
            clean(r.name),
        ]
        for r in chosen
    ]
    return _table(
        f"{title}, whole run", ["Count", "Host", "Waited", "GPU", " Name"], rows
    )


def steps(view: View, most: int) -> Table:
    every, slow = (
        view.profile.steps,
        {step.index: step for step in view.profile.slow_steps},
    )
    spread = every[most // 2 :: max((len(every) - most // 2) // (most // 2), 1)]
    chosen = {
        step.index: step
        for step in (every if len(every) <= most else every[: most // 2] + spread)
    }
    chosen = (
        {n: Step(n, step.wall_s) for n, step in slow.items()}
        | {step.index: step for step in every if step.index in slow}
        | chosen
    )
    rows = [
        [
            str(n),
            *map(duration, (step.wall_s, step.blocked_s, step.gpu_s)),
            f"slow: {view.place(slow[n].file, slow[n].line)}"
            if n in slow
            else "warm-up" * step.warm_up,
        ]
        for n, step in sorted(chosen.items())
    ]
    return _table("Steps", ["Step", "Host", "Waited", "GPU", " "], rows)


def starving(view: View, most: int) -> Table:
    chosen = sorted(view.ranked, key=lambda statement: -statement.amount("starving_s"))[
        :most
    ]
    chosen = [
        statement
        for statement in chosen
        if statement.amount("starving_s") >= 0.03 * view.span_s
    ]
    rows = [[view.time(s.amount("starving_s")), view.where(s), s.text] for s in chosen]
    return _table(
        "Lines that keep the GPU waiting" + _per_step(view),
        ["GPU idle", " Where", " Source"],
        rows,
    )


def communication(view: View, most: int) -> Table:
    rows = []
    for s in sorted(
        view.ranked, key=lambda statement: -statement.amount("self_communication_s")
    )[:most]:
        if s.amount("self_communication_s"):
            whole, exposed = s.amount("communication_s"), s.amount("exposed_s")
            rows.append(
                [
                    duration(whole),
                    duration(exposed),
                    duration(whole - exposed),
                    view.where(s),
                ]
            )
    return _table(
        "Communication, whole run", ["Time", "Exposed", "Overlapped", " Where"], rows
    )


def memory(view: View, most: int) -> Table:
    chosen = sorted(
        view.timed, key=lambda statement: -statement.amount("allocated_bytes")
    )[:most]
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
            [
                str(straggler.rank),
                duration(straggler.seconds),
                view.place(straggler.file, straggler.line),
                text,
            ]
        )
    return _table("Stragglers", ["Rank", "Longer by", " Where", " Source"], rows)


def ranks(view: View, most: int) -> Table:
    every = view.profile.ranks
    # The rank that waits least for its peers is the one that they wait for.
    chosen = (
        every
        if len(every) <= most
        else sorted(every, key=lambda rank: (rank.peer_wait_s or 0, -rank.wall_s))[
            :most
        ]
    )
    rows = [
        [
            str(r.rank),
            *map(duration, (r.wall_s, r.gpu_busy_s, r.transfer_s, r.peer_wait_s)),
            clean(r.host or DASH),
        ]
        for r in chosen
    ]
    title = "Ranks" if chosen is every else f"Ranks ({most} of {len(every)})"
    return _table(
        title,
        ["Rank", "Time", "GPU busy", "Transfer", "Waiting for peers", " Host"],
        rows,
    )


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
    return _table(
        "Top lines across ranks",
        ["Least", "Median", "Most", "Worst rank", " Where"],
        rows,
    )


def environment(view: View) -> Table:
    rows = [
        [clean(name), clean(value)] for name, value in view.profile.environment.items()
    ]
    return Table("Environment", [" ", " "], rows, {})
