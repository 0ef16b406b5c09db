"""The answer in words, for every format. Each sentence is about the loop, and follows from the profile's figures."""

from __future__ import annotations

from statistics import mean, median

from syncprof.analysis.verdict import HOST_KEYS, WORTH_IT
from syncprof.model.text import clean, counted, duration, percent, size
from syncprof.profile import Advice, Period, Sync
from syncprof.reports.view import View

_NAMES = {"gpu-bound": "GPU-bound"}
_IDLE_BECAUSE = {
    "gc": "Python collects garbage",
    "compile": "GPU code is compiled or loaded",
    "checkpoint": "checkpoints are saved or loaded",
    "launch": "the host launches small kernels as fast as it can",
    "host": "the host does other work",
    "input": "batches are loaded",
}
_COUNTED_BY = {
    "trainer": "the trainer",
    "explicit": "syncprof.step()",
    "optimizer": "optimizer.step()",
    "backward": "calls of backward()",
}


def _capital(text: str) -> str:
    return "L" + text[1:] if text.startswith("line ") else text


def verdict_sentence(view: View) -> str:
    profile, budget = view.profile, view.budget
    if profile.verdict == "cpu-only":
        if any(n.code == "children-unseen" for n in profile.warnings) or any(
            c.gpu_busy_s for c in profile.children
        ):
            return f"This process did no GPU work in {duration(profile.wall_s)}."
        return f"CPU only: no GPU work in {duration(profile.wall_s)}."
    if not budget:
        if profile.verdict:
            return f"{clean(profile.verdict)}: {duration(profile.wall_s)} recorded."
        if not profile.wall_s:
            return "Nothing was recorded."
        if view.has_gpu:
            return f"No verdict: CUDA was called, but no kernel is on record in {duration(profile.wall_s)}."
        return f"Host time only: the GPU was not measured in these {duration(profile.wall_s)}."
    name = _NAMES.get(profile.verdict or "", clean(profile.verdict or "").capitalize())
    # Event brackets cannot see kernels that end before their line does.
    floor = (
        "at least "
        if profile.gpu_mode in ("events", "sync") and profile.verdict != "gpu-bound"
        else ""
    )
    whole = (
        f"a step takes {view.time(view.span_s)}"
        if view.steps
        else f"the loop takes {duration(view.span_s)}"
    )
    return f"{name}: {whole}, and the GPU computes for {floor}{view.time(budget.get('compute', 0))} of it."


def budget_parts(view: View) -> list[tuple[str, float]]:
    """The shares that are worth showing, largest first after compute."""
    parts = [
        (clean(key), seconds / view.span_s) for key, seconds in view.budget.items()
    ]
    return sorted(
        (part for part in parts if part[1] >= 0.005 or part[0] == "compute"),
        key=lambda part: (part[0] != "compute", -part[1]),
    )


def limit_sentence(view: View) -> str | None:
    profile, budget = view.profile, view.budget
    key = (profile.verdict or "").removesuffix("-bound")
    key = max(HOST_KEYS, key=lambda key: budget.get(key, 0)) if key == "host" else key
    if key == "gpu" and profile.evidence and profile.evidence.full_queue >= 0.05:
        return f"The host stalls on a full launch queue for {view.time(profile.evidence.full_queue * view.span_s)}."
    if not budget.get(key):
        return None
    amount = view.time(budget[key])
    if key == "sync":
        return f"Without its syncs, {'a step' if view.steps else 'the loop'} would be about {amount} shorter."
    if key in ("transfer", "communication"):
        return f"For {amount}, the GPU only {'copies to or from the host' if key == 'transfer' else 'communicates'}."
    return f"For {amount}, it idles while {_IDLE_BECAUSE[key]}."


