"""What a gate says of the syncs that it found."""

from __future__ import annotations

from syncprof.analysis.gates import blind_spot, gated_syncs
from syncprof.model.text import clean
from syncprof.profile import Profile, Sync
from syncprof.reports.view import View


def describe(profile: Profile, rates: list[tuple[Sync, float]], unit: str) -> str:
    view = View(profile)
    lines = []
    for sync, count in rates:
        statement = view.at.get((sync.file, sync.line))
        source = f"  {statement.text[:120]}" if statement else ""
        lines.append(
            f"  {view.place(sync.file, sync.line)}: {count:g} {clean(sync.kind)}{unit}{source}"
        )
        lines += [
            f"      {note}"
            for note in (view.library_site(sync), clean(sync.fix or ""))
            if note
        ]
    return "\n".join(lines)


def gate_failure(profile: Profile) -> str:
    """Return why a no_syncs() block fails, if it does."""
    if profile.blocked_s is None:
        return "no_syncs() measured no GPU, so it cannot vouch for this block"
    found = gated_syncs(profile)
    if found:
        return f"the block waits for the GPU:\n{describe(profile, [(sync, sync.count) for sync in found], '')}"
    reason = blind_spot(profile)
    return f"no_syncs() cannot vouch for this block: {reason}" if reason else ""
