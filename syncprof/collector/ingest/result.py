"""Puts a recording's profile together from its totals and from what the program has told."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import msgspec

from syncprof.advice import advise
from syncprof.analysis.build.builder import Builder
from syncprof.analysis.build.excerpt import excerpt
from syncprof.analysis.build.kept_source import Keep, trim_source
from syncprof.collector.ingest.catalog import Catalog
from syncprof.collector.ingest.program_facts import ProgramFacts
from syncprof.collector.ingest.segments import GpuSegments
from syncprof.collector.ingest.session_state import FOREVER, SessionState
from syncprof.ipc.settings import SessionSettings
from syncprof.model.stacks import Location, Stacks
from syncprof.model.timeline import Ints, Timeline
from syncprof.profile import (
    Compile,
    Function,
    GraphBreak,
    Line,
    Loader,
    Notice,
    OutOfMemory,
    Place,
    Profile,
    Run,
)


class Origin(NamedTuple):
    """Where and when a profile is made."""

    time: str = ""
    host: str = ""
    script: str = ""
    commit: str = ""


class ResultInputs(NamedTuple):
    session: SessionState
    catalog: Catalog
    facts: ProgramFacts
    segments: GpuSegments
    nodes: Ints


class Result(NamedTuple):
    profile: Profile
    timelines: list[Timeline]
    stacks: Stacks
    matched: set[str] = set()
    started: dict[int, str] = {}


def _add_memory(
    profile: Profile, lines: dict[Location, Line], catalog: Catalog, facts: ProgramFacts
) -> None:
    assert facts.memory
    *tables, out_of_memory = facts.memory
    kept, peaks = Counter[Location](), Counter[Location]()
    for into, table in zip((kept, peaks), tables):
        for place, size in (
            item for item in table.items() if item[0][0] in catalog.scopes
        ):
            into[catalog.location(*place)] = max(into[catalog.location(*place)], size)
    for location, line in lines.items():
        line.allocated_bytes, line.peak_bytes = kept[location], peaks[location]

    def named(place: tuple[int, int] | None) -> Place:
        location = place and catalog.location(*place)
        return Place(location.scope.file, location.line) if location else Place("", 0)

    if out_of_memory:
        where, requested, holders = out_of_memory
        profile.out_of_memory = OutOfMemory(
            where and named(where),
            requested,
            [(named(at), size) for at, size in holders],
        )


def _add_compiles(profile: Profile, facts: ProgramFacts) -> None:
    compiles: dict[tuple[str, int], Compile] = {}
    for file, line, reason, seconds, _ in facts.compiles:
        entry = compiles.setdefault(
            (file, line), Compile(file, line, 0, "first call", 0.0)
        )
        entry.count, entry.seconds, entry.reason = (
            entry.count + 1,
            entry.seconds + seconds,
            reason or entry.reason,
        )
    profile.compiles = sorted(compiles.values(), key=lambda entry: -entry.seconds)
    profile.graph_breaks = [
        GraphBreak(file, line, count, reason)
        for (file, line, reason), count in Counter(facts.graph_breaks).most_common()
    ]


def _outermost(catalog: Catalog, stack: int) -> int:
    while catalog.stacks.parents[stack]:
        stack = catalog.stacks.parents[stack]
    return stack


def _notices(
    recording: SessionState,
    profile: Profile,
    catalog: Catalog,
    facts: ProgramFacts,
    segments: GpuSegments,
) -> dict[str, str]:
    notices = {}
    settings = recording.settings
    if (
        recording.first_step is None
        and not settings.is_suspended
        and settings.has_window
    ):
        notices["window-missed"] = (
            f"the program ended after {settings.steps_seen} steps, before the window began; "
            "lower --skip, or call syncprof.step() at the end of each step"
        )
    if segments.dropped_ns:
        notices["records-dropped"] = (
            f"the collector fell behind, and {segments.dropped_ns / 1e9:.1f} s of the timeline were dropped; "
            "hits and host time are exact, and GPU figures are scaled"
        )
    elif segments.cupti.dropped:
        notices["records-dropped"] = (
            f"CUPTI dropped {segments.cupti.dropped:,} records, so some work and waits are missing"
        )
    if catalog.inductor.has_unplaced or catalog.has_unknown_wrapper:
        notices["compiled-lines-unknown"] = (
            "some compiled kernels stay on their region, since their lines are not known: the code was compiled "
            "before recording began, its cache is from other source text, or this torch does not tell"
        )
    if facts.unmeasured_device:
        notices["gpu-unmeasured"] = (
            f"the model is on an {facts.unmeasured_device} device, whose work is not measured; "
            "a line that waits for it gets all of that time"
        )
    if profile.gpu_busy_s and facts.environment.get(
        "CUDA_LAUNCH_BLOCKING", "0"
    ).strip() not in ("", "0"):
        notices["launch-blocking"] = (
            "CUDA_LAUNCH_BLOCKING makes each launch wait for its kernel, so the CPU and GPU never overlap; "
            "unset it to profile the job as it really runs"
        )
    if segments.was_raced:
        notices["stream-shared"] = (
            "threads launch on one stream at once, so events may mix up their work"
        )
    shown = {function.file.partition(" (version ")[0] for function in profile.functions}
    if changed := sorted(catalog.texts.changed & shown):
        notices["source-changed"] = (
            f"{', '.join(changed[:3])} changed during the run; each line has the text that ran, or none"
        )
    return notices


def _run_of(settings: SessionSettings, facts: ProgramFacts) -> Run:
    run_id = facts.rank.run_id or settings.run_id
    return Run(run_id, settings.started, settings.ending, "")


def _trim_source(profile: Profile, settings: SessionSettings, catalog: Catalog) -> None:
    selected = {scope[:3] for scope in catalog.selected_whole}

    def policy(function: Function) -> Keep:
        if (function.file, function.name, function.first_line) in selected:
            return Keep.ALL
        # Under `syncprof run`, a script's lines before its block have been recorded too.
        is_block_alone = settings.owner or function.name != "<module>"
        return (
            Keep.WHAT_RAN
            if function.is_chosen and is_block_alone
            else Keep.WHAT_MATTERS
        )

    trim_source(profile, policy)


def build_result(inputs: ResultInputs, origin: Origin, cut_short: str) -> Result:
    recording, catalog, facts, segments, nodes = inputs
    settings = recording.settings
    counters, calls = recording.counters(nodes)
    context = recording.context(counters, calls)
    builder = Builder(recording.totals, counters, context)
    profile = builder.build()
    profile.run = msgspec.structs.replace(_run_of(settings, facts), saved=origin.time)
    profile.has_subgroups = facts.has_subgroups
    if profile.gpu_mode == "off" and (
        segments.cuda_since != FOREVER or facts.unmeasured_device
    ):
        profile.verdict = None
    profile.excerpt = excerpt(
        recording.timelines, catalog.stacks, profile, context.hidden, context.first_step
    )
    if facts.memory and settings.tracks_memory:
        _add_memory(profile, builder.lines, catalog, facts)
    profile.loaders = [Loader(*loader) for loader in sorted(facts.loaders)]
    profile.environment, profile.cells = dict(facts.environment), dict(facts.cells)
    profile.environment |= {
        k: v for k, v in origin._asdict().items() if v and k in ("script", "commit")
    }
    if segments.backend_names:
        profile.environment["gpu source"] = ", ".join(sorted(segments.backend_names))
    if facts.rank.world_size > 1:
        profile.rank, profile.world_size, profile.host = (
            facts.rank.rank,
            facts.rank.world_size,
            origin.host,
        )
    elif settings.names_host:
        profile.host = origin.host
    _add_compiles(profile, facts)
    builder.observed.loaders, builder.observed.optimizers = (
        {k: (v.file, v.line) for k, v in facts.loaders.items()},
        list(facts.optimizers),
    )
    advise(profile, builder.observed)
    notices = (
        _notices(recording, profile, catalog, facts, segments) | recording.warnings
    )
    if any(
        time and _outermost(catalog, stack) in counters.detached
        for stack, time in builder.figures.gpu.items()
    ):
        notices["too-many-paths"] = (
            "some functions are reached in too many ways, so not all their callers include their GPU figures"
        )
    if cut_short:
        notices["incomplete"] = cut_short
    profile.warnings += [Notice(code, message) for code, message in notices.items()]
    _trim_source(profile, settings, catalog)
    return Result(
        profile,
        recording.timelines,
        catalog.stacks,
        set(facts.matched_patterns),
        dict(facts.started_children),
    )