def _hotspot(view: View) -> list[str]:
    sync = max(view.profile.syncs, key=view.waited, default=None)
    statement = view.at.get((sync.file, sync.line)) if sync else None
    causes = view.causes(sync) if sync else []
    if (
        not sync
        or not statement
        or not causes
        or view.waited(sync) < 0.1 * view.total_s
    ):
        top = [s for s in view.ranked[:1] if s.weight_s >= 0.005 * view.total_s]
        return [
            f"{_capital(view.mention(s.function.file, s.line))} takes the most time ({view.share(s)})."
            for s in top
        ]
    file, line, _ = causes[0]
    waiter, is_own = (
        _capital(view.mention(sync.file, sync.line)),
        view.at.get((file, line)) is statement,
    )
    if (
        sync.site
        and sync.site.file not in ("", sync.file)
        and view.at.get((sync.site.file, sync.site.line))
    ):
        waiter = f"A sync in {view.place(sync.site.file, sync.site.line)}"
    cause = (
        "its own GPU work"
        if is_own
        else view.mention(file, line)
        if file
        else "work outside profiled code"
    )
    amount = view.time(view.waited(sync)) + view.unit
    if (
        statement is max(view.ranked, key=lambda other: other.measured_s, default=None)
        and not is_own
    ):
        sentences = [
            f"{waiter} looks like the hotspot ({view.time(statement.measured_s)}{view.unit}), but it waits for {cause}."
        ]
    else:
        sentences = [f"{waiter} waits {amount} for {cause}."]
    is_editable = (
        launcher := view.at.get((file, line))
    ) and not launcher.function.is_followed
    cheaper, saving = (
        cause if is_editable and not is_own else "that work",
        view.saving(sync),
    )
    if sync.kind == "full-queue":
        sentences.append(
            f"The launch queue is full, so there is no sync to remove: make {cheaper} cheaper."
        )
    elif (
        saving is not None
        and saving < 0.1 * view.span_s
        and view.profile.verdict == "gpu-bound"
    ):
        gain = (
            "next to nothing"
            if saving < 0.005 * view.span_s
            else f"only about {view.time(saving)}{view.unit}"
        )
        sentences.append(
            f"Removing that sync would save {gain}: make {cheaper} cheaper instead."
        )
    return sentences


def _selection(view: View) -> list[str]:
    """Says which part of the program this is, if most of the time is in another."""
    profile = view.profile
    chosen = [function for function in profile.functions if function.is_chosen]
    if not profile.run or not profile.loop or not chosen:
        return []
    share = profile.loop.outside_s / view.span_s
    if share < 0.5 or profile.loop.outside_s < 0.01:
        return []
    first = chosen[0]
    part = f"{clean(first.name)} ({view.exact_place(first.file, first.first_line)})"
    verb = "was"
    if len(chosen) > 1:
        part += f" and {counted(len(chosen) - 1, 'other function')}"
        verb = "were"
    return [
        f"{percent(min(share, 1))} of the time is outside profiled code. Only {part} {verb} selected."
    ]


def sentences(view: View) -> list[str]:
    profile, found = view.profile, []
    if oom := profile.out_of_memory:
        where = (
            view.mention(oom.place.file, oom.place.line)
            if oom.place
            else "code that is not profiled"
        )
        holders = ", ".join(
            f"{view.mention(at.file, at.line)} ({size(held)})"
            for at, held in oom.holders[:4]
        )
        rank = "" if oom.rank is None else f" on rank {oom.rank}"
        found.append(
            f"Out of GPU memory{rank} at {where}, asking for {size(oom.requested_bytes)}."
        )
        found += [f"The memory is held by {holders}."] if holders else []
    found += filter(None, (verdict_sentence(view), limit_sentence(view)))
    for straggler in profile.stragglers[:1]:
        where, excess = (
            view.mention(straggler.file, straggler.line),
            duration(straggler.seconds),
        )
        found.append(
            f"The other ranks wait for rank {straggler.rank}, which takes {excess} longer at {where}."
        )
    if split := [rank for rank in profile.ranks if rank.transfer_s is not None]:
        waiting, last = (
            mean(rank.peer_wait_s or 0 for rank in split),
            min(split, key=lambda rank: rank.peer_wait_s or 0),
        )
        found.append(
            f"Collectives spend {duration(last.transfer_s)} in transfer and {duration(waiting)} waiting for peers"
            + (
                f"; rank {last.rank} waits least, so it arrives last."
                if waiting > 0.05 * view.span_s
                else "."
            )
        )
    selection = _selection(view)
    found += selection
    # Without a GPU, shares are of the selected code, so its top line would pass for the program's.
    if not profile.stragglers and (view.has_gpu or not selection):
        found += _hotspot(view)
    if profile.gpu_mode == "sync":
        found.append(
            "The GPU was synchronized after every line, which destroys overlap: the real run is faster."
        )
    return found


