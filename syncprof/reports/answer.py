"""The answer in words, and the advice, for every format."""

from __future__ import annotations

from statistics import mean, median
from typing import NamedTuple

from syncprof.model.text import clean, counted, duration, percent, size
from syncprof.profile import Sync
from syncprof.reports.view import View

WORTH_IT = 0.02  # of the run


class Advice(NamedTuple):
    saving_s: float
    is_bound: bool  # "up to"
    text: str
    file: str = ""
    line: int = 0


def _capital(text: str) -> str:
    return "L" + text[1:] if text.startswith("line ") else text


def verdict_sentence(view: View) -> str:
    profile, evidence = view.profile, view.profile.evidence
    if profile.verdict == "cpu-only":
        return f"CPU only: no GPU work in {duration(profile.wall_s)}."
    if evidence is None:
        if profile.verdict:
            return f"{clean(profile.verdict)}: {duration(profile.wall_s)} recorded."
        return f"Host time only: the GPU was not measured in these {duration(profile.wall_s)}."
    # Event brackets cannot see kernels that end before their line does.
    floor = "at least " if profile.gpu_mode in ("events", "sync") and profile.verdict != "gpu-bound" else ""
    busy = f"the GPU was busy for {floor}{percent(evidence.busy)} of {duration(evidence.span_s)}"
    if profile.verdict == "gpu-bound":
        stalls = f", and the host stalled on a full launch queue for {percent(evidence.full_queue)}"
        return f"GPU-bound: {busy}{stalls if evidence.full_queue >= 0.05 else ''}."
    if profile.verdict == "communication-bound":
        computing = busy.replace("was busy", "computed")
        return f"Communication-bound: {computing}, and only communicated for {percent(evidence.communication)}."
    if profile.verdict == "input-bound":
        return f"Input-bound: {busy}, and idle under data loading for {percent(evidence.input_idle)}."
    if profile.verdict == "sync-bound":
        return f"Sync-bound: {busy}; without syncs the run would be {percent(evidence.sync_saving)} shorter."
    return f"Host-bound: {busy}; the host does not launch work fast enough."


def _hotspot(view: View) -> list[str]:
    sync = max(view.profile.syncs, key=lambda sync: sync.blocked_s, default=None)
    statement = view.at.get((sync.file, sync.line)) if sync else None
    causes = view.causes(sync) if sync else []
    if not sync or not statement or not causes or sync.blocked_s < 0.1 * view.total_s:
        top = view.ranked[:1]
        name = [view.mention(s.function.file, s.line) for s in top]
        return [f"{_capital(name[0])} takes the most time ({percent(s.own_s / view.total_s)})." for s in top]
    file, line, _ = causes[0]
    waiter, is_own = _capital(view.mention(sync.file, sync.line)), view.at.get((file, line)) is statement
    cause = (
        "the GPU, with no other line behind it"
        if is_own
        else view.mention(file, line)
        if file
        else "work outside profiled code"
    )
    if statement is max(view.ranked, key=lambda other: other.own_wall_s, default=None) and not is_own:
        seeming = percent(statement.own_wall_s / view.total_s)
        sentences = [f"{waiter} looks like the hotspot ({seeming}), but it waits for {cause}."]
    else:
        sentences = [f"{waiter} spends {percent(sync.blocked_s / view.total_s)} of the time waiting for {cause}."]
    cheaper = "that work" if is_own or not file else cause
    if sync.kind == "full-queue":
        sentences.append(f"The launch queue is full, so there is no sync to remove: make {cheaper} cheaper.")
    elif sync.saving_s is not None:
        share = sync.saving_s / view.span_s
        amount = "next to nothing" if share < 0.005 else f"about {percent(share)}"
        ending = f": make {cheaper} cheaper instead." if share < 0.1 and view.profile.verdict == "gpu-bound" else "."
        sentences.append(f"Removing that sync would save {amount}{ending}")
    return sentences


def sentences(view: View) -> list[str]:
    profile, found = view.profile, []
    if oom := profile.out_of_memory:
        where = view.mention(oom.place.file, oom.place.line) if oom.place else "code that is not profiled"
        holders = ", ".join(f"{view.mention(at.file, at.line)} ({size(held)})" for at, held in oom.holders[:4])
        found.append(f"Out of GPU memory at {where}, asking for {size(oom.requested_bytes)}.")
        found += [f"The memory is held by {holders}."] if holders else []
    found.append(verdict_sentence(view))
    for straggler in profile.stragglers[:1]:
        where, excess = view.mention(straggler.file, straggler.line), duration(straggler.seconds)
        found.append(f"The other ranks wait for rank {straggler.rank}, which takes {excess} longer at {where}.")
    if split := [rank for rank in profile.ranks if rank.transfer_s is not None]:
        waiting, last = (
            mean(rank.peer_wait_s or 0 for rank in split),
            min(split, key=lambda rank: rank.peer_wait_s or 0),
        )
        found.append(
            f"Collectives spend {duration(last.transfer_s)} in transfer and {duration(waiting)} waiting for peers"
            + (f"; rank {last.rank} waits least, so it arrives last." if waiting > 0.05 * view.span_s else ".")
        )
    found += _hotspot(view) if not profile.stragglers else []
    if profile.gpu_mode == "sync":
        found.append("The GPU was synchronized after every line, which destroys overlap: the real run is faster.")
    return found


def _loader_advice(view: View) -> str:
    loaders = view.profile.loaders
    workers = min((loader.num_workers for loader in loaders), default=None)
    if workers is None:
        return "Load data faster: more num_workers, or less work per sample."
    if workers == 0:
        return "The DataLoader has num_workers=0, so the GPU idles while it loads: raise num_workers."
    return f"The DataLoader cannot keep up with num_workers={workers}: raise it, or do less work per sample."


