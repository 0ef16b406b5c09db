"""A report says how a job failed, and gives no advice about its set-up."""

from support import FAULTS, run_on_gpu

OUT_OF_MEMORY = """
import torch

def grow():
    return torch.empty(2**42, device="cuda")

try:
    grow()
except torch.cuda.OutOfMemoryError:
    {handling}
"""


def test_a_crash_in_set_up_gets_no_bottleneck_or_advice(tmp_path):
    run = run_on_gpu(
        tmp_path, FAULTS / "steps" / "crash_in_setup_gets_advice.py", status=1
    )
    assert run.profile["verdict"] is None
    assert not run.profile["advice"]
    assert "The program failed before its first step" in run.report


def test_running_out_of_memory_is_reported_with_its_line(tmp_path):
    source = OUT_OF_MEMORY.format(handling="raise SystemExit(3)")
    run = run_on_gpu(tmp_path, source, status=3)
    failure = run.profile["out_of_memory"]
    assert (failure["place"]["line"], failure["requested_bytes"]) == (4, 2**44)
    assert "Out of GPU memory at line 4, asking for 16384GiB." in run.report


def test_a_program_that_recovers_has_not_run_out_of_memory(tmp_path):
    run = run_on_gpu(tmp_path, OUT_OF_MEMORY.format(handling="pass"))
    assert run.profile["out_of_memory"] is None
