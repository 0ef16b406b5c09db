"""Programs on which a report once said something false."""

import re

import pytest

from support import FAULTS

ACCOUNT = FAULTS / "account"


def profiled(recorded, name, *flags):
    run = recorded.run(name, ACCOUNT / f"{name}.py", *flags)
    loop_s = run.result.profile.loop.unprofiled_s
    assert sum(run.profile["budget"].values()) == pytest.approx(loop_s, rel=1e-3)
    if "-p" not in flags:  # what was selected is listed whole
        assert len(run.text.splitlines()) < 75
    return run


def top_line(run):
    rows = [
        (row["critical_s"] or 0, row["line"], f["file"])
        for f in run.profile["functions"]
        for row in f["lines"]
    ]
    return max(rows)[1:]


def test_shares_under_a_callback_are_of_the_step(recorded):
    report = recorded.script(
        "callback_shares", ACCOUNT / "callback_share_of_profiled_only.py"
    ).report
    assert "GPU-bound" in report
    assert "time.sleep" not in report.split("Source")[1][:150]


def test_copies_are_transfer(recorded):
    run = profiled(recorded, "copies_called_gpu_bound")
    assert run.profile["verdict"] == "transfer-bound"
    assert run.profile["advice"][0]["code"] == "transfer"


def test_the_observed_copy_decides_the_kind(recorded):
    assert (
        profiled(recorded, "download_called_read").sync("data.to(")["kind"]
        == "download"
    )


def test_garbage_collection_is_named(recorded):
    run = profiled(recorded, "gc_pause_blamed_on_line")
    assert "gc.freeze()" in run.advice["gc"]["change"]
    assert "torch.compile" not in run.report


def test_code_that_runs_at_import_is_neither_step_nor_hotspot(recorded):
    run = profiled(recorded, "import_time_code_ranked", "-p", "transformers")
    assert run.profile["step_count"] == 20
    _, file = top_line(run)
    assert re.search(
        "modeling_gpt2|pytorch_utils|activations|masking|sdpa|cache_utils", file
    )


def test_backward_calls_are_steps(recorded):
    profile = profiled(
        recorded, "no_optimizer_no_steps", "--skip", "5", "--steps", "10"
    ).profile
    assert (profile["step_source"], profile["step_count"]) == ("backward", 10)


def test_the_closure_is_not_the_optimizers(recorded):
    (phase,) = [
        p
        for p in profiled(recorded, "optimizer_phase").profile["phases"]
        if p["name"] == "optimizer"
    ]
    assert phase["count"] == 10
    assert phase["wall_s"] < 0.1


def test_slow_steps_have_their_line(recorded):
    run = profiled(recorded, "periodic_slow_steps_hidden")
    slow = {
        step["index"]
        for step in run.profile["slow_steps"]
        if step["line"] == run.line("time.sleep")["line"]
    }
    assert slow == {5, 15, 25}
    assert "true speed" not in run.report


def test_a_range_in_backward_has_its_kernels(recorded):
    run = profiled(recorded, "range_in_backward_has_no_gpu")
    gpu = {row["name"]: row["gpu_s"] for row in run.profile["ranges"]}
    assert gpu["my_forward"] > 0
    assert gpu["my_backward"] == pytest.approx(2 * gpu["my_forward"], rel=0.05)


def test_copies_outside_the_loop_decide_nothing(recorded):
    run = profiled(recorded, "setup_copies_decide_verdict")
    assert run.profile["verdict"] == "host-bound"
    assert not {"sync", "transfer"} & set(run.advice)


def test_a_line_has_one_share(recorded):
    lines = profiled(recorded, "shares_disagree").text.splitlines()
    shares = {
        share
        for line in lines
        if "torch.cuda._sleep" in line
        for share in re.findall(r"\d+%", line)
    }
    assert len(shares) == 1
    assert not any("%" in line for line in lines if line.endswith("import torch"))


def test_set_up_is_no_hotspot(recorded):
    assert top_line(profiled(recorded, "weight_init_is_hotspot"))[0] == 19


def test_the_operand_that_synced_is_quoted(recorded):
    report = recorded.script("two_operands", ACCOUNT / "wrong_operand_shown.py").report
    assert "flag.any()" in report
    assert "flag.all()" in report
