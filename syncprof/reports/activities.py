"""The table of a job's activities, and a profile that is narrowed to one of them."""

from __future__ import annotations

from collections import defaultdict

from msgspec.structs import replace

from syncprof.errors import SyncprofError
from syncprof.model.text import DASH, clean, duration, percent
from syncprof.profile import (
    Activity,
    ActivityLine,
    Function,
    Line,
    Loop,
    Period,
    Profile,
    Share,
    Sync,
)
from syncprof.reports.headline import bottleneck_name, title_of
from syncprof.reports.tables import Table, table_of
from syncprof.reports.view import MIN_SHARE, View


def _row(view: View, activity: Activity, *, with_tail: bool) -> list[str]:
    is_idle = activity.kind == "idle"
    tail = [activity.p95_s, activity.p99_s] if with_tail else [None, None]
    top = activity.lines[0] if activity.lines else None
    return [
        DASH if is_idle else percent(min(activity.seconds / view.span_s, 1)),
        duration(activity.seconds),
        f"{activity.count:,}",
        *map(duration, (activity.median_s, *tail)),
        title_of(activity),
        bottleneck_name(activity.verdict)
        if activity.budget and activity.verdict
        else DASH,
        view.place(top.file, top.line) if top else DASH,
    ]


def activities(view: View, *, details: bool) -> Table:
    """A job that does one thing has this table only among the details."""
    chosen = view.profile.activities if view.main else []
    if not details:
        chosen = [each for each in chosen if each.seconds >= MIN_SHARE * view.span_s]
        chosen = [] if view.steps else chosen
    rows = [_row(view, activity, with_tail=details) for activity in chosen]
    figures = ["Share", "Total", "Count", "Median", "p95", "p99"]
    return table_of("Activities", figures, ["Activity", "Bottleneck", "Top line"], rows)


def _chosen(profile: Profile, name: str) -> Activity:
    working = [
        each for each in profile.activities if each.kind != "idle" and each.seconds
    ]
    for activity in working:
        if name.strip().lower() in (
            activity.kind,
            title_of(activity),
            activity.name.lower(),
        ):
            return activity
    if not working:
        raise SyncprofError(
            "this profile has no activities, so it cannot be narrowed to one"
        )
    kinds = ", ".join(clean(activity.kind) for activity in working)
    raise SyncprofError(
        f"--activity must be one of this profile's: {kinds}; not {name!r}"
    )


def _functions(profile: Profile, activity: Activity) -> list[Function]:
    own = {(line.file, line.line): line for line in activity.lines}
    waited: dict[tuple[str, int], float] = defaultdict(float)
    for sync in activity.syncs:
        waited[sync.file, sync.line] += sync.blocked_s

    def narrowed_line(file: str, line: Line) -> Line:
        # Two functions can share a line, and only one may have its time.
        figures = own.pop((file, line.line), ActivityLine(file, line.line, 0, 0, 0))
        return replace(
            line,
            critical_s=figures.critical_s,
            loop_s=figures.critical_s,
            loop_cpu_s=figures.cpu_s,
            loop_gpu_s=None if line.loop_gpu_s is None else figures.gpu_s,
            loop_wall_s=figures.cpu_s + waited.pop((file, line.line), 0),
            beside_s=None,
            ceiling_s=None,
            rate=None,
        )

    return [
        replace(
            function,
            lines=[narrowed_line(function.file, line) for line in function.lines],
        )
        for function in profile.functions
    ]


def _syncs(syncs: list[Sync], activity: Activity) -> list[Sync]:
    own = {(sync.file, sync.line, sync.kind): sync for sync in activity.syncs}
    found = []
    for sync in syncs:
        here = own.pop((sync.file, sync.line, sync.kind), None)
        if not here:
            continue
        # What it waited for and would save is known only for all activities together.
        is_only_here = here.count >= (sync.loop_count or 0)
        found.append(
            replace(
                sync,
                per_step=float(f"{here.count / max(activity.count, 1):.3g}"),
                loop_count=here.count,
                loop_blocked_s=here.blocked_s,
                loop_saving_s=sync.loop_saving_s if is_only_here else None,
                loop_waited_on=sync.loop_waited_on
                if is_only_here
                else _causes(sync, activity, here.blocked_s),
            )
        )
    return found


def _causes(sync: Sync, activity: Activity, blocked_s: float) -> list[Share]:
    """Divide a wait among the activity's lines that the sync was seen to wait for."""
    awaited = {(share.file, share.line) for share in sync.loop_waited_on}
    lines = [
        line
        for line in activity.lines
        if line.gpu_s and (line.file, line.line) in awaited
    ]
    total_s = sum(line.gpu_s or 0 for line in lines)
    return [
        Share(line.file, line.line, blocked_s * (line.gpu_s or 0) / total_s)
        for line in lines
    ]


def narrowed(profile: Profile, name: str | None) -> Profile:
    """Return the profile with one activity for its loop.

    `name` may also be its kind.
    """
    if name is None:
        return profile
    activity = _chosen(profile, name)
    loop = Loop(
        seconds=activity.seconds,
        steps=activity.count,
        set_up=Period(0),
        tail=Period(0),
        outside_s=max(
            activity.seconds - sum(line.critical_s for line in activity.lines), 0
        ),
        overhead_s=0,
    )
    return replace(
        profile,
        narrowed_to=activity.kind,
        activities=[replace(activity, along_run=[])],
        loop=loop,
        verdict=activity.verdict,
        budget=activity.budget,
        functions=_functions(profile, activity),
        syncs=_syncs(profile.syncs, activity),
        outside_syncs=_syncs(profile.outside_syncs, activity),
        # These are known only for the whole loop.
        evidence=None,
        advice=[],
        kernels=[],
        modules=[],
        stacks=[],
        steps=[],
        slow_steps=[],
        excerpt=None,
        slowest_excerpt=None,
    )
