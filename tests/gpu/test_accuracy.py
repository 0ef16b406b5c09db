"""Scores against the simulator's own log of what ran, and checks on work of known length."""

import pytest

from support import CASES, PROGRAMS, gpu_program, run_on_gpu, score

EVERY = sorted([*CASES.glob("*.py"), *PROGRAMS.glob("*.py")])
# An event places a wait to within some 50 µs, which is much of a function that does nothing else.
BRACKETED = [path for path in EVERY if path.stem != "asyncio_tasks"]
INFERRED = {
    "full_queue",
    "deep_queue",
    "copies_and_frees",
}  # waits that events mode can only infer


def each(programs, alone):
    """`alone` is the one whose score a single stall of the machine can spoil."""
    return [
        pytest.param(
            path, id=path.stem, marks=[pytest.mark.alone] * (path.stem == alone)
        )
        for path in programs
    ]


@pytest.mark.parametrize("program", each(EVERY, alone="asyncio_tasks"))
def test_default_mode(tmp_path, program):
    run = score(tmp_path, program, {"adjusted": 0.02, "gpu": 0.01})
    assert run.profile["gpu_mode"] == "kernels"
    assert not run.codes
    verdicts = {
        "item_hotspot": "gpu-bound",
        "starved_gpu": "input-bound",
        "removable_sync": "sync-bound",
    }
    if program.stem in verdicts:
        assert run.profile["verdict"] == verdicts[program.stem]
    assert sum(run.profile["budget"].values()) == pytest.approx(
        run.profile["loop"]["seconds"], rel=1e-3
    )
    assert run.profile["gpu_coverage"] == 1


@pytest.mark.parametrize("program", each(BRACKETED, alone="deep_queue"))
def test_events_mode(tmp_path, program):
    run = score(
        tmp_path,
        program,
        {"adjusted": 0.15 if program.stem in INFERRED else 0.05},
        "--gpu",
        "events",
    )
    assert run.profile["gpu_mode"] == "events"
    assert not any(
        row["kernels"]
        for function in run.profile["functions"]
        for row in function["lines"]
    )


@pytest.mark.parametrize(
    ("program", "setting"),
    [
        (CASES / "side_stream.py", {"SIMGPU_SKEW_US": "-200"}),
        (CASES / "full_queue.py", {"SIMGPU_SKEW_US": "-200"}),
        (CASES / "item_hotspot.py", {"SIMGPU_SKEW_US": "200"}),
        (PROGRAMS / "graphs_and_events.py", {"SIMGPU_OLD_CUPTI": "1"}),
    ],
)
def test_skewed_clocks_and_older_records(tmp_path, program, setting):
    score(tmp_path, program, {"adjusted": 0.02, "gpu": 0.01}, **setting)


DEVICES = [
    {"SIMGPU_LAUNCH_US": "3", "SIMGPU_WAKE_US": "5", "SIMGPU_QUEUE_DEPTH": "1800"},
    {
        "SIMGPU_LAUNCH_US": "17",
        "SIMGPU_WAKE_US": "500",
        "SIMGPU_QUEUE_DEPTH": "256",
        "SIMGPU_TRACE_QUERIES": "1",
    },
    {"SIMGPU_WAKE_US": "2000"},
]


@pytest.mark.parametrize("device", DEVICES, ids=["quick", "shallow", "sleepy"])
@pytest.mark.parametrize("program", ["full_queue", "item_hotspot"])
def test_other_devices(tmp_path, program, device):
    score(tmp_path, CASES / f"{program}.py", {"adjusted": 0.01}, **device)


@pytest.mark.parametrize("program", ["full_queue", "side_stream"])
def test_torch_profiler_as_the_source(tmp_path, program):
    run = score(
        tmp_path,
        CASES / f"{program}.py",
        {"adjusted": 0.02},
        SYNCPROF_GPU_SOURCE="kineto",
    )
    assert run.profile["environment"]["gpu source"] == "kineto"


@pytest.mark.parametrize(
    "fault", [{"SIMGPU_DEAD_AFTER_EMPTY": "1"}, {"SIMGPU_GRAPH_ID_SHIFT": "3"}], ids=str
)
def test_faults_of_later_cupti_sessions_are_never_met(tmp_path, fault):
    assert not score(
        tmp_path,
        PROGRAMS / "graphs_and_events.py",
        {"adjusted": 0.02, "gpu": 0.01},
        **fault,
    ).codes


KNOWN = gpu_program("""
@profile
def step():
    torch.cuda._sleep(20 * MS)  # long
    time.sleep(0.005)
    torch.cuda._sleep(10 * MS)  # short
    x.sum().item() or torch.cuda._sleep(MS) or 0  # waits, then launches

torch.cuda._sleep(50 * MS)
for _ in range(10):
    step()
""")


@pytest.mark.parametrize("mode", ["kernels", "events"])
def test_known_work(tmp_path, mode):
    run = run_on_gpu(tmp_path, KNOWN, "--gpu", mode)
    assert run.line("# long")["gpu_s"] == pytest.approx(0.2, rel=0.1)
    assert run.line("# short")["caused_s"] == pytest.approx(0.1, rel=0.15)
    assert run.line("time.sleep")["blocked_s"] == 0
    assert run.sync("# waits")["count"] == 10
    assert run.sync("# waits")["waited_on"][0]["line"] == run.line("# long")["line"]
    assert run.profile["outside"]["caused_s"] > 0.02
    rows = run.profile["functions"][0]["lines"]
    caused = sum(row["caused_s"] for row in rows) + run.profile["outside"]["caused_s"]
    assert caused == pytest.approx(run.profile["blocked_s"], rel=1e-6)


def test_sync_mode_charges_each_line_its_own_work(tmp_path):
    run = run_on_gpu(tmp_path, KNOWN, "--gpu", "sync")
    assert run.line("# long")["adjusted_s"] == pytest.approx(0.2, rel=0.25)
    assert run.line("# waits")["adjusted_s"] < 0.1
    assert "destroys overlap" in " ".join(run.done.stderr.split())


def test_off_mode_measures_no_gpu_figure(tmp_path):
    run = run_on_gpu(tmp_path, KNOWN, "--gpu", "off")
    row = run.line("# waits")
    assert (row["gpu_s"], row["blocked_s"], run.profile["verdict"]) == (
        None,
        None,
        None,
    )
    assert row["adjusted_s"] == row["wall_s"] > 0.15
