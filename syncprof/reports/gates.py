"""Which syncs count against `syncprof check` and `no_syncs()`."""

from __future__ import annotations

from syncprof.profile import Profile, Sync
from syncprof.reports.view import View, clean

NOT_THE_PROGRAMS = {"full-queue", "deliberate"}


def gated_syncs(profile: Profile) -> list[Sync]:
    return [sync for sync in profile.syncs if not sync.allowed and sync.kind not in NOT_THE_PROGRAMS]


def rate(profile: Profile, sync: Sync) -> float:
    """Syncs a step. A run without steps is one step."""
    return sync.count / max(profile.step_count, 1) if sync.per_step is None else sync.per_step


def describe(profile: Profile, rates: list[tuple[Sync, float]], unit: str) -> str:
    view, lines = View(profile), []
    for sync, count in rates:
        statement = view.at.get((sync.file, sync.line))
        source = f"  {statement.text[:120]}" if statement else ""
        lines.append(f"  {view.place(sync.file, sync.line)}: {count:g} {clean(sync.kind)}{unit}{source}")
        lines += [f"      {note}" for note in (view.library_site(sync), clean(sync.fix or "")) if note]
    return "\n".join(lines)
