"""The program cannot tell, and nothing is lost or leaked. Nothing here needs torch."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import syncprof
from support import FAULTS, cli, installed, python, run, write

SAFETY = FAULTS / "safety"
NAPS = "import time\nfor _ in range(5):\n    time.sleep(0.01)  # naps\n"
SELF_CHECKING = """
blocks_in_threads_lose_lines blocks_in_two_threads blocks_overwrite_each_other
children_past_the_file_limit escape_codes_in_names failed_run_replaces_profile
html_output_drops_the_profile import_shows_wrong_source leftover_profile_narrows_the_run
merge_loses_out_of_memory one_byte_hides_the_source pythonpath_changes_the_job
reexec_loses_the_report run_picks_another_python sbatch_script_called_a_rank
secrets_in_the_page shared_profiler_swaps_sessions snapshot_races_block_end
stale_ranks_are_merged stuck_output_hangs_the_exit wrapper_mishandles_signals
""".split()
if sys.version_info >= (3, 14):  # which itself refuses a file with such a byte
    SELF_CHECKING.remove("one_byte_hides_the_source")


def wait_for(path):
    deadline = time.monotonic() + 30
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.mark.parametrize("name", SELF_CHECKING)
def test_programs_that_check_themselves(tmp_path, name):
    result = python(tmp_path, SAFETY / f"{name}.py", TMPDIR=str(tmp_path))
    assert "Traceback" not in result.done.stderr


# The program cannot tell


@pytest.mark.parametrize(
    "name", ["mocked_open_is_called", "thrown_exception_is_swallowed"]
)
def test_programs_that_check_themselves_under_run(tmp_path, name):
    result = run(tmp_path, SAFETY / f"{name}.py", "-q")
    assert (result.done.stdout, result.done.stderr, result.codes) == ("ok\n", "", set())


def test_mocks_that_are_in_place_before_the_first_block_see_nothing(tmp_path):
    source = """
    import time, syncprof
    from unittest import mock

    nap = time.sleep
    names = "builtins.open", "time.sleep", "time.monotonic_ns", "os.kill", "os.waitpid"
    mocks = [mock.patch(name).start() for name in names]
    with syncprof(quiet=True) as session:
        nap(0.6)
        nap(0.01)
    mock.patch.stopall()
    print([each.call_count for each in mocks], len(session.profile.functions))
    """
    assert (
        python(tmp_path, write(tmp_path, source)).done.stdout == "[0, 0, 0, 0, 0] 1\n"
    )


def test_a_librarys_error_in_our_code_is_ours_and_ends_the_recording(tmp_path):
    source = """
    import json, time
    from syncprof.runtime.tracing.selection import Selection

    def later():
        time.sleep(2)

    Selection._match = lambda *_: json.loads("{")
    later()
    """
    began = time.monotonic()
    result = run(tmp_path, source, EXPECTS_FAILURE="1")
    without_sleep_s = time.monotonic() - began - 2
    assert result.codes == {"internal-error"}
    # The time after it is on no line, and in no span.
    assert result.profile["wall_s"] < without_sleep_s
    assert all(
        line["wall_s"] < without_sleep_s
        for line in result.profile["functions"][0]["lines"]
    )


def test_a_fork_while_another_thread_first_uses_syncprof(tmp_path):
    source = """
    import os, signal, sys, threading, syncprof

    def block():
        with syncprof(quiet=True) as session:
            pass
        return session.profile

    thread = threading.Thread(target=block)
    thread.start()
    while "syncprof.runtime" not in sys.modules:
        pass
    if not os.fork():
        signal.alarm(20)
        os._exit(0 if block().functions else 1)
    print(os.wait()[1])
    """
    result = python(tmp_path, write(tmp_path, source), PYTHONWARNINGS="ignore")
    assert result.done.stdout == "0\n"


def test_a_command_gets_the_environment_and_signals_of_a_bare_one(tmp_path):
    script = "env | grep -v '^SYNCPROF_\\|^_=' | sort; grep '^Sig[IB]' /proc/self/status; ls /proc/self/fd"
    options = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}, "text": True}
    bare = subprocess.check_output(["sh", "-c", script], **options)
    command = [sys.executable, "-m", "syncprof", "run", "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, **options)
    assert done.stdout == bare
    assert "ran no Python that was recorded" in " ".join(done.stderr.split())


def test_a_commands_profile_is_on_disk_when_it_returns(tmp_path):
    write(tmp_path, NAPS, "train.py")
    write(
        tmp_path, f"{sys.executable} train.py\ncp job.sh.syncprof.json p.json", "job.sh"
    )
    result = installed(tmp_path, "run", "sh", "job.sh")
    assert result.line("# naps")["hits"] == 5
    assert (result.profile["run"]["ending"], result.codes) == ("ok", set())
    assert result.done.stderr.count("Top lines") == 1
    assert len(list(tmp_path.glob("job.sh.*json"))) == 1


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["-u", "train.py"]])
def test_a_python_command_is_the_run_itself(tmp_path, program):
    write(tmp_path, NAPS, "train.py")
    installed(tmp_path, "run", sys.executable, *program)
    profile = syncprof.load(tmp_path / "train.syncprof.json")
    assert [function.name for function in profile.functions] == ["<module>"]
    assert (profile.is_of_child, profile.children, profile.warnings) == (False, [], [])


def test_a_command_that_cannot_start(tmp_path):
    write(tmp_path, "#!/no/such/shell\n", "job").chmod(0o755)
    assert "cannot run ./job" in installed(tmp_path, "run", "./job", status=2).report


def test_a_late_decorator_that_does_little_keeps_the_run(tmp_path):
    result = run(
        tmp_path, NAPS.replace("5", "20") + "@profile\ndef small(): pass\nsmall()"
    )
    assert result.line("# naps")["hits"] == 20
    assert result.line("def small")["hits"] == 1


# Nothing is lost


@pytest.mark.parametrize("way", ["run", "command", "decorator"])
@pytest.mark.parametrize(
    ("last_line", "status", "ending"),
    [
        ("sys.exit(0)", 0, "ok"),
        ("try: sys.exit(1)\nexcept SystemExit: pass", 0, "ok"),
        ("sys.exit(3)", 3, "error"),
        ("1 / 0", 1, "error"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "signal"),
        ("os.kill(os.getpid(), 15); time.sleep(9)", -signal.SIGTERM, "signal"),
        ("os._exit(0)", 0, "killed"),
    ],
)
def test_a_profile_says_how_its_program_ended(tmp_path, way, last_line, status, ending):
    decorator = "@syncprof(output='p.json')" if way == "decorator" else ""
    source = f"import os, sys, time, syncprof\n{decorator}\ndef work(): pass\nwork()\n"
    program = write(tmp_path, source + last_line)
    front = {
        "run": ["-m", "syncprof", "run", "-o", "p.json"],
        "command": ["-m", "syncprof", "run", "-o", "p.json", sys.executable],
        "decorator": [],
    }
    result = python(tmp_path, *front[way], program, status=status)
    wait_for(tmp_path / "p.json")
    assert result.profile["run"]["ending"] == ending


def test_the_last_few_runs_stay_and_diff_compares_the_latest_two(tmp_path):
    write(tmp_path, "import sys\n" + NAPS + "sys.exit(int(sys.argv[1]))", "train.py")
    assert "no *.syncprof.json here" in cli(tmp_path, "diff", status=2).report
    cli(tmp_path, "run", "-q", "train.py", 0)
    assert "no earlier run" in cli(tmp_path, "diff", status=2).report
    for _ in range(7):
        cli(tmp_path, "run", "-q", "train.py", 1, status=1)
    paths = sorted(tmp_path.glob("*.json"), key=os.path.getmtime)
    assert [syncprof.load(path).run.ending for path in paths] == ["ok"] + ["error"] * 6
    report = cli(tmp_path, "diff").report
    assert f"comparing {paths[-2].name} with train.syncprof.json" in report
    assert "the program ended with an error" in report
    assert "cannot judge" in cli(tmp_path, "diff", "--fail-over=900%", status=2).report


def test_simultaneous_runs_of_one_script_all_stay(tmp_path):
    write(tmp_path, NAPS, "train.py")
    command = [sys.executable, "-m", "syncprof", "run", "-q", "train.py"]
    jobs = [subprocess.Popen(command, cwd=tmp_path) for _ in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    assert len({syncprof.load(path).run.id for path in tmp_path.glob("*.json")}) == 4


def test_a_format_that_fails_costs_only_itself(tmp_path):
    write(tmp_path, "raise ImportError('a broken install')", "broken/jinja2.py")
    (tmp_path / "broken/syncprof").symlink_to(os.path.dirname(syncprof.__file__))
    flags = "-o", "p.html", "-o", "p.md"
    result = run(tmp_path, NAPS, *flags, PYTHONPATH=str(tmp_path / "broken"))
    assert result.done.stderr.count("[not-saved]") == 1
    assert "Top lines" in result.report
    assert sorted(path.name for path in tmp_path.glob("p.*")) == ["p.json", "p.md"]


def test_what_ran_before_an_exec_stays_in_the_profile(tmp_path):
    write(tmp_path, "import time\ntime.sleep(0.05)  # after", "second.py")
    source = (
        NAPS + "import os, sys\nos.execv(sys.executable, [sys.executable, 'second.py'])"
    )
    result = run(tmp_path, source)
    assert result.line("# after")["hits"] == 1
    (before,) = result.profile["children"]
    assert before["role"] == "parent"
    assert "# naps" in before["functions"][0]["source"]


def test_more_training_children_than_the_collector_may_open_files(tmp_path):
    source = """
    import os, time, syncprof

    def train():
        for _ in range(3):
            time.sleep(0.2)
            syncprof.step()

    for _ in range(30):
        if not os.fork():
            train()
            os._exit(0)
    for _ in range(30):
        os.wait()
    """
    result = run(tmp_path, source, prefix=["sh", "-c", 'ulimit -n 24; exec "$@"', "sh"])
    others = [child for child in result.profile["children"] if child["role"] == "child"]
    assert (result.profile["step_count"], others[0]["count"]) == (3, 29)


def test_named_files_of_different_runs_are_refused(tmp_path):
    for rank, job in enumerate(["100", "101"]):
        slurm = {"SLURM_JOB_ID": job, "SLURM_STEP_NUM_TASKS": "2"}
        run(tmp_path, NAPS, SLURM_PROCID=str(rank), **slurm)
    report = cli(tmp_path, "report", "p.rank0.json", "p.rank1.json", status=2).report
    assert "are of different runs" in report


# Nothing leaks


def test_outputs_hold_only_source_that_matters_and_no_arguments(tmp_path):
    source = """
    import subprocess, sys, time
    TOKEN = "SECRET_AT_THE_TOP"

    def configure():
        return {"key": "SECRET_IN_SET_UP"}

    def step():
        # SECRET_IN_A_COMMENT
        if len(sys.argv) > 5:
            print("SECRET_NEVER_RUN")
        time.sleep(
            0.05
        )

    configure()
    for _ in range(20):
        step()
    subprocess.run([sys.executable, "-I", "-c", "pass", sys.argv[1]])
    """
    endings = (
        "json",
        "html",
        "md",
        "txt",
        "csv",
        "lprof",
        "speedscope.json",
        "pt.trace.json",
    )
    flags = [word for ending in endings for word in ("-o", f"p.{ending}")]
    program = write(tmp_path, source)
    result = cli(tmp_path, "run", "--details", *flags, program, "SECRET_ARGUMENT")
    outputs = [
        result.done.stderr.encode(),
        *(p.read_bytes() for p in tmp_path.glob("p.*")),
    ]
    assert len(outputs) == 9
    assert not any(b"SECRET" in content for content in outputs)
    (step,) = [f for f in result.profile["functions"] if f["name"] == "step"]
    kept = "\n\nif len(sys.argv) > 5:\n\ntime.sleep(\n    0.05\n)\n"
    assert step["source"] == textwrap.indent(kept, "    ")


def test_a_block_keeps_its_own_text_and_a_decorated_function_all_of_it(tmp_path):
    source = """
    import syncprof
    TOKEN = "SECRET_ABOVE"

    @syncprof(quiet=True)
    def chosen():
        # a comment
        return 1

    with syncprof(output="p.json"):
        chosen()
    """
    functions = python(tmp_path, write(tmp_path, source)).profile["functions"]
    assert "SECRET" not in json.dumps(functions)
    assert (
        functions[0]["source"]
        == "\n" * 8 + 'with syncprof(output="p.json"):\n    chosen()\n'
    )
    assert "# a comment" in functions[1]["source"]
