"""The answer in words, for every format.

Each sentence is about the loop, and follows from the profile's figures.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import mean

from syncprof.analysis.verdict import HOST_KEYS, WORTH_IT
from syncprof.model.text import clean, counted, duration, percent, size
from syncprof.profile import Advice, Sync
from syncprof.reports.statements import Statement
from syncprof.reports.view import MIN_SHARE, Cause, View

_IDLE_BECAUSE = {
    "gc": "Python collects garbage",
    "compile": "GPU code is compiled or loaded",
    "checkpoint": "checkpoints are saved or loaded",
    "launch": "the host launches small kernels as fast as it can",
    "host": "the host does other work",
    "input": "batches are loaded",
}
_BUSY_WITH = {"transfer": "copies to or from the host", "communication": "communicates"}
_BUDGET_KEYS = {
    f"{key}-bound": key for key in ("input", "sync", "transfer", "communication")
}


def _capital(text: str) -> str:
    """Capitalise a sentence, unless it begins with a file's name."""
    return "L" + text[1:] if text.startswith("line ") else text


def _a_step(view: View) -> str:
    return "a step" if view.steps else "the loop"


# The bottleneck


def _verdict_without_budget(view: View) -> str:
    profile = view.profile
    recorded = duration(profile.wall_s)
    if profile.verdict == "cpu-only":
        lacks_children = any(
            notice.code == "children-unseen" for notice in profile.warnings
        )
        if lacks_children or any(child.gpu_busy_s for child in profile.children):
            return f"This process did no GPU work in {recorded}."
        return f"CPU only: no GPU work in {recorded}."
    if profile.verdict:
        return f"{clean(profile.verdict)}: {recorded} recorded."
    if not profile.wall_s:
        return "Nothing was recorded."
    if view.has_gpu:
        return f"No verdict: CUDA was called, but no kernel is on record in {recorded}."
    return f"Host time only: the GPU was not measured in these {recorded}."


def verdict_sentence(view: View) -> str:
    profile = view.profile
    if profile.verdict == "cpu-only" or not view.budget:
        return _verdict_without_budget(view)
    name = "GPU-bound"
    computing = view.time(view.budget.get("compute", 0))
    if profile.verdict != "gpu-bound":
        name = clean(profile.verdict or "").capitalize()
        # Event brackets cannot see kernels that end before their line does.
        if profile.gpu_mode in ("events", "sync"):
            computing = f"at least {computing}"
    return f"{name}: {_a_step(view)} takes {view.time(view.span_s)}, and the GPU computes for {computing} of it."


def budget_parts(view: View) -> list[tuple[str, float]]:
    """Return the shares that are worth showing: compute, and then the largest first."""
    shares = {clean(key): seconds / view.span_s for key, seconds in view.budget.items()}
    keys = [key for key in shares if shares[key] >= MIN_SHARE or key == "compute"]
    keys.sort(key=lambda key: (key != "compute", -shares[key]))
    return [(key, shares[key]) for key in keys]


def _limit(view: View) -> Iterator[str]:
    profile = view.profile
    budget = view.budget
    if (
        profile.verdict == "gpu-bound"
        and profile.evidence
        and profile.evidence.full_queue >= 0.05
    ):
        stalled = view.time(profile.evidence.full_queue * view.span_s)
        yield f"The host stalls on a full launch queue for {stalled}."
    key = _BUDGET_KEYS.get(profile.verdict or "", "")
    if profile.verdict == "host-bound":
        key = max(HOST_KEYS, key=lambda key: budget.get(key, 0))
    if not key or not budget.get(key):
        return
    amount = view.time(budget[key])
    if key == "sync":
        yield f"Without its syncs, {_a_step(view)} would be about {amount} shorter."
    elif key in _BUSY_WITH:
        yield f"For {amount}, the GPU only {_BUSY_WITH[key]}."
    else:
        yield f"For {amount}, it idles while {_IDLE_BECAUSE[key]}."


# The line to look at


def _waiter(view: View, sync: Sync) -> str:
    site = sync.site
    if site and site.file not in ("", sync.file) and (site.file, site.line) in view.at:
        return f"A sync in {view.place(site.file, site.line)}"
    return _capital(view.mention(sync.file, sync.line))


def _what_to_do(view: View, sync: Sync, work: str) -> Iterator[str]:
    if sync.kind == "full-queue":
        yield f"The launch queue is full, so there is no sync to remove: make {work} cheaper."
        return
    saving_s = view.saving(sync)
    if (
        saving_s is None
        or saving_s >= 0.1 * view.span_s
        or view.profile.verdict != "gpu-bound"
    ):
        return
    gain = f"only about {view.time(saving_s)}{view.unit}"
    if saving_s < MIN_SHARE * view.span_s:
        gain = "next to nothing"
    yield f"Removing that sync would save {gain}: make {work} cheaper instead."


def _misleading_wait(
    view: View, sync: Sync, statement: Statement, cause: Cause
) -> Iterator[str]:
    launcher = view.at.get((cause.file, cause.line))
    is_own = launcher is statement
    if is_own:
        awaited = "its own GPU work"
    elif cause.file:
        awaited = view.mention(cause.file, cause.line)
    else:
        awaited = "work outside profiled code"
    hottest = max(view.ranked, key=lambda other: other.measured_s, default=None)
    waiter = _waiter(view, sync)
    if statement is hottest and not is_own:
        measured = view.time(statement.measured_s) + view.unit
        yield f"{waiter} looks like the hotspot ({measured}), but it waits for {awaited}."
    else:
        yield f"{waiter} waits {view.time(view.waited(sync))}{view.unit} for {awaited}."
    is_editable = launcher and not launcher.function.is_followed and not is_own
    yield from _what_to_do(view, sync, awaited if is_editable else "that work")


