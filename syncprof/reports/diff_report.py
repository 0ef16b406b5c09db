"""What `syncprof diff` says of two profiles, for people and as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from syncprof.analysis.comparison import Change
from syncprof.model.text import DASH, clean, counted, duration, percent
from syncprof.profile import Profile
from syncprof.reports.diff import Comparison, Pair, resolved_advice
from syncprof.reports.sentences import saving_text
from syncprof.reports.tables import Table, columns_of
from syncprof.reports.view import View

MAX_ROWS = 15
NO_CHANGE = 0.01
LOOP_DIFFERS = 0.03  # from the main change, to be mentioned


def _where(pair: Pair, before: View, after: View) -> str:
    if not pair.after:
        return f"{before.where(pair.before)} (gone)" if pair.before else ""
    where = after.where(pair.after)
    if not pair.before:
        return f"{where} (new)"
    if pair.before.line != pair.after.line:
        return f"{where} (was {pair.before.line})"
    return where


def changed_lines(result: Comparison, before: View, after: View) -> Table:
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
    return "" if result.main.subject == "run" else f" per {clean(result.main.unit)}"


def _difference(before_s: float, after_s: float) -> str:
    slowdown = after_s / max(before_s, 1e-9) - 1
    if abs(slowdown) < NO_CHANGE:
        return "no change"
    return f"{percent(abs(slowdown))} {'slower' if slowdown > 0 else 'faster'}"


def _subject(change: Change) -> str:
    unit = clean(change.unit)
    if change.subject == "run":
        return "The run"
    if change.subject == "loop":
        return f"The whole loop, per {unit},"
    if change.subject in ("evaluation", "rollout", "prefill") and unit in (
        "sample",
        "token",
    ):
        return f"In {change.subject}, a {unit}"
    return f"An {unit}" if unit[:1] in "aeiou" else f"A {unit}"


def change_sentence(change: Change) -> str:
    difference = _difference(change.before_s, change.after_s)
    if difference != "no change" and not change.is_clear:
        difference += ", which is within the spread of the times"
    times = f"{duration(change.before_s)} before and {duration(change.after_s)} after"
    return f"{_subject(change)} took {times}: {difference}."


def _speed_notes(result: Comparison, before: View, after: View) -> Iterator[str]:
    speeds = result.speeds
    if speeds.why_unfair:
        yield f"This is no fair comparison: {speeds.why_unfair}."
    for change in speeds.changes[1:]:
        if (
            change.subject != "loop"
            or abs(change.slowdown - result.main.slowdown) >= LOOP_DIFFERS
        ):
            yield change_sentence(change)
    yield from speeds.notes
    old_count = before.profile.step_count
    new_count = after.profile.step_count
    if result.main.subject != "run" and old_count != new_count:
        times = f"{duration(before.span_s)} before and {duration(after.span_s)} after"
        yield (
            f"The amount of work may differ: {counted(old_count, 'step')} became {new_count:,}. "
            f"The whole loop took {times}."
        )


def _outcome_notes(result: Comparison, before: View, after: View) -> Iterator[str]:
    if result.moved_wait:
        source, target = result.moved_wait
        if source.before and target.after:
            how = "only moved" if result.main.slowdown > -0.05 else "partly moved"
            route = f"from {before.where(source.before)} to {after.where(target.after)}"
            yield f"The wait {how}: {route} ({duration(target.wait_change_s)})."
    resolved = resolved_advice(before, after)[:5]
    for item in resolved:
        where = f" at {before.place(item.file, item.line)}" if item.file else ""
        yield f"Resolved: {clean(item.code)}{where}, predicted to save {saving_text(before, item)}."
    if resolved:
        gain_s = result.main.before_s - result.main.after_s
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
    }.items():
        old = clean(getattr(before, field) or "none")
        new = clean(getattr(after, field) or "none")
        if old != new:
            caveat = "" if field == "verdict" else ", so the two may not compare"
            yield f"The {name} changed from {old} to {new}{caveat}."


def notes(result: Comparison, before: View, after: View) -> list[str]:
    return [
        *_speed_notes(result, before, after),
        *_outcome_notes(result, before, after),
        *_context_notes(before.profile, after.profile),
    ]


def _line_data(pair: Pair) -> dict[str, Any]:
    statement = pair.after or pair.before
    assert statement
    return {
        "file": statement.function.file,
        "line": statement.line,
        "source": statement.text,
        "before_s": pair.cost_before.own_s if pair.before else None,
        "after_s": pair.cost_after.own_s if pair.after else None,
    }


def _change_data(change: Change) -> dict[str, Any]:
    return {
        "subject": change.subject,
        "unit": change.unit,
        "before_s": change.before_s,
        "after_s": change.after_s,
        "change": change.slowdown,
        "noise_s": change.noise_s,
    }


def as_data(result: Comparison, before: View, after: View) -> dict[str, Any]:
    return _change_data(result.main) | {
        "is_fair": result.speeds.why_unfair is None,
        "others": list(map(_change_data, result.speeds.changes[1:])),
        "lines": list(map(_line_data, result.pairs)),
        "notes": notes(result, before, after),
    }
