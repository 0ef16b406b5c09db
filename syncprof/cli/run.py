"""`syncprof run`: profile a program."""

from __future__ import annotations

import os

from syncprof import api
from syncprof.cli.arguments import Parser, Start, protect_inputs, recording_options
from syncprof.cli.program import Program, provide_profile
from syncprof.options import Options, default_output
from syncprof.recording import conductor
from syncprof.recording.session import Session


def split_patterns(values: list[str]) -> list[str]:
    patterns: list[str] = []
    for value in values:  # as in kernprof, an empty one clears those before it
        patterns = patterns + [part.strip() for part in value.split(",") if part.strip()] if value else []
    return patterns


def run(program: Program, session: Session, patterns: list[str], also: list[str] | None = None) -> int:
    """The session ends at exit, after the program's threads and exit handlers. `also` need not match anything."""

    def note_unmatched(session: Session) -> None:
        if running := conductor.current():
            session.terms["unmatched"] = [pattern for pattern in patterns if pattern not in running.selection.matched]

    provide_profile(True)
    if program.kind == "script":
        session.terms["script"] = os.path.abspath(program.target)
    session.before_finish.append(note_unmatched)
    api.start_run(session, [*patterns, *(also or ())])
    return program.run()


def prepare(arguments: list[str]) -> Start:
    usage = "syncprof run [options] script.py|-m module|-c code [args]"
    parser = Parser("run", "Profile a program: all of your own code, or only what is decorated or selected.", usage)
    parser.add_output_options()
    parser.add_argument(
        "-p", "--prof-mod", action="append", default=[], metavar="WHAT",
        help="profile only this file, folder, package, module, class or function; repeatable",
    )  # fmt: skip
    parser.add_recording_options()
    ours, words = parser.split_at_program(arguments)
    parsed = parser.parse_args(ours)
    program = Program.parse(words)
    outputs = parsed.output or [default_output(program.name)]
    options = Options.checked(**recording_options(parsed), output=outputs, quiet=parsed.quiet, details=parsed.details)
    protect_inputs([program.target] * (program.kind == "script"), options.output)
    program.check()
    return lambda: run(program, Session(options), split_patterns(parsed.prof_mod))
