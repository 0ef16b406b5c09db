"""What real CUPTI and real drivers do wrong gives a right report, or one that says what
is missing.
"""

import pytest

from support import (
    FAULTS,
    TESTS,
    gpu_program,
    launcher,
    python,
    run_with_truth,
    script_on_gpu,
)
from syncprof.runtime.gpu.cupti_versions import Policy, policy_for

STEPS = gpu_program("""
import syncprof
for step in range(300):
    if step == 200:
        time.sleep(0.6)  # CUPTI keeps a buffer for as long as it has unfinished work
    torch.cuda._sleep(8 * MS)
    torch.cuda._sleep(MS // 100)
    x.sum().item()
    syncprof.step()
""")


def is_on_its_kernel(run, text):
    loop = run.profile["loop"]
    top = max((row for _, row in run.lines), key=lambda row: row["critical_s"])
    return top["line"] == run.line(text)["line"] and loop["steps"] > 0


@pytest.mark.parametrize("fault", ["SIMGPU_CUPTI_STOPS_AFTER", "SIMGPU_REVERSED_AFTER"])
def test_events_take_over_from_a_cupti_that_breaks_down(tmp_path, fault):
    run = run_with_truth(tmp_path, STEPS, **{fault: "240"})
    assert "cupti-stopped" in run.codes
    assert run.profile["environment"]["gpu source"] == "cupti, events"
    assert is_on_its_kernel(run, "8 * MS")


def test_a_graph_with_branches_keeps_its_wait(tmp_path):
    run = run_with_truth(
        tmp_path, TESTS / "hardware" / "branching_graph.py", SIMGPU_GRAPH_BRANCHES="1"
    )
    awaited = run.sync("current_stream().synchronize()")["waited_on"]
    assert awaited[0]["line"] == run.line("9 * MS")["line"]
    assert run.line("9 * MS")["critical_s"] > 10 * run.line("2 * MS")["critical_s"]


def test_a_graph_in_a_second_recording_is_on_its_line(tmp_path):
    source = """
    import syncprof
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(5 * MS)
    for output in ("first.json", "p.json"):
        with syncprof(output=output):
            for _ in range(10):
                graph.replay()
                x.add_(1)
                x.sum().item()
    """
    run = script_on_gpu(tmp_path, gpu_program(source), SIMGPU_GRAPH_ID_SHIFT="1000003")
    assert run.line("graph.replay()")["gpu_s"] == pytest.approx(0.05, rel=0.01)
    assert not run.codes


def test_launches_that_block_stay_on_their_lines(tmp_path):
    run = run_with_truth(tmp_path, STEPS.replace("300", "30"), CUDA_LAUNCH_BLOCKING="1")
    assert "launch-blocking" in run.codes
    assert run.line("8 * MS")["wall_s"] >= 0.23
    assert is_on_its_kernel(run, "8 * MS")


def test_cupti_13_0_0_is_flushed_rarely_and_loses_nothing(tmp_path):
    run = run_with_truth(
        tmp_path, STEPS.replace("300", "30"), SIMGPU_CUPTI_VERSION="130000"
    )
    assert run.codes == {"cupti-unsafe"}
    assert run.line("8 * MS")["gpu_s"] == pytest.approx(0.24, rel=0.01)


def test_the_policy_of_each_version():
    assert policy_for(22) == Policy(may_refuse_buffers=False)
    assert policy_for(26) == Policy(False, False, False, True)
    assert policy_for(28) == Policy(records_events=False)
    assert policy_for(130001) == Policy()
    assert policy_for(140000) is None


def test_a_launch_makes_as_many_calls_as_on_hardware(tmp_path):
    source = """
    with torch.profiler.profile() as profiler:
        for _ in range(20):
            x = x + 1
    profiler.export_chrome_trace("t.json")
    import json
    events = json.load(open("t.json"))["traceEvents"]
    ids = sorted(event["args"]["correlation"] for event in events if event.get("cat") == "kernel")
    print(ids[-1] - ids[-2])
    """
    assert 12 <= int(script_on_gpu(tmp_path, gpu_program(source)).done.stdout) <= 21


def test_a_newer_torch_gets_no_guessed_fix(tmp_path):
    run = python(
        tmp_path,
        FAULTS / "gpu" / "newer_torch_loses_sites_silently.py",
        prefix=launcher(),
    )
    assert "warning [sites-unknown]" in run.report
