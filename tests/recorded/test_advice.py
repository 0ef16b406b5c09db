"""Each recommendation is made where it applies, and no longer once it has been
followed.
"""

import re

import pytest

from remedies import REMEDIES, program_for
from support import FAULTS, cli

ADVICE = FAULTS / "advice"


@pytest.mark.parametrize("code", REMEDIES)
def test_advice_ends_once_it_is_followed(recorded, tmp_path, code):
    runs = {}
    for stage, followed in (("before", False), ("after", True)):
        source, settings = program_for(code, followed)
        runs[stage] = recorded.run(
            f"advice.{code}.{stage}", source, "--skip", "4", **settings
        )
        runs[stage].result.profile.save(tmp_path / f"{stage}.json")
    assert runs["before"].advice[code]["source"]
    assert runs["before"].advice[code]["change"]
    assert code not in runs["after"].advice
    assert (
        f"Resolved: {code}" in cli(tmp_path, "diff", "before.json", "after.json").report
    )


def test_a_checkpoint_gets_no_compile_advice(recorded):
    run = recorded.run("checkpoint_saves", ADVICE / "checkpoint_gets_compile_advice.py")
    assert "torch.save" in run.advice["checkpoint"]["source"]
    assert "torch.compile" not in run.report


def test_a_list_index_gets_a_slice(recorded):
    fix = recorded.run("list_index", ADVICE / "list_index_advice.py").sync("last =")[
        "fix"
    ]
    assert "x[:, -1:]" in fix
    assert "pin" not in fix


def test_a_loader_is_offered_once(recorded):
    run = recorded.run("slow_workers", ADVICE / "loader_gets_compile_advice.py")
    about_loading = [
        (item["code"], item["source"])
        for item in run.profile["advice"]
        if re.search(r"DataLoader|0\.045", item["source"])
    ]
    assert about_loading == [("loader", "time.sleep(0.045)")]
    assert "A sample takes" in run.report
    assert "lines are not seen" not in run.report


def test_an_evaluation_loaders_workers_are_not_taken_for_the_training_loaders(recorded):
    program = (ADVICE / "loader_gets_compile_advice.py").read_text()
    program = program.replace(
        "optimizer = ", "next(iter(torch.utils.data.DataLoader(Slow())))\noptimizer = "
    )
    advice = recorded.run("two_loaders", program).advice["loader"]
    assert "num_workers=0" not in advice["evidence"]
    assert "more workers" in advice["change"]


def test_the_line_of_a_sample_is_the_advice(recorded):
    run = recorded.script(
        "worker_lines", FAULTS / "processes" / "worker_lines_unseen.py"
    )
    assert "Input-bound" in run.report
    assert "worker_lines_unseen.py:17 time.sleep(0.04)" in run.report
    assert "A sample takes 4" in run.report
    assert "Set num_workers=" in run.report


def test_workers_that_keep_up_are_not_blamed(recorded):
    program = """
    import time, torch
    x = torch.ones(1, device="cuda")
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, worker_init_fn=lambda _: time.sleep(0.1))
    for epoch in range(6):
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            x.item()
    """
    advice = recorded.run("idle_workers", program).advice["loader"]
    assert "persistent_workers=True" in advice["change"]
    assert "6 were started" in advice["evidence"]


def test_a_librarys_sync_gets_its_switch(recorded):
    run = recorded.run("trainer", ADVICE / "trainer_sync_has_a_switch.py")
    worst = max(run.profile["syncs"], key=lambda sync: sync["loop_blocked_s"] or 0)
    assert "isnan" in worst["site"]["expression"]
    assert "logging_nan_inf_filter=False" in worst["fix"]
    followed = {
        function["name"]
        for function in run.profile["functions"]
        if function["is_followed"]
    }
    assert {"Trainer.training_step", "GPT2MLP.forward"} <= followed
