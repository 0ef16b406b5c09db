"""What the reports and exports say of whole programs."""

import json

import pytest

from support import CASES, EXAMPLES, cli, gpu_program, line_of
from syncprof.reports.chrome import export

SENTENCES = {
    "blocking_upload": "upload sync",
    "full_queue": "full launch queue",
    "slow_loader": "num_workers=0",
    "removable_sync": "Sync-bound",
    "side_stream": "waited for line",
    "hidden_sync": "grad_scaler.py",
}


@pytest.mark.parametrize("example", SENTENCES)
def test_example(recorded, example):
    run = recorded.run(f"example.{example}", EXAMPLES / f"{example}.py")
    assert SENTENCES[example] in run.report


def test_the_readmes_example(recorded, tmp_path):
    run = recorded.run("example.misleading_item", EXAMPLES / "misleading_item.py")
    assert "kernprof would blame" in run.report
    # Its softmax lies between the matmuls of two steps.
    assert run.advice
    assert "attention" not in run.advice

    run.result.profile.save(tmp_path / "p.speedscope.json")
    exported = json.loads((tmp_path / "p.speedscope.json").read_text())
    loop_s = run.result.profile.loop.unprofiled_s
    assert sum(exported["profiles"][0]["weights"]) == pytest.approx(loop_s, rel=0.05)


def test_early_steps_that_look_fast_are_explained(recorded):
    program = gpu_program("""
    @profile
    def step():
        torch.cuda._sleep(20 * MS)
        for _ in range(150):
            x.add_(1)

    for _ in range(25):
        step()
    """)
    assert (
        "look fast and later ones slow" in recorded.run("filling_queue", program).report
    )


def test_operators_backward_cost_and_ranges(recorded):
    run = recorded.run("backward_thread.ops", CASES / "backward_thread.py", "--ops")
    for layer in ("self.wide(x)", "self.narrow(x)"):
        line = run.line(layer)
        assert line["backward_s"] == pytest.approx(2 * line["gpu_s"], rel=0.15)
        assert line["operators"][0]["name"] == "aten::linear"
    for table in ("ranges", "phases"):
        gpu_s = {row["name"]: row["gpu_s"] for row in run.profile[table]}
        assert gpu_s["backward"] == pytest.approx(run.line("loss.backward")["gpu_s"])


def test_a_block_with_work_pending_and_the_trace_round_trip(recorded, tmp_path):
    program = gpu_program("""
    import syncprof

    torch.cuda._sleep(400 * MS)
    with syncprof(output="p.json") as session:
        x.sum().item()  # first
        for _ in range(5):
            torch.cuda._sleep(20 * MS)  # work
            x.sum().item()  # second
    print(session.profile.gpu_mode)
    """)
    run = recorded.script("pending_work", program)
    assert run.stdout == "kernels\n"
    assert run.line("# first")["adjusted_s"] < 0.2 * run.line("# first")["wall_s"]

    result = run.result
    (tmp_path / "x.pt.trace.json").write_bytes(
        export(result.timelines, result.stacks, result.profile)
    )
    cli(tmp_path, "import", "x.pt.trace.json", "-o", "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for text in ("# work", "# second"):
        for figure in ("hits", "wall_s", "blocked_s", "caused_s", "gpu_s"):
            expected = pytest.approx(run.line(text)[figure], rel=0.01, abs=5e-4)
            assert line_of(again, text)[figure] == expected


STEP = gpu_program("""
import syncprof
profiled = syncprof(output="p.json")

def step():
    torch.cuda._sleep(20 * MS)  # work
    x.sum().item()
""")
COUNT_KERNELS = "print(sum('spin' in event.name for event in theirs.events()))"
OWN_PROFILER = {
    "during": """
profiled(step)()
with torch.profiler.profile() as theirs:
    step(); step()
step()
""",
    "before": """
with torch.profiler.profile() as theirs:
    profiled(step)(); step()
step(); step()
""",
    "warming_up": """
schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
with torch.profiler.profile(schedule=schedule) as theirs:
    __import__("gc").freeze()
    for _ in range(4):
        profiled(step)(); theirs.step()
""",
}


@pytest.mark.parametrize("when", OWN_PROFILER)
def test_waits_are_attributed_around_the_programs_own_profiler(recorded, when):
    run = recorded.script(
        f"own_profiler.{when}", STEP + OWN_PROFILER[when] + COUNT_KERNELS
    )
    assert run.stdout == "2\n"  # the kernels that its own profiler saw
    assert run.codes == {"profiler-conflict"}
    assert run.line("# work")["caused_s"] == pytest.approx(0.08, rel=0.15)
