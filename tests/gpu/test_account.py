"""Programs on which a report once said something false."""

import re

import pytest

from crowding import on_live_clocks
from support import FAULTS, cli, launcher, python, run_on_gpu

ACCOUNT = FAULTS / "account"


def profiled(folder, name, *flags):
    run = run_on_gpu(folder, ACCOUNT / f"{name}.py", *flags)
    assert sum(run.profile["budget"].values()) == pytest.approx(
        run.profile["loop"]["seconds"], rel=1e-3
    )
    assert (
        "-p" in flags or len(run.done.stderr.splitlines()) < 75
    )  # what was chosen is listed whole
    return run


def imported(folder, name, trace, *arguments):
    python(folder, ACCOUNT / f"{name}.py", *arguments, prefix=launcher())
    return cli(folder, "import", "-o", "p.json", f"{trace}.trace.json")


def top_line(run):
    rows = [
        (row["loop_s"] or 0, row["line"], f["file"])
        for f in run.profile["functions"]
        for row in f["lines"]
    ]
    return max(rows)[1:]


def test_queued_work_belongs_to_the_steps(tmp_path):
    profile = imported(tmp_path, "busy_gpu_called_host_bound", "backlog").profile
    assert profile["verdict"] == "gpu-bound" and profile["evidence"]["busy"] > 0.9


def test_a_few_launches_fill_no_queue(tmp_path):
    assert (
        "launch queue"
        not in imported(tmp_path, "wait_moves_to_launch_queue", "few").report
    )


def test_shares_under_a_callback_are_of_the_step(tmp_path):
    report = python(
        tmp_path, ACCOUNT / "callback_share_of_profiled_only.py", prefix=launcher()
    ).report
    assert "GPU-bound" in report and "time.sleep" not in report.split("Source")[1][:150]


def test_copies_are_transfer(tmp_path):
    run = profiled(tmp_path, "copies_called_gpu_bound")
    assert (
        run.profile["verdict"] == "transfer-bound"
        and run.profile["advice"][0]["code"] == "transfer"
    )


def test_the_observed_copy_decides_the_kind(tmp_path):
    assert (
        profiled(tmp_path, "download_called_read").sync("data.to(")["kind"]
        == "download"
    )


def test_garbage_collection_is_named(tmp_path):
    run = profiled(tmp_path, "gc_pause_blamed_on_line")
    assert (
        "gc.freeze()" in run.advice["gc"]["change"]
        and "torch.compile" not in run.report
    )


def test_code_that_runs_at_import_is_neither_step_nor_hotspot(tmp_path):
    def check():
        run = profiled(tmp_path, "import_time_code_ranked", "-p", "transformers")
        assert run.profile["step_count"] == 20
        assert re.search(
            "modeling_gpt2|pytorch_utils|activations|masking|sdpa|cache_utils",
            top_line(run)[1],
        )

    on_live_clocks(check)


def test_backward_calls_are_steps(tmp_path):
    profile = profiled(
        tmp_path, "no_optimizer_no_steps", "--skip", "5", "--steps", "10"
    ).profile
    assert (profile["step_source"], profile["step_count"]) == ("backward", 10)


def test_the_closure_is_not_the_optimizers(tmp_path):
    (phase,) = [
        p
        for p in profiled(tmp_path, "optimizer_phase").profile["phases"]
        if p["name"] == "optimizer"
    ]
    assert phase["count"] == 10 and phase["wall_s"] < 0.1


def test_slow_steps_have_their_line(tmp_path):
    run = profiled(tmp_path, "periodic_slow_steps_hidden")
    slow = {
        step["index"]
        for step in run.profile["slow_steps"]
        if step["line"] == run.line("time.sleep")["line"]
    }
    assert slow == {5, 15, 25} and "true speed" not in run.report


@pytest.mark.parametrize("is_trace", [False, True])
def test_a_range_in_backward_has_its_kernels(tmp_path, is_trace):
    name = "range_in_backward_has_no_gpu"
    run = (
        imported(tmp_path, name, "range", "trace")
        if is_trace
        else profiled(tmp_path, name)
    )
    gpu = {row["name"]: row["gpu_s"] for row in run.profile["ranges"]}
    assert (
        gpu["my_backward"] == pytest.approx(2 * gpu["my_forward"], rel=0.05)
        and gpu["my_forward"]
    )


def test_copies_outside_the_loop_decide_nothing(tmp_path):
    run = profiled(tmp_path, "setup_copies_decide_verdict")
    assert run.profile["verdict"] == "host-bound" and not {"sync", "transfer"} & set(
        run.advice
    )


def test_a_line_has_one_share(tmp_path):
    lines = profiled(
        tmp_path, "shares_disagree", "-o", "p.txt"
    ).done.stderr.splitlines()
    shares = {
        share
        for line in lines
        if "torch.cuda._sleep" in line
        for share in re.findall(r"\d+%", line)
    }
    assert len(shares) == 1 and not any(
        "%" in line for line in lines if line.endswith("import torch")
    )


def test_set_up_is_no_hotspot(tmp_path):
    assert top_line(profiled(tmp_path, "weight_init_is_hotspot"))[0] == 19


def test_the_operand_that_synced_is_quoted(tmp_path):
    report = python(
        tmp_path, ACCOUNT / "wrong_operand_shown.py", prefix=launcher()
    ).report
    assert "flag.any()" in report and "flag.all()" in report
