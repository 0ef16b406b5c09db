"""`syncprof check`: fail when a step has too many syncs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from syncprof.analysis.gates import blind_spot, gated_rate, gated_syncs, rate
from syncprof.cli.arguments import Parser, Start
from syncprof.cli.report import load_all
from syncprof.errors import SyncprofError
from syncprof.model.text import counted
from syncprof.profile import Profile
from syncprof.reports.gates import describe


def _explanations(profile: Profile, unit: str) -> Iterator[str]:
    syncs = gated_syncs(profile)
    rates = [(sync, rate(profile, sync)) for sync in syncs if rate(profile, sync)]
    if rates:
        yield describe(
            profile, rates, f"{unit} on the mean rank" if profile.ranks else unit
        )
    rare = sum(sync.loop_count or 0 for sync in syncs if sync.per_step == 0)
    if rare:
        yield f"Not counted: {counted(rare, 'sync')} only in slow steps, such as evaluations and checkpoints."
    outside = sum(sync.per_step or 0 for sync in profile.outside_syncs)
    if outside:
        yield f"Not counted: {counted(round(outside, 2), 'sync')} per step outside profiled code."


def _why_incomplete(profile: Profile) -> str | None:
    for rank in profile.ranks:
        if rank.gated_syncs is None:
            return f"it does not tell the syncs of rank {rank.rank}"
    return blind_spot(profile)


def check(path: str, limit: float) -> int:
    profile = load_all([path])
    total = gated_rate(profile)
    if total is None:
        raise SyncprofError(
            f"{path} has no GPU measurement, so its syncs cannot be checked"
        )
    if not profile.functions and not profile.syncs:
        raise SyncprofError(
            f"no profiled line ran in {path}, so its syncs cannot be checked"
        )
    whose = ""
    measured = [rank for rank in profile.ranks if rank.gated_syncs is not None]
    if measured:
        worst = max(measured, key=lambda rank: rank.gated_syncs or 0)
        total = worst.gated_syncs or 0
        whose = f" on rank {worst.rank}, the worst"
    has_failed = total > limit
    reason = _why_incomplete(profile)
    if reason and not has_failed:
        raise SyncprofError(
            f"{path} is incomplete, so its syncs cannot be checked: {reason}"
        )
    unit = " per step" if profile.step_count else " in the run"
    print(
        f"{'FAIL' if has_failed else 'OK'}: {counted(total, 'sync')}{unit}{whose}; the limit is {limit:g}."
    )
    for text in _explanations(profile, unit):
        print(text)
    return int(has_failed)


def prepare(arguments: list[str]) -> Start:
    parser = Parser(
        "check",
        "Exit 1 if a step has more syncs than allowed, and 2 if the GPU was not measured.",
    )
    parser.add_argument("profile", metavar="PROFILE")
    parser.add_argument(
        "--max-syncs",
        type=float,
        default=0,
        metavar="N",
        help="syncs allowed per step (default: 0)",
    )
    parsed = parser.parse_args(arguments)
    if not 0 <= parsed.max_syncs < math.inf:
        raise SyncprofError("--max-syncs must be a number of at least 0")
    return lambda: check(parsed.profile, parsed.max_syncs)
