"""Fallbacks, other profilers, long runs, windows of steps, compiled code and children."""

import json
import signal

import pytest

from support import (
    CASES,
    EXAMPLES,
    LONG_RUN,
    cli,
    gpu_program,
    launcher,
    line_of,
    python,
    run_on_gpu,
    score,
    write,
)


def test_falls_back_when_cupti_is_taken(tmp_path):
    run = score(
        tmp_path, CASES / "item_hotspot.py", {"adjusted": 0.05}, SIMGPU_CUPTI_BUSY="1"
    )
    assert (run.profile["gpu_mode"], run.codes) == ("events", {"cupti-unavailable"})
    assert run.done.stderr.count("cupti-unavailable") == 1


THEIRS = {
    "during": "step()\nwith profiler() as theirs:\n    step(); step()\nstep()",
    "before": "with profiler() as theirs:\n    syncprof(step)(); step()\nstep(); step()",
    "warming up": """
with profiler(schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)) as theirs:
    __import__("gc").freeze()
    for _ in range(4):
        syncprof(step)(); theirs.step()""",
}


@pytest.mark.parametrize("when", THEIRS)
def test_the_programs_own_profiler_keeps_its_data(tmp_path, when):
    program = (
        gpu_program("""
    import functools, syncprof
    profiler = torch.profiler.profile
    syncprof = syncprof(output="p.json")

    def step():
        torch.cuda._sleep(20 * MS)  # work
        x.sum().item()
    """)
        + ("syncprof(step)\n" if when == "during" else "")
        + THEIRS[when]
    )
    program += "\nprint(sum('spin' in event.name for event in theirs.events()))"
    run = python(tmp_path, write(tmp_path, program), prefix=launcher())
    assert run.done.stdout.split() == ["2"]
    assert run.codes == {"profiler-conflict"}
    assert run.line("# work")["caused_s"] == pytest.approx(0.08, rel=0.15)


@pytest.mark.parametrize(
    ("source", "limit", "coverage"),
    [("cupti", 0.005, (1, 1)), ("kineto", 0.05, (0.05, 0.8))],
)
def test_a_long_run(tmp_path, source, limit, coverage):
    run = score(
        tmp_path,
        LONG_RUN,
        {"adjusted": limit, "gpu": limit},
        SYNCPROF_GPU_SOURCE=source,
    )
    assert coverage[0] <= run.profile["gpu_coverage"] <= coverage[1]
    assert (run.line("add_")["hits"], run.sync("item")["per_step"]) == (180_000, 1)
    assert run.sync("item")["count"] == pytest.approx(
        3000, rel=0 if source == "cupti" else 0.01
    )  # windows are scaled
    caused = (
        sum(row["caused_s"] for row in run.profile["functions"][0]["lines"])
        + run.profile["outside"]["caused_s"]
    )
    assert caused == pytest.approx(run.profile["blocked_s"], rel=1e-6)


def test_an_unedited_script_has_steps_and_saves_when_the_window_ends(tmp_path):
    program = gpu_program("""
    import os, sys
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        torch.cuda._sleep(10 * MS)  # work
        model(x.view(4, 4)).sum().backward()
        x.sum().item()
        optimizer.step()
    print(os.path.exists("p.json"), sys.gettrace())
    """)
    run = run_on_gpu(tmp_path, program, "--skip", "3", "--steps", "5")
    assert run.done.stdout.split() == ["True", "None"]
    assert [step["index"] for step in run.profile["steps"]] == [3, 4, 5, 6, 7]
    assert (run.line("# work")["hits"], run.profile["step_source"]) == (5, "optimizer")
    assert run.line("# work")["gpu_s"] == pytest.approx(0.05, rel=0.1)


def test_a_torch_schedule_is_accepted(tmp_path):
    program = gpu_program("""
    import syncprof

    @syncprof(schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2), output="p.json")
    def step():
        torch.cuda._sleep(5 * MS)  # work
        x.sum().item()

    for _ in range(20):
        step()
        syncprof.step()
    """)
    run = python(tmp_path, write(tmp_path, program), prefix=launcher())
    assert (
        run.line("# work")["hits"],
        run.profile["step_count"],
        run.profile["step_source"],
    ) == (4, 4, "explicit")


