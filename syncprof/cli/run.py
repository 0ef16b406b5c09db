"""`syncprof run`: profile a program."""

from __future__ import annotations

import os
import sys

from syncprof import api
from syncprof.builtin import provide_profile
from syncprof.cli.arguments import Parser, Start, protect_inputs, recording_options, split_patterns
from syncprof.cli.program import Program
from syncprof.errors import SyncprofError
from syncprof.importing import import_ours
from syncprof.options import Options, default_output, is_enabled
from syncprof.recording.family import Job
from syncprof.recording.lines.selection import resolved
from syncprof.recording.session import Session


def run(program: Program, session: Session, patterns: list[str], also: list[str] | None = None) -> int:
    """The session ends at exit, after the program's threads and exit handlers. `also` need not match anything."""
    provide_profile(True)
    if program.kind == "script":
        session.terms["script"] = os.path.abspath(program.target)
    session.terms["patterns"] = {resolved(pattern): pattern for pattern in patterns}
    api.start_run(session, [*patterns, *(also or ())])
    return program.run()


def _stand_by(program: Program, patterns: list[str]) -> int:
    provide_profile(True)
    if is_enabled():
        import_ours("syncprof.joining.standby").stand_by(Job(patterns=tuple(map(resolved, patterns)), is_run=True))
    return program.run()


def prepare(arguments: list[str]) -> Start:
    usage = "syncprof run [options] script.py|-m module|-c code|command [args]"
    parser = Parser("run", "Profile a program: all of your own code, or only what is decorated or selected.", usage)
    parser.add_output_options()
    parser.add_pattern_option()
    parser.add_recording_options()
    parser.add_argument("--stop", action="store_true", help="end the program once the window of steps is saved")
    parser.add_argument("--standby", action="store_true", help="record nothing until `syncprof attach` asks")
    ours, words = parser.split_at_program(arguments)
    parsed = parser.parse_args(ours)
    program = Program.parse(words)
    if parsed.standby or "syncprof.joining.standby" in sys.modules:  # the variable has put it there
        defaults = {**vars(parser.parse_args([])), "standby": parsed.standby, "prof_mod": parsed.prof_mod}
        if {**vars(parsed), "quiet": False} != defaults:
            raise SyncprofError("a run that stands by takes only -p; give the other options to `syncprof attach`")
        program.check()
        return lambda: _stand_by(program, split_patterns(parsed.prof_mod))
    outputs = parsed.output or [default_output(program.name)]
    options = Options.checked(
        **recording_options(parsed), output=outputs, quiet=parsed.quiet, details=parsed.details, stop=parsed.stop
    )
    protect_inputs([program.target] * (program.kind == "script"), options.output)
    program.check()
    return lambda: run(program, Session(options), split_patterns(parsed.prof_mod))
