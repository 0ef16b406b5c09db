"""`syncprof diff`: compare two profiles."""

from __future__ import annotations

import glob
import math
import os
import sys
from collections.abc import Iterator

from rich.text import Text

from syncprof.analysis.gates import loss_in
from syncprof.analysis.runs import failure_of
from syncprof.cli.arguments import Parser, Start
from syncprof.cli.report import load_all
from syncprof.errors import SyncprofError
from syncprof.model.text import DASH, clean, duration, percent
from syncprof.options import DEFAULT_ENDING
from syncprof.profile import Profile
from syncprof.reports.diff import Comparison, Pair, compare, resolved_advice
from syncprof.reports.earlier_runs import earlier_runs
from syncprof.reports.sentences import saving_text
from syncprof.reports.tables import Table
from syncprof.reports.terminal import console_for, draw_table, wrapped, write
from syncprof.reports.view import View
from syncprof.runtime import console


def _row(pair: Pair, before: View, after: View) -> list[str]:
    statement = pair.after or pair.before
    assert statement
    if pair.before and pair.after:
        where = after.where(pair.after) + f" (was {pair.before.line})" * (
            pair.before.line != pair.after.line
        )
    else:
        where = (
            f"{after.where(statement)} (new)"
            if pair.after
            else f"{before.where(statement)} (gone)"
        )
    times = [
        duration(time) if side else DASH
        for side, time in zip((pair.before, pair.after), pair.own_s)
    ]
    waits = [
        f"{duration(pair.waited_s[0])} > {duration(pair.waited_s[1])}"
        if any(pair.waited_s)
        else ""
    ]
    return [*times, *waits * (before.has_gpu or after.has_gpu), where, statement.text]


def _lines(result: Comparison, before: View, after: View, width: int) -> Iterator[Text]:
    (old, new), unit = result.time_s, "A step" if result.per_step else "The run"
    change = f"{percent(abs(result.slowdown))} {'slower' if result.slowdown > 0 else 'faster'}"
    change = change if abs(result.slowdown) >= 0.01 else "no change"
    yield Text(
        f"{unit} took {duration(old)} before and {duration(new)} after: {change}.",
        "bold",
    )
    notes = []
    if result.moved_wait and result.moved_wait[0].before and result.moved_wait[1].after:
        source, next_waiter = result.moved_wait
        assert source.before and next_waiter.after
        how = "only moved" if result.slowdown > -0.05 else "partly moved"
        route = (
            f"from {before.where(source.before)} to {after.where(next_waiter.after)}"
        )
        notes.append(
            f"The wait {how}: {route} ({duration(next_waiter.wait_change_s)})."
        )
    if resolved := resolved_advice(before, after)[:5]:
        for item in resolved:
            where = f" at {before.place(item.file, item.line)}" if item.file else ""
            notes.append(
                f"Resolved: {clean(item.code)}{where}, predicted to save {saving_text(before, item)}."
            )
        notes.append(
            f"{'Gained' if old >= new else 'Lost'} in all: {duration(abs(old - new))}{' a step' * result.per_step}."
        )
    runs = [
        " at ".join(
            clean(view.profile.environment.get(key, ""))
            for key in ("script", "commit")
            if key in view.profile.environment
        )
        for view in (before, after)
    ]
    if all(runs) and runs[0] != runs[1]:
        notes.append(f"Before: {runs[0]}. After: {runs[1]}.")
    for what in ("verdict", "gpu_mode", "step_source"):
        first, second = (
            clean(getattr(view.profile, what) or "none") for view in (before, after)
        )
        if first != second:
            caveat = "" if what == "verdict" else ", so the two may not compare"
            notes.append(
                f"The {what.replace('_', ' ').replace('gpu', 'GPU')} changed from {first} to {second}{caveat}."
            )
    for note in notes:
        yield from wrapped(note, width)
    headers = [
        "Before",
        "After",
        *["Waited"] * (before.has_gpu or after.has_gpu),
        " Where",
        " Source",
    ]
    title = f"Lines that changed (adjusted time{' a step' * result.per_step})"
    yield from draw_table(
        Table(
            title,
            headers,
            [_row(pair, before, after) for pair in result.pairs[:15]],
            {},
        ),
        width,
    )


def _latest_two_runs() -> tuple[str, str]:
    """Of the program that was profiled last in this directory, under its default name."""
    profiles = glob.glob(f"*{DEFAULT_ENDING}")
    if not profiles:
        raise SyncprofError(
            f"there is no *{DEFAULT_ENDING} here; give the two profiles to compare"
        )
    latest = max(profiles, key=os.path.getmtime)
    earlier = earlier_runs(latest)
    if not earlier:
        raise SyncprofError(
            f"{latest} has no earlier run beside it; run it again, or give two profiles"
        )
    console.say(f"comparing {clean(earlier[0])} with {clean(latest)}")
    return earlier[0], latest


def _doubts(path: str, profile: Profile) -> Iterator[str]:
    failure = failure_of(profile)
    if failure:
        yield f"{clean(path)}: {failure}"
    for notice in profile.warnings:
        yield f"{clean(path)}: warning [{clean(notice.code)}]: {clean(notice.message)}"


def _judge(result: Comparison, views: dict[str, View], limit: float) -> int:
    """A run that crashed or lost records never passes."""
    is_slower = result.slowdown > limit
    for path, view in views.items():
        reason = failure_of(view.profile)
        if not reason and not is_slower:
            reason = loss_in(view.profile)
        if reason:
            raise SyncprofError(
                f"{path} is incomplete, so the gate cannot judge: {reason}"
            )
    print(
        f"\n{'FAIL' if is_slower else 'OK'}: {result.slowdown:+.1%}; the limit is +{limit * 100:g}%."
    )
    return int(is_slower)


def diff(paths: list[str], limit: float | None) -> int:
    before_path, after_path = paths or _latest_two_runs()
    before = View(load_all([before_path]))
    after = View(load_all([after_path]))
    views = {before_path: before, after_path: after}
    for path, view in views.items():
        if not view.timed:
            raise SyncprofError(
                f"no profiled line ran in {path}, so there is nothing to compare"
            )
    result = compare(before, after)
    terminal = console_for(sys.stdout)
    width = max(terminal.width, 60)
    lines = list(_lines(result, before, after, width))
    for path, view in views.items():
        for doubt in _doubts(path, view.profile):
            lines += wrapped(doubt, width, style="yellow")
    write(iter(lines), terminal)
    if limit is None:
        return 0
    if before.has_gpu and not after.has_gpu:
        raise SyncprofError(
            f"{after_path} has no GPU measurement and {before_path} has, so the gate cannot judge"
        )
    return _judge(result, views, limit)


def prepare(arguments: list[str]) -> Start:
    parser = Parser(
        "diff",
        "Compare two profiles per step.",
        "syncprof diff [BEFORE AFTER] [--fail-over PERCENT]",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="BEFORE AFTER",
        help="default: the latest two runs in this directory",
    )
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        help="exit 1 on a slowdown beyond this, such as 10%%",
    )
    parsed = parser.parse_intermixed_args(arguments)
    if len(parsed.paths) not in (0, 2):
        parser.error("give two profiles, BEFORE and AFTER, or none")
    try:
        limit = (
            None
            if parsed.fail_over is None
            else float(parsed.fail_over.strip().removesuffix("%")) / 100
        )
    except ValueError:
        limit = math.nan
    if limit is not None and not 0 <= limit < math.inf:
        raise SyncprofError(
            f"--fail-over takes a percentage such as 10%, not {parsed.fail_over!r}"
        )
    return lambda: diff(parsed.paths, limit)