def test_early_steps_that_look_fast_are_explained(tmp_path):
    run = run_on_gpu(
        tmp_path,
        gpu_program("""
    @profile
    def step():
        torch.cuda._sleep(20 * MS)
        for _ in range(150):
            x.add_(1)

    for _ in range(25):
        step()
    """),
    )
    assert "look fast and later ones slow" in " ".join(run.done.stderr.split())


def test_operators_backward_cost_and_ranges(tmp_path):
    run = run_on_gpu(tmp_path, CASES / "backward_thread.py", "--ops")
    for layer in ("self.wide(x)", "self.narrow(x)"):
        assert run.line(layer)["backward_s"] == pytest.approx(
            2 * run.line(layer)["gpu_s"], rel=0.15
        )
        assert run.line(layer)["operators"][0]["name"] == "aten::linear"
    backward = run.line("loss.backward")["gpu_s"]
    for table in ("ranges", "phases"):
        assert next(row for row in run.profile[table] if row["name"] == "backward")[
            "gpu_s"
        ] == pytest.approx(backward)


def test_memory_and_running_out_of_it(tmp_path):
    program = """
    import torch
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")

    @profile
    def fill():
        kept = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
        torch.empty(128 << 20, dtype=torch.uint8, device="cuda").sum
        print(torch.cuda.max_memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20)
        torch.empty(1 << 42, device="cuda")

    fill()
    """
    run = run_on_gpu(tmp_path, program, "--memory", status=1)
    assert run.done.stdout.split() == ["1024", "1024"]
    assert (
        run.line("kept =")["allocated_bytes"],
        run.line(".sum")["allocated_bytes"],
    ) == (256 << 20, 0)
    assert run.line(".sum")["peak_bytes"] == 384 << 20
    assert (
        "Out of GPU memory at line 9" in run.done.stderr
        and "held by line 6 (256MiB)" in run.done.stderr
    )


