"""`syncprof run`: profile a program."""

from __future__ import annotations

from collections.abc import Callable

from syncprof import api, process
from syncprof.cli.arguments import Parser, Start, protect_inputs, recording_options
from syncprof.cli.program import Program, provide_profile
from syncprof.options import Options
from syncprof.publish import default_output
from syncprof.session import Session


def split_patterns(values: list[str]) -> list[str]:
    patterns: list[str] = []
    for value in values:  # as in kernprof, an empty one clears those before it
        patterns = patterns + [part.strip() for part in value.split(",") if part.strip()] if value else []
    return patterns


def run(
    program: Program, options: Options, patterns: list[str], configure: Callable[[Session], None] | None = None
) -> int:
    """The session ends at exit, after the program's threads and exit handlers."""
    provide_profile(True)
    session = api.start_run(options, patterns)
    if session:
        session.on_finish.append(_warn_of_unmatched(patterns))
        if configure:
            configure(session)
    return program.run()


def _warn_of_unmatched(patterns: list[str]) -> Callable[[Session], None]:
    def warn(session: Session) -> None:
        if unmatched := [pattern for pattern in patterns if pattern not in session.engine.selection.matched]:
            process.say(f"warning [nothing-matched]: no code ran from -p {', '.join(unmatched)}")

    return warn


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
    program.set_path()
    return lambda: run(program, options, split_patterns(parsed.prof_mod))
