"""Jobs that are already running: `attach`, and `report --watch`.

None of this needs torch.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import cli, line_of, python, write
from syncprof.ipc import handoff

SYNCPROF = [sys.executable, "-m", "syncprof"]
STANDBY = [*SYNCPROF, "run", "--standby"]
JOB = """
import os, sys, time
{imports}

{decorator}
def train():
    time.sleep(0.01)  # naps

def instruments():
    module = sys.modules.get("syncprof.runtime.controller")
    return module and module.controller.instruments

def main():
    print(os.getpid(), flush=True)
    while not os.path.exists("end"):
        train()  # loops
        {step}
        if os.path.exists("ask") and not instruments():
            os.remove("ask")
    print(sys.gettrace(), instruments())

main()
"""


def source(imports="import syncprof", decorator="", step="syncprof.step()"):
    return JOB.format(imports=imports, decorator=decorator, step=step)


def wait_until_not_recorded(folder):
    (folder / "ask").touch()
    deadline = time.monotonic() + 30
    while (folder / "ask").exists():
        assert time.monotonic() < deadline, "the job is still recorded"
        time.sleep(0.01)


def read_until(stream, marker):
    lines = itertools.takewhile(lambda line: marker not in line, stream)
    return "".join(lines)


@contextlib.contextmanager
def running(folder, command, text, **environment):
    """Afterwards it must end as if nothing had happened."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [*command, write(folder, text)]
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **environment},
        start_new_session=True,
        **pipes,
    ) as job:
        try:
            job.stdout.readline()
            yield job
            wait_until_not_recorded(folder)
            (folder / "end").touch()
            assert (job.communicate(timeout=30)[0], job.returncode) == (
                "None None\n",
                0,
            )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def attach(folder, job, *flags, **options):
    return cli(folder, "attach", job.pid, "-o", "p.json", *flags, **options)


def test_as_often_as_wanted(tmp_path):
    with running(tmp_path, STANDBY, source()) as job:
        assert not list(tmp_path.glob("*.json"))
        for steps in (5, 8):
            result = attach(tmp_path, job, "--steps", steps)
            assert (
                result.profile["step_count"],
                result.line("# naps")["hits"],
                result.codes,
            ) == (steps, steps, set())
            assert "# naps" in result.done.stdout
            assert result.line("# loops")["hits"] == steps
        began = time.monotonic()
        result = attach(
            tmp_path, job, "--seconds", "0.5", "-o", "p.html", "-o", "p.pt.trace.json"
        )
        assert 0.45 < result.profile["wall_s"] < time.monotonic() - began
        assert not result.codes
    assert sorted(path.name for path in tmp_path.glob("p.*")) == [
        "p.html",
        "p.json",
        "p.pt.trace.json",
    ]


def test_the_variable_and_decorators(tmp_path):
    with running(
        tmp_path,
        [sys.executable],
        source(decorator="@syncprof", step=""),
        SYNCPROF_STANDBY="1",
    ) as job:
        result = attach(tmp_path, job, "--steps", "4")
        assert [
            (function["name"], function["calls"])
            for function in result.profile["functions"]
        ] == [("train", 4)]


def test_it_covers_children_old_and_new(tmp_path):
    write(
        tmp_path,
        source(
            step="syncprof.step(), os.wait() if os.fork() else (load(), os._exit(0))",
            imports="import syncprof\ndef load():\n    return 1  # loads",
        ),
        "train.py",
    )
    with running(
        tmp_path,
        STANDBY,
        "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])",
    ) as job:
        result = attach(tmp_path, job, "--steps", "10")
        assert (
            result.profile["step_count"],
            result.line("# naps")["hits"],
            result.codes,
        ) == (10, 10, set())
        assert line_of(result.profile["children"][0], "# loads")["hits"] >= 9


def test_a_loop_in_another_thread(tmp_path):
    text = source().replace(
        "\nmain()",
        "\nimport threading\n(thread := threading.Thread(target=main)).start()\nthread.join()",
    )
    with running(tmp_path, STANDBY, text) as job:
        assert attach(tmp_path, job, "--steps", "5").line("# loops")["hits"] == 5