def test_a_block_with_work_pending_and_the_trace_round_trip(tmp_path):
    program = gpu_program("""
    import syncprof

    torch.cuda._sleep(400 * MS)
    with syncprof(output=["p.json", "x.pt.trace.json"]) as session:
        x.sum().item()  # first
        for _ in range(5):
            torch.cuda._sleep(20 * MS)  # work
            x.sum().item()  # second
    print(session.profile.gpu_mode)
    """)
    run = python(tmp_path, write(tmp_path, program), prefix=launcher())
    assert run.done.stdout.split() == ["kernels"]
    assert run.line("# first")["adjusted_s"] < 0.2 * run.line("# first")["wall_s"]
    cli(tmp_path, "import", "x.pt.trace.json", "-o", "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for text in ("# work", "# second"):
        for figure in ("hits", "wall_s", "blocked_s", "caused_s", "gpu_s"):
            assert line_of(again, text)[figure] == pytest.approx(
                run.line(text)[figure], rel=0.01, abs=5e-4
            )


@pytest.mark.parametrize("mode", ["kernels", "events"])
def test_an_exported_trace_opens_in_other_tools(tmp_path, mode):
    run = run_on_gpu(
        tmp_path,
        CASES / "backward_thread.py",
        "--gpu",
        mode,
        "-o",
        "logs/x.pt.trace.json",
    )
    loaders = """
    import json
    from hta.trace_analysis import TraceAnalysis
    from torch_tb_profiler.profiler.data import RunProfileData

    print(TraceAnalysis(trace_dir="logs").get_temporal_breakdown(visualize=False)["compute_time(us)"][0] / 1e6)
    data = RunProfileData.parse("worker", 0, "logs/x.pt.trace.json", "logs")
    print(sum(kernel.duration for kernel in data.tid2tree and data.kernel_list_groupby_name_op and
              [event for event in data.events if event.type == "Kernel"]) / 1e6)
    """
    for seconds in python(
        tmp_path, write(tmp_path, loaders, "load.py")
    ).done.stdout.split()[-2:]:
        assert float(seconds) == pytest.approx(run.profile["gpu_busy_s"], rel=0.15)
    events = json.loads((tmp_path / "logs/x.pt.trace.json").read_text())["traceEvents"]
    assert {"ac2g", "wait"} == {event["cat"] for event in events if event["ph"] == "f"}
    cli(tmp_path, "import", "logs", "-o", "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    assert line_of(again, "loss.backward")["adjusted_s"] == pytest.approx(
        run.line("loss.backward")["adjusted_s"], rel=0.05
    )


def test_from_torch_profiler(tmp_path):
    program = gpu_program("""
    import syncprof

    def work():
        torch.cuda._sleep(20 * MS)
        return x.sum().item()

    with torch.profiler.profile(with_stack=True) as theirs:
        work()
    syncprof.from_torch_profiler(theirs, output="p.json")
    with torch.profiler.profile(on_trace_ready=syncprof.from_torch_profiler):
        work()
    """)
    run = python(tmp_path, write(tmp_path, program), prefix=launcher())
    assert run.line("_sleep(20")["caused_s"] > 0.012
    assert run.sync("return x.sum")["kind"] == "read"
    assert run.done.stderr.count("imported trace") == 2


def test_nvtx_ranges_name_lines(tmp_path):
    program = gpu_program("""
    from syncprof.model.stacks import parse_line_label
    seen, start = [], torch.cuda.nvtx.range_start
    torch.cuda.nvtx.range_start = lambda label: (seen.append(label), start(label))[1]

    @profile
    def step():
        x.add_(1)

    step()
    print([parse_line_label(label).scope.name for label in seen][-1])
    """)
    assert run_on_gpu(tmp_path, program, "--nvtx").done.stdout.split() == ["step"]


def test_termination_during_a_wait_still_saves(tmp_path):
    program = gpu_program("""
    import os, threading
    threading.Timer(0.2, os.kill, (os.getpid(), 15)).start()
    torch.cuda._sleep(3000 * MS)  # work
    x.sum().item()
    print("not reached")
    """)
    run = run_on_gpu(tmp_path, program, status=-signal.SIGTERM)
    assert run.line("# work")["gpu_s"] == pytest.approx(3, rel=0.1)
    assert run.done.stdout == ""


def test_doctor(tmp_path):
    output = cli(
        tmp_path, "doctor", "-o", "bug.json", prefix=launcher(), status=None
    ).done.stdout
    rows = {
        line.split()[0]: line.split() for line in output.splitlines() if line.strip()
    }
    assert rows["recorder"][1] == "C"
    assert all(
        float(rows[mode][1].rstrip("%")) < 20
        for mode in ("cupti", "kineto", "events", "sync")
    )
    assert float(rows["off"][1].rstrip("%")) > 80
    saved = json.loads((tmp_path / "bug.json").read_text())
    assert (
        all(result["used"] == source for source, result in saved["sources"].items())
        and saved["environment"]["torch"]
    )


@pytest.mark.parametrize(
    ("example", "says"),
    [
        ("misleading_item", "looks like the hotspot"),
        ("blocking_upload", "upload sync"),
        ("full_queue", "full launch queue"),
        ("slow_loader", "num_workers=0"),
        ("removable_sync", "Sync-bound"),
        ("side_stream", "waited for line"),
        ("hidden_sync", "grad_scaler.py"),
    ],
)
def test_example(tmp_path, example, says):
    assert says in " ".join(
        run_on_gpu(tmp_path, EXAMPLES / f"{example}.py").done.stderr.split()
    )


def test_a_late_phase_and_a_rare_sync_are_on_record(tmp_path):
    program = gpu_program("""
    @profile
    def main():
        for step in range(800):
            for _ in range(200):
                x.add_(1)
            if step == 700:
                x.sum().item()  # rare
        for _ in range(50):
            torch.cuda._sleep(10 * MS)  # validation
            x.sum().item()

    main()
    """)
    run = run_on_gpu(tmp_path, program)
    assert (run.profile["gpu_coverage"], run.sync("# rare")["count"]) == (1, 1)
    # None is lost. One at the very edge of its line can count for the next.
    assert (
        sum(line["launches"] for line in run.profile["functions"][0]["lines"])
        == 160_000 + 2 + 50 * 3
    )
    assert run.line("add_")["launches"] >= 159_990
    assert run.line("# validation")["gpu_s"] == pytest.approx(0.5, rel=0.1)