def advice(view: View) -> list[Advice]:
    """A profile from before advice was saved still tells what its syncs and its heaviest lines would save."""
    if view.profile.loop or view.profile.advice:
        return view.profile.advice
    found = [
        Advice(
            "sync",
            s.file,
            s.line,
            "",
            f"A {s.kind} sync.",
            s.fix or "Remove it.",
            s.saving_s,
            s.saving_s,
        )
        for s in view.profile.syncs
        if s.saving_s and s.per_step != 0 and not s.allowed
    ]
    for s in view.ranked:
        if saving := s.total("halved_saving_s"):
            found.append(
                Advice(
                    "kernels",
                    s.function.file,
                    s.line,
                    s.text,
                    "",
                    "Make its GPU work twice as fast.",
                    saving,
                    saving,
                )
            )
    return sorted(
        (item for item in found if item.most_s >= WORTH_IT * view.span_s),
        key=lambda item: -item.most_s,
    )


def saving_text(view: View, item: Advice) -> str:
    def spanned(least: str, most: str, unit: str) -> str:
        return (
            most
            if least == most
            else f"{least.removesuffix(unit) if most.endswith(unit) else least}-{most}"
        )

    times, shares = (
        [show(seconds) for seconds in (item.least_s, item.most_s)]
        for show in (view.time, lambda s: f"{min(s / view.span_s, 1):.0%}")
    )
    return (
        f"{spanned(times[0], times[1], times[0].lstrip('0123456789.'))}{view.unit} "
        f"({spanned(shares[0], shares[1], '%')})"
    )


def caveats(items: list[Advice], position: int) -> str:
    item = items[position]
    rival = next(
        (
            n
            for n, other in enumerate(items[:position], 1)
            if item.group and other.group == item.group
        ),
        None,
    )
    return " It changes rounding." * item.alters_results + (
        f" An alternative to {rival}: the savings do not add up." if rival else ""
    )


def no_advice(view: View) -> str | None:
    if not view.budget or advice(view):
        return None
    top = next(
        (s for s in view.ranked if s.amount("loop_gpu_s") > 0.05 * view.span_s), None
    )
    limit = (
        "its own GPU work" if view.profile.verdict == "gpu-bound" else "the parts above"
    )
    where = (
        f", most of all at {view.mention(top.function.file, top.line)}"
        if top and view.profile.verdict == "gpu-bound"
        else ""
    )
    return (
        "No change that syncprof knows is worth 2%: "
        f"{'a step' if view.steps else 'the loop'} is limited by {limit}{where}."
    )


def sync_outlook(view: View, sync: Sync) -> str | None:
    """Where the wait would go if the sync were removed."""
    if sync.moves_to is None or view.waited(sync) < WORTH_IT * view.span_s:
        return None
    next_waiter = sync.moves_to
    name = (
        view.mention(next_waiter.file, next_waiter.line, sync.file)
        if next_waiter.file
        else "the launch queue"
    )
    return f"without it, the wait would {'only' if next_waiter.seconds > 0.8 * sync.blocked_s else 'partly'} move to {name}"


def slow_step_notes(view: View, most: int = 2) -> list[str]:
    by_place: dict[tuple[str, int], list[tuple[int, float]]] = {}
    for step in sorted(view.profile.slow_steps, key=lambda step: -step.wall_s):
        by_place.setdefault((step.file, step.line), []).append(
            (step.index, step.wall_s)
        )
    notes = []
    for place, steps in sorted(
        by_place.items(), key=lambda item: -sum(wall for _, wall in item[1])
    )[:most]:
        *numbers, last = [str(index) for index, _ in sorted(steps)[:4]] + [
            f"{len(steps) - 4} more"
        ] * (len(steps) > 4)
        which = (
            f"Steps {', '.join(numbers)} and {last} took about"
            if numbers
            else f"Step {last} took"
        )
        statement = view.at.get(place)
        notes.append(
            (
                f"{which} {duration(median(wall for _, wall in steps))}: "
                f"{view.place(*place)}  {statement.text if statement else ''}"
            ).rstrip()
        )
    return notes


def running_ahead(view: View) -> str | None:
    slow = {step.index for step in view.profile.slow_steps}
    measured = [step for step in view.profile.steps if step.gpu_s and not step.warm_up]
    if len(measured) < 4 or slow or view.profile.verdict != "gpu-bound":
        return None
    gpu = median(step.gpu_s or 0 for step in measured)
    early = next(
        (n for n, step in enumerate(measured) if step.wall_s > 0.6 * gpu), len(measured)
    )
    if early < 2 or any(
        abs((step.gpu_s or 0) - gpu) >= 0.25 * gpu for step in measured[:early]
    ):
        return None
    if early == len(measured):
        return f"Steps look quick on the host because it runs ahead: each costs the GPU {duration(gpu)}."
    if not 0.8 * gpu < median(step.wall_s for step in measured[early:]) < 1.3 * gpu:
        return None
    return (
        f"Steps before {measured[early].index} look fast and later ones slow, yet each costs the GPU "
        f"{duration(gpu)}: the host ran ahead until it had to wait. The later steps are the true speed."
    )