def test_standby_from_another_thread_says_that_it_cannot(tmp_path):
    text = "import threading\nthreading.Thread(target=lambda: print(__import__('syncprof').__name__)).start()"
    done = python(tmp_path, write(tmp_path, text), SYNCPROF_STANDBY="1").done
    assert done.stdout == "syncprof\n"
    assert "[not-standing-by]" in done.stderr


def test_an_unprepared_job(tmp_path):
    with running(tmp_path, [sys.executable], source(imports="", step="")) as job:
        if hasattr(sys, "remote_exec"):
            for _ in range(2):
                assert attach(tmp_path, job, "--steps", "5").line("# naps")["hits"] == 5
        else:
            assert "is not prepared" in attach(tmp_path, job, status=2).report


def test_a_job_that_does_not_answer(tmp_path):
    with running(tmp_path, STANDBY, source()) as job:
        job.send_signal(signal.SIGSTOP)
        assert "does not answer" in attach(tmp_path, job, status=2).report
        job.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_attach_that_is_interrupted(tmp_path, number):
    with running(tmp_path, STANDBY, source()) as job:
        command = [*SYNCPROF, "attach", str(job.pid), "--steps", "100000"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
            assert "recording 100000 steps" in first.stderr.readline()
            assert "another `syncprof attach`" in attach(tmp_path, job, status=2).report
            first.send_signal(number)
            assert "Traceback" not in first.communicate(timeout=10)[1]
        wait_until_not_recorded(tmp_path)
        assert attach(tmp_path, job, "--steps", "3").profile["step_count"] == 3


def test_it_takes_no_signal_of_a_scheduler_and_listens_nowhere(tmp_path):
    with running(tmp_path, STANDBY, source()) as job:
        caught = int(
            Path(f"/proc/{job.pid}/status").read_text().split("SigCgt:")[1].split()[0],
            16,
        )
        assert {number for number in range(1, 32) if caught >> (number - 1) & 1} == {
            signal.SIGINT,
            signal.SIGURG,
        }
        assert len(os.listdir(f"/proc/{job.pid}/fd")) == 3
        assert len(os.listdir(f"/proc/{job.pid}/task")) == 1


def test_a_listener_is_for_its_own_user(monkeypatch):
    name = handoff.new_address()
    with contextlib.closing(handoff.listen(name)) as listener:
        handoff.send(name, handoff.HELLO)
        assert list(handoff.accept_pending(listener)) == [
            (os.getpid(), handoff.HELLO, None)
        ]
        handoff.send(name, handoff.HELLO)
        monkeypatch.setattr(handoff.system, "geteuid", lambda: 54321)
        assert list(handoff.accept_pending(listener)) == []
        with pytest.raises(PermissionError):
            handoff.send(name, handoff.HELLO)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["attach", 2**22 + 1], "there is no process"),
        (["attach", "train.py"], "invalid int"),
        (["attach", "0", "--steps=2", "--seconds=1"], "either --steps"),
        (
            ["run", "--standby", "--steps=2", "-c", "pass"],
            "give the other options to `syncprof attach`",
        ),
    ],
)
def test_bad_requests(tmp_path, arguments, message):
    assert message in cli(tmp_path, *arguments, status=2).report


def test_watching_a_run_until_it_ends(tmp_path):
    command = [*SYNCPROF, "run", "-q", "-o", "p.json", write(tmp_path, source())]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        watch = [*SYNCPROF, "report", "--watch", "p.json"]
        with subprocess.Popen(
            watch, cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as watcher:
            try:
                snapshot = read_until(watcher.stdout, "Saved at")
                assert (
                    "being recorded already" in attach(tmp_path, job, status=2).report
                )
            finally:
                (tmp_path / "end").touch()
            last = watcher.communicate(timeout=30)[0].rpartition("Saved at")[2]
    assert "snapshot" in snapshot
    assert "# naps" in snapshot
    assert "# naps" in last
    assert "snapshot" not in last
    assert watcher.returncode == 0
    assert not json.loads((tmp_path / "p.json").read_text())["warnings"]