def _hotspot(view: View) -> Iterator[str]:
    sync = max(view.profile.syncs, key=view.waited, default=None)
    if sync and view.waited(sync) >= 0.1 * view.total_s:
        statement = view.at.get((sync.file, sync.line))
        causes = view.causes(sync)
        if statement and causes:
            yield from _misleading_wait(view, sync, statement, causes[0])
            return
    if view.ranked and view.ranked[0].weight_s >= MIN_SHARE * view.total_s:
        top = view.ranked[0]
        place = _capital(view.mention(top.function.file, top.line))
        yield f"{place} takes the most time ({view.share(top)})."


def _selection(view: View) -> Iterator[str]:
    """Say which part of the program this is, if most of the time is in another."""
    profile = view.profile
    chosen = [function for function in profile.functions if function.is_chosen]
    if not profile.run or not profile.loop or not chosen:
        return
    share = profile.loop.outside_s / view.span_s
    if share < 0.5 or profile.loop.outside_s < 0.01:
        return
    first, *others = chosen
    part = f"{clean(first.name)} ({view.exact_place(first.file, first.first_line)})"
    verb = "was"
    if others:
        part += f" and {counted(len(others), 'other function')}"
        verb = "were"
    yield f"{percent(min(share, 1))} of the time is outside profiled code. Only {part} {verb} selected."


def _out_of_memory(view: View) -> Iterator[str]:
    failure = view.profile.out_of_memory
    if not failure:
        return
    where = "code that is not profiled"
    if failure.place:
        where = view.mention(failure.place.file, failure.place.line)
    rank = "" if failure.rank is None else f" on rank {failure.rank}"
    yield f"Out of GPU memory{rank} at {where}, asking for {size(failure.requested_bytes)}."
    holders = [
        f"{view.mention(at.file, at.line)} ({size(held)})"
        for at, held in failure.holders[:4]
    ]
    if holders:
        yield f"The memory is held by {', '.join(holders)}."


def _ranks(view: View) -> Iterator[str]:
    profile = view.profile
    if profile.stragglers:
        late = profile.stragglers[0]
        where = view.mention(late.file, late.line)
        yield f"The other ranks wait for rank {late.rank}, which takes {duration(late.seconds)} longer at {where}."
    ranks = [rank for rank in profile.ranks if rank.transfer_s is not None]
    if not ranks:
        return
    waiting_s = mean(rank.peer_wait_s or 0 for rank in ranks)
    last = min(ranks, key=lambda rank: rank.peer_wait_s or 0)
    text = f"Collectives spend {duration(last.transfer_s)} in transfer and {duration(waiting_s)} waiting for peers"
    if waiting_s > 0.05 * view.span_s:
        text += f"; rank {last.rank} waits least, so it arrives last"
    yield f"{text}."


def sentences(view: View) -> list[str]:
    selection = list(_selection(view))
    found = [
        *_out_of_memory(view),
        verdict_sentence(view),
        *_limit(view),
        *_ranks(view),
        *selection,
    ]
    # Without a GPU, shares are of the selected code, so its top line would pass for the
    # program's.
    if not view.profile.stragglers and (view.has_gpu or not selection):
        found += _hotspot(view)
    if view.profile.gpu_mode == "sync":
        found.append(
            "The GPU was synchronized after every line, which destroys overlap: the real run is faster."
        )
    return found


# Advice


def _range(least: str, most: str) -> str:
    """Join two amounts, and name their unit once if it is the same."""
    if least == most:
        return most
    unit = least.lstrip("0123456789.")
    if most.endswith(unit):
        least = least.removesuffix(unit)
    return f"{least}-{most}"


def saving_text(view: View, item: Advice) -> str:
    times = _range(view.time(item.least_s), view.time(item.most_s))
    least_share = min(item.least_s / view.span_s, 1)
    most_share = min(item.most_s / view.span_s, 1)
    shares = _range(f"{least_share:.0%}", f"{most_share:.0%}")
    return f"{times}{view.unit} ({shares})"


def caveats(items: list[Advice], position: int) -> str:
    item = items[position]
    text = " It changes rounding." if item.alters_results else ""
    earlier_groups = [other.group for other in items[:position]]
    if item.group and item.group in earlier_groups:
        text += f" An alternative to {earlier_groups.index(item.group) + 1}: the savings do not add up."
    return text


def no_advice(view: View) -> str | None:
    if not view.budget or view.profile.advice:
        return None
    limit = "the parts above"
    if view.profile.verdict == "gpu-bound":
        limit = "its own GPU work"
        heavy = [
            each
            for each in view.ranked
            if each.amount("loop_gpu_s") > 0.05 * view.span_s
        ]
        if heavy:
            limit += f", most of all at {view.mention(heavy[0].function.file, heavy[0].line)}"
    return f"No change that syncprof knows is worth 2%: {_a_step(view)} is limited by {limit}."


def sync_outlook(view: View, sync: Sync) -> str | None:
    """Say where the wait would go if the sync were removed."""
    moved = sync.moves_to
    if moved is None or view.waited(sync) < WORTH_IT * view.span_s:
        return None
    name = (
        view.mention(moved.file, moved.line, sync.file)
        if moved.file
        else "the launch queue"
    )
    how = "only" if moved.seconds > 0.8 * sync.blocked_s else "partly"
    return f"without it, the wait would {how} move to {name}"