def _sync_advice(view: View, sync: Sync) -> str:
    fix = sync.fix or ""
    if sync.kind in ("upload", "pageable-copy") and any(loader.pin_memory is False for loader in view.profile.loaders):
        fix += " If it comes from the DataLoader, set pin_memory=True."
    return f"Remove the {clean(sync.kind)} sync. {clean(fix)}".strip()


def advice(view: View) -> list[Advice]:
    profile, evidence, found = view.profile, view.profile.evidence, []
    syncs = [sync for sync in (*profile.syncs, *profile.outside_syncs) if sync.saving_s and not sync.allowed]
    found += [Advice(s.saving_s or 0, False, _sync_advice(view, s), s.file, s.line) for s in syncs if s.per_step != 0]
    best = max((sync.saving_s or 0 for sync in syncs), default=0)
    if len(syncs) > 1 and (profile.saving_all_s or 0) > 1.3 * best + WORTH_IT * view.span_s:
        found.append(
            Advice(profile.saving_all_s or 0, False, "Remove all the syncs together: each one hides the next.")
        )
    for statement in view.ranked:
        place = statement.function.file, statement.line
        is_compute = statement.amount("self_communication_s") < statement.amount("self_gpu_s") / 2
        if is_compute and (saving := statement.total("halved_saving_s")):
            kernel = "".join(f" (mostly {clean(name)})" for name, *_ in statement.kernels[:1])
            found.append(Advice(saving, False, f"Make its GPU work{kernel} twice as fast.", *place))
        starving = statement.amount("starving_s") - statement.amount("blocked_s")
        if profile.verdict == "host-bound" and starving >= 0.1 * view.span_s:
            text = "The GPU idles during this line: do less on the host, or try torch.compile or CUDA graphs."
            found.append(Advice(starving, True, text, *place))
    if evidence and evidence.input_idle >= 0.05:
        top = max(view.ranked, key=lambda statement: statement.amount("starving_s"), default=None)
        place = (top.function.file, top.line) if top and profile.verdict == "input-bound" else ("", 0)
        found.append(Advice(evidence.input_idle * view.span_s, True, _loader_advice(view), *place))
    if evidence and evidence.communication >= 0.1:
        text = "Overlap communication with compute, and even out the ranks."
        text += "" if profile.ranks else " Merge their profiles to see which one is late."
        found.append(Advice(evidence.communication * view.span_s, True, text))
    return sorted((item for item in found if item.saving_s >= WORTH_IT * view.span_s), reverse=True)


def saving_text(view: View, item: Advice) -> str:
    return f"{'up to ' * item.is_bound}{duration(item.saving_s)} ({percent(min(item.saving_s / view.span_s, 1))})"


def sync_outlook(view: View, sync: Sync) -> str | None:
    """Where the wait would go if the sync were removed."""
    if sync.moves_to is None or sync.blocked_s < WORTH_IT * view.span_s:
        return None
    heir = sync.moves_to
    name = view.mention(heir.file, heir.line, sync.file) if heir.file else "the launch queue"
    return f"without it, the wait would {'only' if heir.seconds > 0.8 * sync.blocked_s else 'partly'} move to {name}"


def step_notes(view: View) -> list[str]:
    steps, notes = view.profile.steps, []
    warm, steady = [step for step in steps if step.warm_up], [step for step in steps if not step.warm_up]
    if warm and steady and sum(step.wall_s for step in warm) > 2 * len(warm) * median(s.wall_s for s in steady):
        total, after = duration(sum(step.wall_s for step in warm)), warm[-1].index + 1
        notes.append(f"Set-up and warm-up took {counted(len(warm), 'step')} ({total}); --skip {after} leaves that out.")
    measured = [step for step in steady if step.gpu_s]
    if len(measured) >= 4:
        gpu = median(step.gpu_s or 0 for step in measured)
        early = next((n for n, step in enumerate(measured) if step.wall_s > 0.6 * gpu), len(measured))
        is_constant = all(abs((step.gpu_s or 0) - gpu) < 0.25 * gpu for step in measured[:early])
        if is_constant and early == len(measured):
            notes.append(f"Steps look quick because the host runs ahead: each costs the GPU {duration(gpu)}.")
        elif is_constant and early:
            notes.append(
                f"Steps before {measured[early].index} look fast and later ones slow, yet each costs the GPU "
                f"{duration(gpu)}: the host ran ahead until it had to wait. The later steps are the true speed."
            )
    return notes


def method_note(view: View) -> str:
    profile = view.profile
    parts = [f"{duration(profile.wall_s)} recorded"]
    if (left_out := view.imports_s + view.set_up_s) >= 0.01:
        parts.append(f"{duration(left_out)} of it imports{' and set-up' * bool(view.set_up_s)}, left out of the shares")
    if profile.step_count > 1:
        parts.append(f"{counted(profile.step_count, 'step')} of {duration(profile.step_s)}")
    if profile.ranks:
        parts.append(f"mean of {counted(len(profile.ranks), 'rank')}")
    if profile.gpu_mode == "imported":
        parts.append(f"imported trace, attributed to {clean(profile.attribution)}")
    elif view.has_gpu:
        parts.append(f"{clean(profile.gpu_mode)} mode")
    if view.has_gpu and (profile.gpu_coverage or 1) < 0.995:
        parts.append(f"GPU figures scaled from {percent(profile.gpu_coverage or 0)} of the run")
    if view.has_gpu and "gpu" in profile.environment:
        parts.append(clean(profile.environment["gpu"]))
    return "; ".join(parts) + "."