def _period(view: View, name: str, period: Period) -> str:
    if period.seconds < max(0.05 * view.span_s, 0.01):
        return ""
    top, where = period.top, ""
    if top and top.seconds > 0.5 * period.seconds:
        statement = view.at.get((top.file, top.line))
        is_import = statement and statement.is_import
        text = statement.text.partition("#")[0].strip() if statement else ""
        imported = (
            f"import {text.split()[1]}" if text.startswith("from ") else text[:60]
        )
        where = (
            f", most of it {imported if is_import else view.place(top.file, top.line)}"
        )
    return f" {name} took {duration(period.seconds)}{where}."


def periods_note(view: View) -> str:
    profile, text = view.profile, ""
    if profile.step_count > 1 or view.steps:
        source = (
            "the trace's own marks"
            if profile.gpu_mode == "imported" and profile.step_source == "explicit"
            else None
        )
        source = (
            source
            or _COUNTED_BY.get(profile.step_source or "")
            or f"calls of {clean(profile.step_name or 'a function')}"
        )
        warm = profile.step_count - view.steps if view.steps else 0
        text = (
            f"{counted(profile.step_count, 'step')}, counted by {source}"
            + f"; {warm:,} of them warm-up" * bool(warm)
            + "."
        )
    if profile.loop:
        text += _period(view, "Set-up", profile.loop.set_up) + _period(
            view, "The tail", profile.loop.tail
        )
    return text.strip()


def utilisation_note(view: View) -> str | None:
    rate = view.profile.loop and view.profile.loop.rate
    if not rate or not rate.flops_per_s:
        return None
    if rate.of_arithmetic is None or rate.is_impossible:
        return (
            f"The loop reaches {rate.flops_per_s / 1e12:.3g} TFLOP/s"
            + ", above this GPU's peak, so the count is in doubt" * rate.is_impossible
            + "."
        )
    return (
        f"The loop reaches {rate.flops_per_s / 1e12:.3g} TFLOP/s, "
        f"{percent(rate.of_arithmetic)} of this GPU's peak at the precision used."
    )


def method_note(view: View) -> str:
    profile = view.profile
    parts = [f"{duration(profile.wall_s)} recorded"]
    if view.left_out_s >= 0.01:
        parts.append(
            f"{duration(view.left_out_s)} of it imports{' and set-up' * (view.left_out_s > view.imports_s)}, "
            "left out of the shares"
        )
    if profile.is_of_child:
        parts[0] += " in the child process that did the work"
    if profile.loop and view.budget and profile.loop.profiler_s >= 0.1 * view.span_s:
        parts.append(
            f"{percent(profile.loop.profiler_s / view.span_s)} of the loop is syncprof's own work"
        )
    if profile.ranks:
        parts.append(f"mean of {counted(len(profile.ranks), 'rank')}")
    if profile.gpu_mode == "imported":
        parts.append(f"imported trace, attributed to {clean(profile.attribution)}")
    elif view.has_gpu:
        parts.append(f"{clean(profile.gpu_mode)} mode")
    if view.has_gpu and (profile.gpu_coverage or 1) < 0.995:
        parts.append(
            f"GPU figures scaled from {percent(profile.gpu_coverage or 0)} of the run"
        )
    if profile.loop and any(line.backward_s for _, line in profile.all_lines()):
        parts.append(
            "backward is on its forward lines"
            + ", by sampled steps" * (profile.gpu_mode != "imported")
        )
    if view.has_gpu and "gpu" in profile.environment:
        parts.append(clean(profile.environment["gpu"]))
    return "; ".join(parts) + "."


def notes(view: View) -> list[str]:
    """What closes the answer."""
    outside, found = (
        view.profile.outside,
        [
            *slow_step_notes(view),
            running_ahead(view),
            utilisation_note(view),
            periods_note(view),
            method_note(view),
        ],
    )
    if (
        max(outside.gpu_s or 0, outside.blocked_s or 0)
        >= 0.05 * view.profile.wall_s
        > 0
    ):
        found.append(
            "Outside profiled code, in the whole run: "
            f"{duration(outside.gpu_s)} of GPU work, {duration(outside.blocked_s)} of waits."
        )
    if view.profile.run and view.profile.run.ending == "error":
        found.append("The program ended with an error.")
    if not view.profile.functions:
        found.append("No profiled line ran.")
    return [note for note in found if note]
