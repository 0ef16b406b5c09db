"""`syncprof attach`: record a window of a job that is already running. This process is its collector."""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from syncprof.cli.arguments import Parser, Start, recording_options, split_patterns
from syncprof.cli.report import deliver
from syncprof.collector.guests import Guests
from syncprof.errors import SyncprofError
from syncprof.joining.caller import Caller, check_process
from syncprof.options import Options
from syncprof.recording import console
from syncprof.recording.family import Job
from syncprof.recording.lines.selection import resolved
from syncprof.stream import door, layout

DEFAULT_S = 10.0
ANSWER_S = 5.0  # for the first process to answer
SILENCE_S = 10.0  # without a line or a step in any of them
OVERDUE_S = 3.0  # after the steps are there, for a window that waits to see whether better steps turn up
ROUND_S, ASK_S = 0.05, 0.4


def _progress(guests: Guests, steps: int | None, seconds: float, began: float) -> tuple[float, str]:
    if not steps:
        elapsed = time.monotonic() - began
        return elapsed / seconds, f"{min(elapsed, seconds):.1f} of {seconds:g} s"
    # The step that was under way is left out.
    counts = [max(guest.header[layout.STEPS_SEEN] - 1, 0) for guest in guests.analysed if guest.leads]
    counts = counts or [max((guest.header[layout.STEPS_SEEN] - 1 for guest in guests.analysed), default=0)]
    done = steps if guests.finished and not any(g.leads for g in guests.analysed) else max(min(counts), 0)
    return done / steps, f"{min(done, steps)} of {steps} steps"


def _record(pid: int, caller: Caller, guests: Guests, steps: int | None, seconds: float) -> Iterator[tuple[float, str]]:
    """Yields how far it has come."""
    asked_at, started, began, reached_at = 0.0, time.monotonic(), 0.0, 0.0
    while True:
        now = time.monotonic()
        if now - asked_at > ASK_S:
            asked_at = now
            caller.call(guests.job.greeted)
        caller.listen()
        guests.serve(wants_leader=True)
        present = [*guests.counted, *guests.analysed]
        if not (began := began or now * bool(guests.job.greeted)):
            if now - started > ANSWER_S + SILENCE_S * bool(caller.answered):
                raise SyncprofError(
                    f"process {pid} does not answer: its main thread has run no Python for {ANSWER_S:g} s, "
                    "so it is hung, stopped, or in one long call"
                )
        elif not present:
            return
        else:
            share, text = _progress(guests, steps, seconds, began)
            yield share, text
            reached_at = (reached_at or now) * (share >= 1)
            is_waiting = steps and (not guests.finished or any(guest.leads for guest in guests.analysed))
            if reached_at and now - reached_at >= OVERDUE_S * bool(is_waiting):
                return
            if steps and now - max(began, *(g.header[layout.TICKED_AT] / 1e9 for g in present)) > SILENCE_S:
                raise SyncprofError(
                    f"process {pid} has shown no sign of a step for {SILENCE_S:g} s, after {text}; "
                    "--seconds needs no steps, and shows the line on which a job is stuck"
                )
        time.sleep(ROUND_S)


def _attach(parsed: argparse.Namespace, options: Options) -> int:
    pid, name, patterns = parsed.pid, door.new_name(), split_patterns(parsed.prof_mod)
    # The outputs only tell the guests' collectors whether to keep a timeline. They write no file.
    job = Job(name, options.for_children(), tuple(map(resolved, patterns)), is_attach=True, pid=pid)
    guests, caller = Guests(door.open_door(name)), Caller(pid, job, options.children)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    columns = TextColumn("syncprof: recording {task.description}"), BarColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    try:
        with bar if bar.console.is_terminal and not parsed.quiet else contextlib.nullcontext():
            task = bar.add_task("", total=1)
            for count, (share, text) in enumerate(_record(pid, caller, guests, options.steps, parsed.seconds)):
                if not count and not bar.console.is_terminal and not parsed.quiet:
                    console.say(f"recording {text.partition(' of ')[2]} of process {pid}")
                bar.update(task, completed=share, description=text, refresh=bar.console.is_terminal)
        guests.job.unseen |= {other: f"process {other}" for other in caller.silent(guests.job.greeted)}
        caller.hang_up(guests.dismiss())
        terms = {"ranks": None, "may_yield": True, "expects_children": "there was no answer"}
        result = guests.joined(None, terms | {"patterns": {resolved(given): given for given in patterns}}, True, True)
    except KeyboardInterrupt:
        console.say(f"interrupted; process {pid} goes on as it was")
        raise
    finally:
        caller.hang_up(guests.dismiss())
    if result is None:
        raise SyncprofError(f"process {pid} recorded nothing: it has ended, or none of the chosen ranks is in it")

    def trace() -> bytes:
        from syncprof.reports.chrome import export

        return export(result.timelines, result.stacks, result.profile)

    return deliver(result.profile, parsed, trace)


def prepare(arguments: list[str]) -> Start:
    parser = Parser("attach", "Record a window of a running job and its children, print the report, and detach.")
    parser.add_argument("pid", type=int, metavar="PID", help="the job's first process")
    parser.add_argument("--seconds", type=float, metavar="S", help=f"record this long (default: {DEFAULT_S:g})")
    parser.add_output_options()
    parser.add_pattern_option()
    parser.add_recording_options()
    parsed = parser.parse_args(arguments)
    if parsed.seconds is not None and (parsed.steps is not None or not 0 < parsed.seconds < 1e9):
        raise SyncprofError("give either --steps, or a positive number of --seconds")
    parsed.seconds = parsed.seconds or DEFAULT_S
    window = {"skip": parsed.skip or int(bool(parsed.steps))}
    options = Options.checked(**recording_options(parsed) | window, output=parsed.output)
    check_process(parsed.pid)
    return lambda: _attach(parsed, options)
