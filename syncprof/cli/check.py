"""`syncprof check`: fail when a step has too many syncs."""

from __future__ import annotations

import math

from syncprof.analysis.gates import blind_spot, gated_rate, gated_syncs, rate
from syncprof.cli.arguments import Parser, Start
from syncprof.cli.report import load_all
from syncprof.errors import SyncprofError
from syncprof.model.text import counted
from syncprof.reports.gates import describe


def check(path: str, limit: float) -> int:
    profile = load_all([path])
    total, whose = gated_rate(profile), ""
    if total is None:
        raise SyncprofError(
            f"{path} has no GPU measurement, so its syncs cannot be checked"
        )
    if not profile.functions and not profile.syncs:
        raise SyncprofError(
            f"no profiled line ran in {path}, so its syncs cannot be checked"
        )
    reason = blind_spot(profile)
    if measured := [rank for rank in profile.ranks if rank.gated_syncs is not None]:
        worst = max(measured, key=lambda rank: rank.gated_syncs or 0)
        total, whose = worst.gated_syncs or 0, f" on rank {worst.rank}, the worst"
    if unknown := next(
        (rank for rank in profile.ranks if rank.gated_syncs is None), None
    ):
        reason = f"it does not tell the syncs of rank {unknown.rank}"
    if reason and total <= limit:
        raise SyncprofError(
            f"{path} is incomplete, so its syncs cannot be checked: {reason}"
        )
    unit = " a step" if profile.step_count else " in the run"
    print(
        f"{'FAIL' if total > limit else 'OK'}: {counted(total, 'sync')}{unit}{whose}; the limit is {limit:g}."
    )
    if rates := [
        (sync, count) for sync in gated_syncs(profile) if (count := rate(profile, sync))
    ]:
        print(
            describe(profile, rates, unit + " on the mean rank" * bool(profile.ranks))
        )
    if rare := sum(
        sync.loop_count or 0 for sync in gated_syncs(profile) if sync.per_step == 0
    ):
        print(
            f"Not counted: {counted(rare, 'sync')} only in slow steps, such as evaluations and checkpoints."
        )
    if outside := sum(sync.per_step or 0 for sync in profile.outside_syncs):
        print(
            f"Not counted: {counted(round(outside, 2), 'sync')} a step outside profiled code."
        )
    return int(total > limit)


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
        help="syncs allowed a step (default: 0)",
    )
    parsed = parser.parse_args(arguments)
    if not 0 <= parsed.max_syncs < math.inf:
        raise SyncprofError("--max-syncs must be a number of at least 0")
    return lambda: check(parsed.profile, parsed.max_syncs)
