"""However a program ends, it ends as it would bare, and its profile is there.

None of this needs torch.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import FAULTS, installed, python, run, write

HARM = FAULTS / "harm"
COMMAND = Path(sys.executable).with_name("syncprof")
KILL_COLLECTOR = """
import os, signal, time
from syncprof.runtime.controller import controller
header = controller.instruments.client.shared.header
assert controller.instruments.client.is_remote
while not header[0]:
    time.sleep(0.01)
os.kill(header[0], signal.SIGKILL)
time.sleep(0.2)
"""


@pytest.mark.parametrize(
    "name",
    [
        "alarm_from_object",
        "chained_sigterm",
        "generated_code",
        "late_decorator",
    ],
)
def test_programs_that_check_themselves(tmp_path, name):
    assert "Traceback" not in python(tmp_path, HARM / f"{name}.py").done.stderr


def test_the_installed_launcher_is_not_the_users_code(tmp_path):
    result = installed(
        tmp_path, "run", "-o", "p.json", HARM / "launcher_is_profiled.py"
    )
    assert [
        Path(function["file"]).name for function in result.profile["functions"]
    ] == ["launcher_is_profiled.py"]


def test_a_closed_stderr_sends_nothing_to_stdout(tmp_path):
    done = subprocess.run(
        ["sh", "-c", '"$0" run "$1" 2>&-', COMMAND, HARM / "closed_stderr.py"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert (done.stdout, done.returncode) == (b"result\n", 0)
    assert list(tmp_path.glob("*.json"))


def test_a_removed_working_folder(tmp_path):
    assert "saved" in installed(tmp_path, "run", HARM / "cwd_removed.py").report


def test_the_users_modules_never_stand_in_for_ours(tmp_path):
    result = installed(
        tmp_path, "run", "-o", "p.json", HARM / "shadowed_stdlib/train.py"
    )
    assert result.done.stdout == "main\n"
    assert result.profile["functions"]


def test_the_text_is_the_one_that_ran(tmp_path):
    result = run(tmp_path, HARM / "edited_before_first_call.py")
    (step,) = [
        function
        for function in result.profile["functions"]
        if function["name"] == "step"
    ]
    assert step["first_line"] == 3
    assert step["source"].split("\n")[6 - 3].strip() == "time.sleep(0.1)"
    (sleep,) = [row for row in step["lines"] if row["line"] == 6]
    assert sleep["wall_s"] >= 0.1


def test_a_reloaded_module_is_listed_once_for_each_text(tmp_path):
    write(tmp_path, "def f():\n    first = sum(range(10**6))\n", "model.py")
    program = """
    import importlib, model
    model.f()
    open("model.py", "w").write("def f():\\n    second = sum(range(10**6))\\n")
    importlib.reload(model).f()
    """
    result = run(tmp_path, program)
    assert result.line("first =")["hits"] == 1
    assert "source-changed" in result.codes
    assert {
        f["source"].split()[0] for f in result.profile["functions"] if f["name"] == "f"
    } == {"first", "second"}


def test_deep_recursion_still_fits(tmp_path):
    assert (
        installed(tmp_path, "run", "-q", HARM / "recursion_headroom.py").done.stdout
        == "990\n"
    )


@pytest.mark.parametrize(
    ("ending", "status", "is_whole"),
    [
        ("raise SystemExit(3)", 3, True),
        ("1 / 0", 1, True),
        ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT, True),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, True),
        (
            "atexit.register(os.kill, os.getpid(), signal.SIGTERM); sys.exit()",
            -signal.SIGTERM,
            True,
        ),
        # Stuck in C with the GIL held, as in a collective.
        (
            "subprocess.Popen(['sh', '-c', f'sleep 0.2; kill {os.getpid()}']); ctypes.PyDLL(None).sleep(300)",
            -signal.SIGTERM,
            True,
        ),
        ("os.kill(os.getpid(), signal.SIGHUP)", -signal.SIGHUP, False),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, False),
        ("os._exit(4)", 4, False),
        ("ctypes.string_at(0)", -signal.SIGSEGV, False),
    ],
)
def test_endings(tmp_path, ending, status, is_whole):
    program = f"""
    import atexit, ctypes, os, signal, subprocess, sys, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(1000):
        total = 1
    {ending}
    time.sleep(30)
    """
    result = run(tmp_path, program, status=status)
    deadline = time.monotonic() + (0 if is_whole else 30)
    while not (tmp_path / "p.json").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert result.line("total = 1")["hits"] == 1000
    assert result.codes == (set() if is_whole else {"incomplete"})


def test_a_second_ctrl_c_while_saving(tmp_path):
    result = run(tmp_path, HARM / "second_ctrl_c.py", status=-signal.SIGINT)
    assert result.line("while True")["hits"]
    assert f"{os.sep}syncprof{os.sep}" not in result.done.stderr


def test_a_killed_collector_costs_one_warning(tmp_path):
    result = run(
        tmp_path,
        KILL_COLLECTOR + "print(sum(range(10)))\nraise SystemExit(5)\n",
        status=5,
    )
    assert result.done.stdout == "45\n"
    assert result.done.stderr.count("warning") == 1
    assert "[collector-failed]" in result.done.stderr


def test_a_file_that_cannot_be_written_costs_one_warning(tmp_path):
    program = write(tmp_path, "import os\nos.mkdir('a.json')\nprint('done')\n")
    result = installed(tmp_path, "run", "-q", "-o", "a.json", "-o", "p.json", program)
    assert result.done.stdout == "done\n"
    assert result.done.stderr.count("[not-saved]") == 1
    assert result.profile


def test_a_failing_tool_says_one_line(tmp_path):
    path = f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", HARM / "tool_tracebacks.sh"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    said = [line for line in done.stderr.splitlines() if "saved" not in line]
    assert said[1::2] == ["2"] * 4
    assert all(line.startswith("syncprof") for line in said[::2])


@pytest.mark.parametrize(
    ("code", "flags", "program"),
    [
        ("window-missed", ["--skip", "50"], "import syncprof\nsyncprof.step()"),
        ("nothing-matched", ["-p", "json"], "pass"),
        (
            "options-conflict",
            [],
            "import syncprof\nsyncprof(skip=1)(lambda: 1)\nsyncprof(skip=2)(lambda: 2)",
        ),
    ],
)
def test_warnings_about_options(tmp_path, code, flags, program):
    assert run(tmp_path, program, *flags).done.stderr.count(f"[{code}]") == 1
