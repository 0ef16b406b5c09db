"""Each piece of advice is given where it applies, and no longer once it has been followed."""

import re

import pytest

from remedies import REMEDIES, profiled
from support import EXAMPLES, FAULTS, cli, run_on_gpu

ADVICE = FAULTS / "advice"


@pytest.mark.parametrize("code", REMEDIES)
def test_advice_ends_once_it_is_followed(tmp_path, code):
    before = profiled(tmp_path, code, False)
    assert before.advice[code]["source"] and before.advice[code]["change"]
    (tmp_path / "p.json").rename(tmp_path / "before.json")
    assert code not in profiled(tmp_path, code, True).advice
    assert f"Resolved: {code}" in cli(tmp_path, "diff", "before.json", "p.json").report


def test_a_checkpoint_gets_no_compile_advice(tmp_path):
    run = run_on_gpu(tmp_path, ADVICE / "checkpoint_gets_compile_advice.py")
    assert (
        "torch.save" in run.advice["checkpoint"]["source"]
        and "torch.compile" not in run.report
    )


def test_a_list_index_gets_a_slice(tmp_path):
    fix = run_on_gpu(tmp_path, ADVICE / "list_index_advice.py").sync("last =")["fix"]
    assert "x[:, -1:]" in fix and "pin" not in fix


def test_a_loader_is_offered_once(tmp_path):
    run = run_on_gpu(tmp_path, ADVICE / "loader_gets_compile_advice.py")
    about_loading = [
        item
        for item in run.profile["advice"]
        if re.search(r"DataLoader|0\.045", item["source"])
    ]
    assert [(item["code"], item["source"]) for item in about_loading] == [
        ("loader", "time.sleep(0.045)")
    ]
    assert "a sample takes" in run.report and "lines are not seen" not in run.report


def test_an_evaluation_loaders_workers_are_not_taken_for_the_training_loaders(tmp_path):
    program = (ADVICE / "loader_gets_compile_advice.py").read_text()
    program = program.replace(
        "optimizer = ", "next(iter(torch.utils.data.DataLoader(Slow())))\noptimizer = "
    )
    advice = run_on_gpu(tmp_path, program).advice["loader"]
    assert (
        "num_workers=0" not in advice["evidence"] and "more workers" in advice["change"]
    )


def test_a_softmax_between_the_products_of_two_steps_is_not_attention(tmp_path):
    assert (
        "attention" not in run_on_gpu(tmp_path, EXAMPLES / "misleading_item.py").advice
    )


def test_a_librarys_sync_gets_its_switch(tmp_path):
    run = run_on_gpu(tmp_path, ADVICE / "trainer_sync_has_a_switch.py")
    worst = max(run.profile["syncs"], key=lambda sync: sync["loop_blocked_s"] or 0)
    assert (
        "isnan" in worst["site"]["expression"]
        and "logging_nan_inf_filter=False" in worst["fix"]
    )
    followed = {
        function["name"]
        for function in run.profile["functions"]
        if function["is_followed"]
    }
    assert {"Trainer.training_step", "GPT2MLP.forward"} <= followed
