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
from syncprof.collector.children import ChildRegistry
from syncprof.errors import SyncprofError
from syncprof.ipc import handoff, layout
from syncprof.ipc.settings import JobReport
from syncprof.multiprocess.attach_client import AttachClient, check_process
from syncprof.options import Files, Options
from syncprof.runtime import console
from syncprof.runtime.job_spec import JobSpec
from syncprof.runtime.tracing.selection import resolved

DEFAULT_S = 10.0
ANSWER_S = 5.0  # for the first process to answer
SILENCE_S = 10.0  # without a line or a step in any of them
OVERDUE_S = 3.0  # after the steps are there, for a window that waits to see whether better steps turn up
ROUND_S, ASK_S = 0.05, 0.4


def _progress(
    children: ChildRegistry, steps: int | None, seconds: float, began: float
) -> tuple[float, str]:
    if not steps:
        elapsed = time.monotonic() - began
        return elapsed / seconds, f"{min(elapsed, seconds):.1f} of {seconds:g} s"
    # The step that was under way is left out.
    counts = [
        max(child.header[layout.STEPS_SEEN] - 1, 0)
        for child in children.analysed
        if child.leads
    ]
    counts = counts or [
        max(
            (child.header[layout.STEPS_SEEN] - 1 for child in children.analysed),
            default=0,
        )
    ]
    done = (
        steps
        if children.finished and not any(g.leads for g in children.analysed)
        else max(min(counts), 0)
    )
    return done / steps, f"{min(done, steps)} of {steps} steps"


def _record(
    pid: int,
    caller: AttachClient,
    children: ChildRegistry,
    steps: int | None,
    seconds: float,
) -> Iterator[tuple[float, str]]:
    """Yields how far it has come."""
    asked_at, started, began, reached_at = 0.0, time.monotonic(), 0.0, 0.0
    while True:
        now = time.monotonic()
        if now - asked_at > ASK_S:
            asked_at = now
            caller.call(children.job.greeted)
        caller.listen()
        children.serve(wants_leader=True)
        present = children.present
        if not (began := began or now * bool(children.job.greeted)):
            if now - started > ANSWER_S + SILENCE_S * bool(caller.answered):
                raise SyncprofError(
                    f"process {pid} does not answer: its main thread has run no Python for {ANSWER_S:g} s, "
                    "so it is hung, stopped, or in one long call"
                )
        elif not present:
            return
        else:
            share, text = _progress(children, steps, seconds, began)
            yield share, text
            reached_at = (reached_at or now) * (share >= 1)
            is_waiting = steps and (
                not children.finished or any(child.leads for child in children.analysed)
            )
            if reached_at and now - reached_at >= OVERDUE_S * bool(is_waiting):
                return
            if (
                steps
                and now
                - max(began, *(g.header[layout.TICKED_AT] / 1e9 for g in present))
                > SILENCE_S
            ):
                raise SyncprofError(
                    f"process {pid} has shown no sign of a step for {SILENCE_S:g} s, after {text}; "
                    "--seconds needs no steps, and shows the line on which a job is stuck"
                )
        time.sleep(ROUND_S)


def _attach(parsed: argparse.Namespace, options: Options) -> int:
    pid, name, patterns = (
        parsed.pid,
        handoff.new_address(),
        split_patterns(parsed.prof_mod),
    )
    # The outputs only tell the children's collectors whether to keep a timeline. They write no file.
    job = JobSpec(
        address=name,
        options=options.as_plain_data(),
        files=Files(options.output),
        patterns=tuple(map(resolved, patterns)),
        is_attach=True,
        pid=pid,
    )
    children, caller = (
        ChildRegistry(handoff.listen(name)),
        AttachClient(pid, job, options.children),
    )
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    columns = TextColumn("syncprof: recording {task.description}"), BarColumn()
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    )
    try:
        with (
            bar
            if bar.console.is_terminal and not parsed.quiet
            else contextlib.nullcontext()
        ):
            task = bar.add_task("", total=1)
            for count, (share, text) in enumerate(
                _record(pid, caller, children, options.steps, parsed.seconds)
            ):
                if not count and not bar.console.is_terminal and not parsed.quiet:
                    console.say(
                        f"recording {text.partition(' of ')[2]} of process {pid}"
                    )
                bar.update(
                    task,
                    completed=share,
                    description=text,
                    refresh=bar.console.is_terminal,
                )
        children.job.unseen |= {
            other: f"process {other}" for other in caller.silent(children.job.greeted)
        }
        caller.hang_up(children.dismiss())
        typed = tuple((resolved(pattern), pattern) for pattern in patterns)
        report = JobReport(
            child_may_lead=True, why_unseen="there was no answer", patterns=typed
        )
        result = children.joined(None, report, is_last=True, wants_leader=True)
    except KeyboardInterrupt:
        console.say(f"interrupted; process {pid} goes on as it was")
        raise
    finally:
        caller.hang_up(children.dismiss())
    if result is None:
        raise SyncprofError(
            f"process {pid} recorded nothing: it has ended, or none of the chosen ranks is in it"
        )

    def trace() -> bytes:
        from syncprof.reports.chrome import export

        return export(result.timelines, result.stacks, result.profile)

    return deliver(result.profile, parsed, trace, adds_json=True)


def prepare(arguments: list[str]) -> Start:
    parser = Parser(
        "attach",
        "Record a window of a running job and its children, print the report, and detach.",
    )
    parser.add_argument("pid", type=int, metavar="PID", help="the job's first process")
    parser.add_argument(
        "--seconds",
        type=float,
        metavar="S",
        help=f"record this long (default: {DEFAULT_S:g})",
    )
    parser.add_output_options()
    parser.add_pattern_option()
    parser.add_recording_options()
    parsed = parser.parse_args(arguments)
    if parsed.seconds is not None and (
        parsed.steps is not None or not 0 < parsed.seconds < 1e9
    ):
        raise SyncprofError("give either --steps, or a positive number of --seconds")
    parsed.seconds = parsed.seconds or DEFAULT_S
    window = {"skip": parsed.skip or int(bool(parsed.steps))}
    options = Options.checked(
        **recording_options(parsed) | window, output=parsed.output
    )
    check_process(parsed.pid)
    return lambda: _attach(parsed, options)
