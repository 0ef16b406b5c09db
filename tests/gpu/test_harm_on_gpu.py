"""With torch and a GPU, the program still cannot tell, and each way of measuring fails
aloud.
"""

import pytest

from support import FAULTS, gpu_program, launcher, python, run_on_gpu

HARM = FAULTS / "harm"
STEP = "for _ in range(5):\n    torch.cuda._sleep(5 * MS)\n    x.sum().item()\n"


@pytest.mark.parametrize(
    "name",
    [
        "blind_gate",
        "gate_in_a_pipe",
        "import_after_blocks",
        "long_side_stream",
        "many_blocks",
        "own_gpu_trace",
    ],
)
def test_programs_that_check_themselves(tmp_path, name):
    assert (
        "Traceback"
        not in python(tmp_path, HARM / f"{name}.py", prefix=launcher()).done.stderr
    )


def test_a_guard_does_not_narrow_a_run(tmp_path):
    run = run_on_gpu(tmp_path, HARM / "guard_narrows_run.py")
    assert run.line("_sleep")["hits"] == 40
    assert run.sync("x.item()")["waited_on"][0]["line"] == 12


def test_sigterm_behind_stuck_gpu_work_saves_what_there_is(tmp_path):
    ending = "import os, subprocess\nsubprocess.Popen(['sh', '-c', f'sleep 0.3; kill {os.getpid()}'])\n"
    run = run_on_gpu(
        tmp_path,
        gpu_program(STEP + ending + "torch.cuda._sleep(60_000 * MS)\nx.sum().item()"),
        status=-15,
    )
    assert run.line("_sleep(5 * MS)")["launches"] == 5
    assert "incomplete" in run.codes
    assert run.profile["wall_s"] < 50


@pytest.mark.parametrize(
    ("code", "flags", "before", "settings"),
    [
        ("syncs-unseen", ["--gpu", "events"], "", {"SYNCPROF_GPU_TRACE": "0"}),
        (
            "ops-unavailable",
            ["--ops"],
            "with torch.profiler.profile():\n    x + 1\n",
            {},
        ),
        ("records-dropped", [], "", {"SIMGPU_DROP_SHARE": "0.3"}),
        ("cupti-fallback", [], "", {"SIMGPU_SKEW_US": "-60000000"}),
        (
            "memory-unavailable",
            ["--memory"],
            "",
            {"SYNCPROF_GPU_TRACE": "0"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_warnings(tmp_path, code, flags, before, settings):
    run = run_on_gpu(tmp_path, gpu_program(before + STEP), *flags, **settings)
    assert code in run.codes
    assert run.line("_sleep(5 * MS)")["hits"] == 5


def test_a_block_inside_a_capture_makes_no_cuda_call(tmp_path):
    program = """
    import syncprof
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with syncprof(output="p.json", gpu="events"):
            y = x + 1
    graph.replay()
    """
    (tmp_path / "program.py").write_text(gpu_program(program))
    assert "gpu-failed" in python(tmp_path, "program.py", prefix=launcher()).codes


def test_ranges_on_a_build_without_nvtx(tmp_path):
    program = "import torch, syncprof\ntorch.backends.cuda.is_built = lambda: False\nwith syncprof(nvtx=True, output='p.json'):\n    pass\n"
    (tmp_path / "program.py").write_text(program)
    assert "nvtx-unavailable" in python(tmp_path, "program.py").codes
