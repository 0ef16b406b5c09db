"""Fallbacks, windows of steps, memory, other profilers and NVTX."""

import signal

from support import (
    cli,
    gpu_program,
    run_on_gpu,
    script_on_gpu,
)


def test_the_debug_log_says_what_was_chosen_and_why(tmp_path):
    run = run_on_gpu(
        tmp_path, gpu_program(""), SIMGPU_CUPTI_BUSY="1", SYNCPROF_DEBUG="1"
    )
    log = [
        line.removeprefix("syncprof: debug: ")
        for line in run.done.stderr.splitlines()
        if "debug:" in line
    ]
    recorder, first, fallback = log
    assert recorder.startswith("line recorder: C, ")
    assert first == "GPU backend: cupti, since gpu is auto"
    assert fallback.startswith(
        "GPU backend: events, since gpu is auto, and cupti cannot be used (CUPTI refused"
    )
    assert run.profile["gpu_mode"] == "events"
    assert run.done.stderr.count("cupti-unavailable") == 1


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
    assert [kernel["count"] for kernel in run.line("# work")["kernels"]] == [5]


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
    run = script_on_gpu(tmp_path, program)
    assert (
        run.line("# work")["hits"],
        run.profile["step_count"],
        run.profile["step_source"],
    ) == (4, 4, "explicit")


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
    assert "Out of GPU memory at line 9" in run.report
    assert "held by line 6 (256MiB)" in run.report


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
    run = script_on_gpu(tmp_path, program)
    assert run.line("_sleep(20")["launches"] == 1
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
    torch.cuda._sleep(1500 * MS)  # work
    threading.Timer(0.2, os.kill, (os.getpid(), 15)).start()
    x.sum().item()
    time.sleep(60)
    print("not reached")
    """)
    run = run_on_gpu(tmp_path, program, status=-signal.SIGTERM)
    assert run.line("# work")["launches"] == 1
    assert not run.codes
    assert run.done.stdout == ""


def test_doctor_without_a_gpu(tmp_path):
    run = cli(tmp_path, "doctor", "-o", "p.json", CUDA_VISIBLE_DEVICES="")
    assert "No self-test: torch finds no GPU" in run.report
    assert run.profile["environment"]["recorder"] == "C"
    assert run.profile["environment"]["torch"]
    assert run.profile["sources"] == {}
