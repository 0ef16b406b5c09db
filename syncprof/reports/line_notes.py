"""The remarks under a line of source, in the terminal and in the HTML report."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.model.text import clean, counted, duration, shortened
from syncprof.reports import tables
from syncprof.reports.statements import Statement
from syncprof.reports.view import View


def gpu_text(statement: Statement) -> str:
    """Format its GPU time, which is empty for none.

    An event on an idle GPU gives only an upper bound.
    """
    gpu_s = statement.total("gpu_s")
    upper_s = sum(row.gpu_upper_s or row.gpu_s or 0 for row in statement.rows)
    if gpu_s is not None and upper_s > 1.1 * gpu_s:
        return f"≤{duration(upper_s)}"
    text = duration(gpu_s)
    return "" if text == "0" else text


def sync_notes(view: View, statement: Statement, *, details: bool) -> Iterator[str]:
    syncs = (
        statement.syncs if details else tables.in_the_loop(view, statement.syncs)[:2]
    )
    for sync in syncs:
        name = f"{clean(sync.kind)} sync"
        if sync.kind == "full-queue":
            name = "full queue"
            if not details and sync.blocked_s < 0.01 * view.total_s:
                continue
        yield f"{name}, {view.waited_for(sync)}"
        site = view.library_site(sync)
        if site:
            yield site


def kernel_notes(view: View, statement: Statement, *, details: bool) -> Iterator[str]:
    is_heavy = statement.amount("self_gpu_s") >= 0.1 * view.total_s
    if not statement.kernels or not (details or is_heavy):
        return
    kernels = [
        f"{shortened(clean(kernel.name), 36)} {duration(kernel.seconds)}"
        for kernel in statement.kernels[:3]
        if kernel.seconds >= 0.05 * statement.amount("gpu_s")
    ]
    text = f"kernels: {', '.join(kernels)}"
    launches = int(statement.amount("launches"))
    if launches:
        text += f" ({counted(launches, 'launch')})"
    yield text


def _cores(view: View, statement: Statement, *, details: bool) -> Iterator[str]:
    cores = statement.main_row.cores
    mostly_waits = statement.amount("blocked_s") >= 0.2 * statement.amount("wall_s")
    if cores is None or mostly_waits or statement.is_startup_import:
        return
    # One core or none is what any Python line uses, and tells nothing.
    if details or (view.fraction(statement) >= 0.1 and cores >= 1.5):
        cpus = clean(view.profile.environment.get("cpus", ""))
        yield f"used {cores:.1f} of {cpus} cores" if cpus else f"used {cores:.1f} cores"


def cpu_notes(view: View, statement: Statement, *, details: bool) -> Iterator[str]:
    share = view.fraction(statement)
    operators = [
        clean(operator.name)[:48]
        for row in statement.rows
        for operator in row.operators
    ]
    if operators and (details or (share >= 0.02 and statement.line)):
        yield f"operators: {', '.join(operators[:4])}"
    yield from _cores(view, statement, details=details)
    gc_s = statement.amount("gc_s")
    if gc_s >= max(0.2 * statement.amount("wall_s"), 0.02 * view.total_s):
        yield f"garbage collection: {duration(gc_s)}"
    across = statement.main_row.ranks
    if across and (
        details or share >= 0.1 or across.most_s - across.least_s >= 0.05 * view.total_s
    ):
        yield (
            f"ranks: least {duration(across.least_s)}, median {duration(across.median_s)}, "
            f"most {duration(across.most_s)} (rank {across.worst_rank})"
        )
