"""Traces of torch.profiler and our own exports, made live.

Their figures need a quiet machine.
"""

import json

import pytest

from support import CASES, FAULTS, cli, launcher, line_of, python, run_on_gpu, write

ACCOUNT = FAULTS / "account"


def imported(folder, name, trace, *arguments):
    python(folder, ACCOUNT / f"{name}.py", *arguments, prefix=launcher())
    return cli(folder, "import", "-o", "p.json", f"{trace}.trace.json")


def test_queued_work_belongs_to_the_steps(tmp_path):
    profile = imported(tmp_path, "busy_gpu_called_host_bound", "backlog").profile
    assert profile["verdict"] == "gpu-bound"
    assert profile["evidence"]["busy"] > 0.9


def test_a_few_launches_fill_no_queue(tmp_path):
    assert (
        "launch queue"
        not in imported(tmp_path, "wait_moves_to_launch_queue", "few").report
    )


def test_a_range_in_backward_has_its_kernels(tmp_path):
    run = imported(tmp_path, "range_in_backward_has_no_gpu", "range", "trace")
    gpu = {row["name"]: row["gpu_s"] for row in run.profile["ranges"]}
    assert gpu["my_forward"] > 0
    assert gpu["my_backward"] == pytest.approx(2 * gpu["my_forward"], rel=0.05)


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
