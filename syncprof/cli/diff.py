"""`syncprof diff`: compare two profiles."""

from __future__ import annotations

import contextlib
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
from syncprof.reports.tables import Table, columns_of
from syncprof.reports.terminal import console_for, draw_table, wrapped, write
from syncprof.reports.view import View
from syncprof.runtime import console

MAX_ROWS = 15


def _where(pair: Pair, before: View, after: View) -> str:
    if not pair.after:
        return f"{before.where(pair.before)} (gone)" if pair.before else ""
    where = after.where(pair.after)
    if not pair.before:
        return f"{where} (new)"
    if pair.before.line != pair.after.line:
        return f"{where} (was {pair.before.line})"
    return where


def _changed_lines(result: Comparison, before: View, after: View) -> Table:
    has_gpu = before.has_gpu or after.has_gpu
    rows = []
    for pair in result.pairs[:MAX_ROWS]:
        old = pair.cost_before
        new = pair.cost_after
        row = [
            duration(old.own_s) if pair.before else DASH,
            duration(new.own_s) if pair.after else DASH,
        ]
        if has_gpu:
            has_wait = old.waited_s or new.waited_s
            row.append(
                f"{duration(old.waited_s)} > {duration(new.waited_s)}"
                if has_wait
                else ""
            )
        statement = pair.after or pair.before
        assert statement
        rows.append([*row, _where(pair, before, after), statement.text])
    figures = ["Before", "After", "Waited"] if has_gpu else ["Before", "After"]
    title = f"Lines that changed (time{_unit(result)})"
    return Table(title, columns_of(figures, ["Where", "Source"]), rows)


def _unit(result: Comparison) -> str:
    return " per step" if result.per_step else ""


def _headline(result: Comparison) -> str:
    change = "no change"
    if abs(result.slowdown) >= 0.01:
        direction = "slower" if result.slowdown > 0 else "faster"
        change = f"{percent(abs(result.slowdown))} {direction}"
    subject = "A step" if result.per_step else "The run"
    return f"{subject} took {duration(result.before_s)} before and {duration(result.after_s)} after: {change}."


def _outcome_notes(result: Comparison, before: View, after: View) -> Iterator[str]:
    if result.moved_wait:
        source, target = result.moved_wait
        if source.before and target.after:
            how = "only moved" if result.slowdown > -0.05 else "partly moved"
            route = f"from {before.where(source.before)} to {after.where(target.after)}"
            yield f"The wait {how}: {route} ({duration(target.wait_change_s)})."
    resolved = resolved_advice(before, after)[:5]
    for item in resolved:
        where = f" at {before.place(item.file, item.line)}" if item.file else ""
        yield f"Resolved: {clean(item.code)}{where}, predicted to save {saving_text(before, item)}."
    if resolved:
        gain_s = result.before_s - result.after_s
        yield f"{'Gained' if gain_s >= 0 else 'Lost'} in all: {duration(abs(gain_s))}{_unit(result)}."


def _run_name(profile: Profile) -> str:
    facts = profile.environment
    return " at ".join(
        clean(facts[key]) for key in ("script", "commit") if key in facts
    )


def _context_notes(before: Profile, after: Profile) -> Iterator[str]:
    old_run = _run_name(before)
    new_run = _run_name(after)
    if old_run and new_run and old_run != new_run:
        yield f"Before: {old_run}. After: {new_run}."
    for field, name in {
        "verdict": "verdict",
        "gpu_mode": "GPU mode",
        "step_source": "step source",
    }.items():
        old = clean(getattr(before, field) or "none")
        new = clean(getattr(after, field) or "none")
        if old != new:
            caveat = "" if field == "verdict" else ", so the two may not compare"
            yield f"The {name} changed from {old} to {new}{caveat}."


def _lines(result: Comparison, before: View, after: View, width: int) -> Iterator[Text]:
    yield Text(_headline(result), "bold")
    for note in (
        *_outcome_notes(result, before, after),
        *_context_notes(before.profile, after.profile),
    ):
        yield from wrapped(note, width)
    yield from draw_table(_changed_lines(result, before, after), width)


def _latest_two_runs() -> tuple[str, str]:
    """Find the latest two runs of the program that was profiled last in this directory,
    under its default name.
    """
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
    """Decide whether the second run passes.

    A run that crashed or lost records never passes.
    """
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
    write(lines, terminal)
    if limit is None:
        return 0
    if before.has_gpu and not after.has_gpu:
        raise SyncprofError(
            f"{after_path} has no GPU measurement and {before_path} has, so the gate cannot judge"
        )
    return _judge(result, views, limit)


def _parse_percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        share = float(text.strip().removesuffix("%")) / 100
        if 0 <= share < math.inf:
            return share
    raise SyncprofError(f"--fail-over takes a percentage such as 10%, not {text!r}")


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
    limit = None if parsed.fail_over is None else _parse_percent(parsed.fail_over)
    return lambda: diff(parsed.paths, limit)
