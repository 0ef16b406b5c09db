"""`syncprof check`: fail when a step has too many syncs."""

from __future__ import annotations

import math

from syncprof.cli.arguments import Parser, Start
from syncprof.cli.report import load_all
from syncprof.errors import SyncprofError
from syncprof.reports.gates import describe, gated_syncs, rate
from syncprof.reports.view import counted

BLIND = {"syncs-unseen", "gpu-failed", "internal-error", "tracer-conflict", "window-missed"}


def check(path: str, limit: float) -> int:
    profile = load_all([path])
    if profile.blocked_s is None or profile.gpu_mode == "off" or profile.verdict == "cpu-only":
        raise SyncprofError(f"{path} has no GPU measurement, so its syncs cannot be checked")
    for notice in profile.warnings:
        if notice.code in BLIND:
            raise SyncprofError(f"{path} is incomplete, so its syncs cannot be checked: {notice.message}")
    if not profile.functions:
        raise SyncprofError(f"no profiled line ran in {path}, so its syncs cannot be checked")
    rates = [(sync, count) for sync in gated_syncs(profile) if (count := rate(profile, sync))]
    total, unit = round(sum(count for _, count in rates), 6), " a step" if profile.step_count else " in the run"
    print(f"{'FAIL' if total > limit else 'OK'}: {counted(total, 'sync')}{unit}; the limit is {limit:g}.")
    if rates:
        print(describe(profile, rates, unit))
    if outside := sum(sync.per_step or 0 for sync in profile.outside_syncs):
        print(f"Not counted: {counted(round(outside, 2), 'sync')} a step outside profiled code.")
    return int(total > limit)


def prepare(arguments: list[str]) -> Start:
    parser = Parser("check", "Exit 1 if a step has more syncs than allowed, and 2 if the GPU was not measured.")
    parser.add_argument("profile", metavar="PROFILE")
    parser.add_argument("--max-syncs", type=float, default=0, metavar="N", help="syncs allowed a step (default: 0)")
    parsed = parser.parse_args(arguments)
    if not 0 <= parsed.max_syncs < math.inf:
        raise SyncprofError("--max-syncs must be a number of at least 0")
    return lambda: check(parsed.profile, parsed.max_syncs)
